//! What a roll's jobs do on a node, as its plan states it. A node is never told what the roll is for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::checks::Scope;
use crate::model::{Version, Versions};
use crate::phases;
use crate::pipeline::{Command, Request};

/// The part of a node's upgrade that one job runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    ControlPlane,
    Addons,
    /// The kubelet's files, its binary and its restart, which are undone together.
    Kubelet,
    /// Stores the configuration that a sync has applied.
    StoreConfig,
}

impl Action {
    /// Whether it changes only API objects, so that any one control plane can run it.
    pub fn is_cluster_wide(self) -> bool {
        matches!(self, Self::Addons | Self::StoreConfig)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollback {
    /// The version that the upgrade brought in.
    pub from: Version,
    /// The version that the control plane goes back to.
    pub to: Version,
}

impl Rollback {
    /// Whether a program at this version has not gone back. One that is older than the target was so before the upgrade.
    pub fn is_left_over(&self, version: &Version) -> bool {
        version.differs_from(&self.to) && (!version.differs_from(&self.from) || version.numbers() > self.to.numbers())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobPolicy {
    /// The job that runs each planning phase. A phase that is not here is not run.
    pub phases: BTreeMap<String, Action>,
    /// If set, the jobs run no phases, and reverse the journals of that upgrade.
    pub reverts: Option<Rollback>,
    pub versions: Versions,
    pub renews_certificates: bool,
    /// A job in which a pod fails is undone whole, and not only that pod. Each job then has a journal of its own.
    pub undoes_whole_job: bool,
    /// The binaries that are replaced stay on the node, for a rollback.
    pub keeps_binaries: bool,
}

impl JobPolicy {
    pub fn has(&self, action: Action) -> bool {
        self.phases.values().any(|job| *job == action)
    }

    /// The request that a node's checks run with. Binaries that emulate the old minor are checked as if they did not,
    /// since that is what follows.
    pub fn for_checks(&self, request: Request) -> Request {
        let versions = if self.versions == Versions::Emulated { Versions::Upgraded } else { self.versions };
        Request { versions, renews_all_certificates: self.renews_certificates, ..request }
    }

    /// The same request, narrowed to one job. Both the preview and the job plan from this.
    pub fn for_job(&self, action: Action, request: Request) -> Request {
        let mut request = Request { versions: self.versions, ..self.for_checks(request) };
        request.scope = if action == Action::Kubelet { Scope::Kubelet } else { Scope::ControlPlane };
        request.etcd_upgrade &= self.versions != Versions::Emulated;
        // Each node is checked again by its first job.
        let is_first = action == Action::ControlPlane || request.command == Command::Node;
        request.was_checked_earlier = !is_first && request.selection.runs("preflight");
        let runs = |phase: &str| self.phases.get(phase) == Some(&action) || (phase == "preflight" && is_first);
        let others = phases::ORDER.iter().map(|phase| phase.name).filter(|phase| !runs(phase));
        request.selection.skipped.extend(others.map(str::to_owned));
        request
    }
}

#[cfg(test)]
#[test]
fn a_failed_pull_or_a_refused_pod_stops_every_job_unless_the_operator_has_skipped_preflight() {
    for action in [Action::ControlPlane, Action::Addons, Action::Kubelet, Action::StoreConfig] {
        for skipped in [None, Some("preflight".to_owned())] {
            let mut request = Request { command: Command::Apply, ..Request::default() };
            request.selection.skipped.extend(skipped.clone());
            let request = JobPolicy::default().for_job(action, request);
            assert_eq!(request.waives_preflight(), skipped.is_some(), "{action:?}");
        }
    }
}
