//! `upgrade cluster`: every node, from a workstation, over SSH.

pub mod agent;
pub mod binary;
mod calm;
mod control_planes;
mod drain;
pub mod events;
mod itinerary;
mod kubelets;
mod marks;
mod prepare;
mod preview;
pub mod protocol;
mod remote;
pub mod route;
pub mod ssh;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;

use self::events::{Events, Stage};
use self::itinerary::Itinerary;
use self::prepare::Prepared;
use self::remote::Remote;
use self::route::{Leg, MaxUnavailable, Member};
use self::ssh::Ssh;
use crate::api::Api;
use crate::assets::{Asset, Source};
use crate::engine::lease::{self, Claim};
use crate::engine::signals;
use crate::error::{Error, Result};
use crate::facts::cluster::ListedNode;
use crate::host::system;
use crate::model::Version;
use crate::report::{self, count};

/// It stands for a node's name in a stage that belongs to no node.
const WHOLE_CLUSTER: &str = "the cluster";

pub struct Options {
    pub target: Version,
    pub via: Vec<Version>,
    pub dry_run: bool,
    pub asks_first: bool,
    pub node_selector: Option<String>,
    pub max_unavailable: MaxUnavailable,
    pub drain_timeout: Duration,
    pub defers_blocked: bool,
    pub evicts_unmanaged: bool,
    pub skips_patch_drains: bool,
    pub health_check: Option<String>,
    pub pause: Duration,
    pub ignored_checks: Vec<String>,
    /// Files for every node, by their paths under [`protocol::INPUTS`].
    pub inputs: BTreeMap<PathBuf, String>,
    /// Flags for every command on a node.
    pub arguments: Vec<String>,
    pub cache: PathBuf,
}

pub struct Roll {
    pub options: Options,
    pub api: Api,
    pub ssh: Ssh,
    pub source: Source,
    pub agents: BTreeMap<&'static str, Asset>,
    pub events: Events,
    pub claim: Claim,
    pub progress: Progress,
}

/// What this run has learnt and done.
#[derive(Default)]
pub struct Progress {
    prepared: RefCell<BTreeMap<String, Prepared>>,
    /// Release files by their paths in the source. The lock also keeps two nodes from fetching one twice.
    assets: tokio::sync::Mutex<BTreeMap<String, Asset>>,
    control_planes: RefCell<BTreeSet<String>>,
    kubelets: RefCell<BTreeSet<String>>,
    skipped: RefCell<BTreeMap<String, String>>,
    has_changed_addons: Cell<bool>,
    has_seen_leaders: Cell<bool>,
}

fn interrupted() -> Error {
    Error::failed("interrupted").hint("run the same command to go on")
}

impl Roll {
    pub async fn run(&self) -> Result<()> {
        let began = Instant::now();
        let _lock = self.lock_workstation()?;
        let members = self.members().await?;
        if self.options.dry_run {
            // A dry run stores its inputs where a running roll reads its own.
            self.claim.check(self.api.get(&lease::object()).await?.as_ref(), jiff::Timestamp::now(), true)?;
            let outcome = self.discovery(&members).await;
            self.clean_up(|prepared| prepared.was_clean).await;
            return outcome.map(|_| {
                self.events.tell("summary", json!({"result": "dry-run"}), || {
                    report::result("\nDry run: nothing was changed. Leave out --dry-run to roll the cluster.")
                })
            });
        }
        self.claim.take(&self.api, members.iter().all(|member| member.ready || !member.control_plane)).await?;
        let outcome = self.claim.hold(&self.api, self.roll(&members)).await;
        self.summarise(&outcome, began.elapsed());
        outcome
    }

    /// Shows that no other roll of this cluster is alive on this host, whoever started it. It ends with the process.
    fn lock_workstation(&self) -> Result<UnixListener> {
        let name: String = format!("kubewinch {}", self.api.server()).chars().take(100).collect();
        SocketAddr::from_abstract_name(name).and_then(|address| UnixListener::bind_addr(&address)).map_err(|_| {
            Error::refused(format!("another roll of this cluster is running on {}", system::host_name()))
                .hint("wait for it to end")
        })
    }

    async fn roll(&self, members: &[Member]) -> Result<()> {
        let ready = async {
            let itinerary = self.discovery(members).await?;
            if self.options.asks_first && itinerary.has_work() && !report::confirm("\nRoll the cluster?") {
                return Err(Error::failed("not confirmed; nothing was changed").hint("answer y, or pass --yes"));
            }
            self.stage_all(members, &itinerary).await?;
            Ok(itinerary)
        };
        let itinerary: Itinerary = match ready.await {
            Ok(itinerary) => itinerary,
            Err(error) => {
                self.clean_up(|prepared| prepared.was_clean).await;
                return Err(error);
            }
        };
        self.health_check(None, &itinerary.running).await?;
        signals::defer()?;
        for (leg, rolled) in &itinerary.legs {
            match leg {
                Leg::ControlPlanes(version) => self.climb(members, version, &itinerary).await?,
                Leg::Kubelets { version, .. } => {
                    if !rolled.is_empty() || self.progress.has_changed_addons.get() {
                        self.await_addons(version, &itinerary).await?;
                    }
                    self.roll_kubelets(leg, version).await?;
                }
            }
        }
        self.clean_up(|_| true).await;
        Ok(())
    }

