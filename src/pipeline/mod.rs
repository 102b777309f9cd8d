//! Runs the phases. Gathering phases read facts into a `Discovery`, and planning phases add steps to a `Plan`.

pub mod addon_trial;
mod host;
pub mod inputs;
mod plan;
pub mod record;
mod request;
mod upgrade;

use futures::future::LocalBoxFuture;

pub use self::host::Host;
pub use self::plan::{Merge, Plan};
pub use self::request::{Command, KubeadmChoice, Request, Selection};
pub use self::upgrade::{Settings, Upgrade, running_version};
use crate::api::Api;
use crate::api::kubeconfig::KubeconfigRef;
use crate::error::{Error, Result};
use crate::facts::Facts;

/// The facts that the gathering phases have read so far, and the API client that they use.
pub struct Discovery<'a> {
    pub host: &'a dyn Host,
    pub request: &'a Request,
    pub facts: Facts,
    pub kubeconfig: KubeconfigRef,
    /// `None` until preflight has connected, and when the facts are loaded from a capture (`--from`).
    pub api: Option<Api>,
}

/// The kind of node that a planning phase applies to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The control plane on which `upgrade apply` runs.
    FirstControlPlane,
    ControlPlane,
    AnyNode,
    /// A node whose kubelet `upgrade cluster` upgrades. Such a phase cannot be selected or skipped on the command line.
    DrainedNode,
}

type Gather = for<'a> fn(&'a mut Discovery<'_>) -> LocalBoxFuture<'a, Result<()>>;
type Decide = fn(&Upgrade, &mut Plan) -> Result<()>;

enum Work {
    Gather(Gather),
    /// Adds to the facts, whether they were gathered or loaded from a capture.
    Complete(Gather),
    Decide(Role, Decide),
}

pub struct Phase {
    pub name: &'static str,
    parts: &'static [&'static str],
    work: Work,
}

impl Phase {
    pub const fn gathers(name: &'static str, gather: Gather) -> Self {
        Self { name, parts: &[], work: Work::Gather(gather) }
    }

    pub const fn completes(name: &'static str, gather: Gather) -> Self {
        Self { name, parts: &[], work: Work::Complete(gather) }
    }

    pub const fn plans(name: &'static str, parts: &'static [&'static str], role: Role, decide: Decide) -> Self {
        Self { name, parts, work: Work::Decide(role, decide) }
    }

    /// Returns the names that select or skip this phase and its sub-phases on the command line.
    pub fn names(&self, command: Command) -> Vec<String> {
        match self.work {
            Work::Gather(_) | Work::Complete(_) if self.name != "preflight" => Vec::new(),
            Work::Decide(Role::DrainedNode, _) => Vec::new(),
            Work::Decide(Role::FirstControlPlane, _) if command == Command::Node => Vec::new(),
            _ => std::iter::once(self.name.to_owned())
                .chain(self.parts.iter().map(|part| format!("{}/{part}", self.name)))
                .collect(),
        }
    }
}

impl<'a> Discovery<'a> {
    /// Gathers the facts, or loads them from a capture.
    pub async fn run(host: &'a dyn Host, phases: &[Phase], request: &'a Request) -> Result<Self> {
        let mut discovery =
            Self { host, request, facts: Facts::default(), kubeconfig: KubeconfigRef::default(), api: None };
        if let Some(folder) = &request.capture {
            discovery.facts = crate::facts::capture::load(folder)?;
        }
        for phase in phases.iter().filter(|_| request.capture.is_none()) {
            if let Work::Gather(gather) = phase.work {
                crate::report::detail(format!("phase {}", phase.name));
                gather(&mut discovery).await?;
            }
        }
        discovery.facts.remember_secrets();
        for phase in phases {
            if let Work::Complete(gather) = phase.work {
                gather(&mut discovery).await?;
            }
        }
        Ok(discovery)
    }

    pub fn api(&self) -> Result<&Api> {
        self.api.as_ref().ok_or_else(|| Error::failed("there is no connection to the cluster"))
    }
}

impl Plan {
    /// Runs each selected planning phase that applies to this node, in order.
    pub fn make(phases: &[Phase], upgrade: &Upgrade) -> Result<Self> {
        let (mut plan, request) = (Self::default(), upgrade.request);
        let is_control_plane = upgrade.facts.cluster.is_some();
        for phase in phases {
            let Work::Decide(role, decide) = phase.work else { continue };
            let has_work = match role {
                Role::FirstControlPlane => is_control_plane && request.command != Command::Node,
                Role::ControlPlane => is_control_plane,
                Role::AnyNode => true,
                Role::DrainedNode => request.kubelet_binaries.is_some(),
            };
            if has_work && request.selection.plans(phase.name) {
                plan.begin(phase.name);
                decide(upgrade, &mut plan)?;
            }
        }
        Ok(plan)
    }
}