    async fn members(&self) -> Result<Vec<Member>> {
        let list = async |query: &[(&str, &str)]| self.api.list::<ListedNode>("/api/v1/nodes", query).await;
        let mut members: Vec<Member> = list(&[]).await?.into_iter().map(Member::from).collect();
        if let Some(selector) = &self.options.node_selector {
            let chosen: BTreeSet<_> =
                list(&[("labelSelector", selector)]).await?.into_iter().map(|node| node.metadata.name).collect();
            members.iter_mut().for_each(|member| member.selected = chosen.contains(&member.name));
        }
        Ok(members)
    }

    fn remote(&self, member: &Member) -> Result<Remote<'_>> {
        let destination = self.ssh.addresses.get(&member.name).or(member.address.as_ref()).cloned();
        let destination = destination
            .ok_or_else(|| Error::failed("it has no InternalIP").hint("give its address in --node-addresses"))?;
        Ok(Remote { ssh: &self.ssh, destination })
    }

    /// A command line for a node, under our Lease and with the operator's flags.
    fn command(&self, words: &[&str]) -> Vec<String> {
        let lease = format!("--lease-holder={}", self.claim.holder);
        words.iter().map(|word| word.to_string()).chain([lease]).chain(self.options.arguments.iter().cloned()).collect()
    }

    /// Before each node: no stop was asked for, and nobody took the Lease while this workstation slept.
    async fn may_go_on(&self) -> Result<()> {
        if signals::stop_requested() {
            return Err(interrupted());
        }
        self.claim.check(self.api.get(&lease::object()).await?.as_ref(), jiff::Timestamp::now(), false)
    }

    async fn health_check(&self, after: Option<&str>, version: &Version) -> Result<()> {
        let Some(line) = &self.options.health_check else { return Ok(()) };
        let mut command = tokio::process::Command::new("sh");
        command.args(["-c", line]).env("KUBEWINCH_NODE", after.unwrap_or_default());
        let check =
            async |_: &dyn Fn(&str)| system::output_of(command, "the health check", self.options.drain_timeout).await;
        let outcome = self.events.stage(after.unwrap_or(WHOLE_CLUSTER), Stage::HealthCheck, version, check).await;
        outcome.map(drop).map_err(|error| error.hint("run the same command once the check passes"))
    }

    /// `--pause`, which a Ctrl-C cuts short.
    async fn rest(&self) {
        let end = Instant::now() + self.options.pause;
        while let Some(left) = end.checked_duration_since(Instant::now()).filter(|_| !signals::stop_requested()) {
            tokio::time::sleep(left.min(Duration::from_millis(200))).await;
        }
    }

    fn skip(&self, node: &str, reason: &str) {
        if self.progress.skipped.borrow_mut().insert(node.to_owned(), reason.to_owned()).is_none() {
            self.events.skipped(node, reason);
        }
    }

    fn summarise(&self, outcome: &Result<()>, took: Duration) {
        let Progress { control_planes, kubelets, skipped, .. } = &self.progress;
        let (control_planes, kubelets, mut skipped) = (control_planes.take(), kubelets.take(), skipped.take());
        skipped.retain(|node, _| !kubelets.contains(node));
        let fields = json!({
            "result": if outcome.is_ok() { "done" } else { "failed" },
            "version": self.options.target, "seconds": took.as_secs(),
            "controlPlanes": control_planes, "kubelets": kubelets, "skipped": skipped,
            "error": outcome.as_ref().err().map(|error| crate::redact::text(&error.cause)),
        });
        let parts = [(control_planes.len(), "control plane"), (kubelets.len(), "kubelet")];
        let parts: Vec<_> = parts.iter().filter(|(done, _)| *done > 0).map(|(done, noun)| count(*done, noun)).collect();
        let did = format!("{} in {} s", parts.join(" and "), took.as_secs());
        self.events.tell("summary", fields, || {
            match (outcome.is_ok(), control_planes.is_empty() && kubelets.is_empty()) {
                (true, true) if self.progress.has_changed_addons.get() => {
                    report::result(format!("\nUpgraded the add-ons to {}.", self.options.target))
                }
                (true, true) => report::result("\nNothing to change."),
                (true, false) => report::result(
                    console::style(format!("\nUpgraded {did}, to {}.", self.options.target)).green().bold(),
                ),
                (false, false) => report::result(format!("\nStopped after {did}.")),
                (false, true) => {}
            }
            if !skipped.is_empty() {
                let names = report::some_of(skipped.iter().map(|(node, reason)| format!("{node} ({reason})")));
                report::result(format!("Skipped {names}. The same command takes them up later."));
            }
        });
    }
}
