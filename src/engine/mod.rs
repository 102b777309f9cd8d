//! Carries out steps. It is the only code that changes a node.
//!
//! Each step is judged by what is observed, not by what the journal says of it, so any step can be
//! run again after a crash, while the API is down.

#[cfg(test)]
mod fake;
mod files;
pub mod journal;
pub mod lease;
pub mod machine;
pub mod objects;
mod pod_waiter;
mod quorum;
pub mod signals;
mod swap;
mod takeover;
#[cfg(test)]
mod tests;
pub mod undo;

use std::time::Duration;

use futures::future::try_join_all;

use self::journal::{Entry, Journal, Progress, State};
use self::machine::Machine;
use crate::api::WriteMode;
use crate::error::{Error, Result};
use crate::model::{Component, EtcdAccess, Step};
use crate::report::{self, Task, count};

/// kubeadm's `upgradeManifests`.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// Above the kubelet's third back-off, which is as far as an outage of a minute takes a component.
const CONTROLLERS_TIMEOUT: Duration = Duration::from_secs(60);
/// A wait of fewer seconds gets no line of its own.
const NOTICEABLE: f64 = 1.0;

pub struct Engine<'a> {
    pub machine: &'a dyn Machine,
    /// How long a component that shows no progress is waited for.
    pub timeout: Duration,
}

/// Why a step failed, and the components that it left broken.
struct Failure {
    error: Error,
    broken: Vec<Component>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, broken: Vec::new() }
    }
}

impl Engine<'_> {
    /// Takes a journal, new or interrupted, to its end. `stop` is asked between steps.
    pub async fn run(&self, journal: &mut Journal, stop: &dyn Fn() -> bool) -> Result<()> {
        let disk = self.machine.disk();
        while let Some(entry) = journal.next_entry() {
            let step = entry.step.clone();
            if stop() && !journal.is_undoing() {
                journal.save(disk)?;
                return Err(Error::failed(format!(
                    "interrupted at a safe point; the next step is to {}",
                    step.describe()
                ))
                .hint("run the same command to finish, or `kubewinch upgrade rollback` to go back"));
            }
            journal.mark(Progress::Started);
            // A full disk must not keep a broken component from being put back.
            journal.save(disk).or_else(|error| if journal.is_undoing() { Ok(()) } else { Err(error) })?;
            match self.attempt(&step, label(&step, journal), journal.is_undoing()).await {
                Ok(()) => journal.mark(Progress::Done),
                Err(Failure { error, .. }) if journal.is_undoing() => {
                    let earlier = journal.error.take().map(|cause| format!("{cause}\n")).unwrap_or_default();
                    let error = Error::failed(format!("{earlier}going back failed: {error}"))
                        .hint("fix the cause, then run `kubewinch upgrade rollback`; docs/recovery.md has more");
                    return journal.close(disk, State::Failed, Some(error));
                }
                Err(Failure { error, broken }) => {
                    let Some(inverse) = undo::of_failed(self.machine, &step, &broken).await else {
                        let error = error.or_hint("fix the cause and run the same command; it goes on from here");
                        return journal.close(disk, State::Failed, Some(error));
                    };
                    journal.start_undo(vec![inverse], Some(error.cause));
                }
            }
        }
        if journal.undo.iter().flat_map(|entry| entry.step.swaps()).any(|pod| pod.component == Component::ApiServer) {
            self.await_controllers().await;
        }
        match (journal.error.take(), journal.undo.first()) {
            (Some(cause), Some(undone)) => {
                let names: Vec<_> = undone.step.swaps().iter().map(|pod| pod.component.name()).collect();
                let besides = if journal.is_committed() {
                    ", and the other new components stay"
                } else {
                    ", and its controllers may restart once after the outage"
                };
                let hint = format!(
                    "this node is back on its old {}{besides}; fix the cause and run the same command",
                    names.join(" and ")
                );
                journal.close(disk, State::Failed, Some(Error::failed(cause).hint(hint)))
            }
            (_, Some(_)) => journal.close(disk, State::RolledBack, None),
            (_, None) => journal.close(disk, State::Done, None),
        }
    }

    /// Carries out one step with no journal and no undoing.
    pub async fn perform(&self, step: &Step) -> Result<()> {
        self.attempt(step, Some(step.describe()), false).await.map_err(|failure| failure.error)
    }

    /// The controller manager and the scheduler exit when a long outage of the API costs them their leases.
    async fn await_controllers(&self) {
        for component in [Component::ControllerManager, Component::Scheduler] {
            let task = Task::start(format!("wait for {component}"));
            let waiter = pod_waiter::PodWaiter { machine: self.machine, task: &task, timeout: CONTROLLERS_TIMEOUT };
            match waiter.verify(component).await {
                Ok(()) if task.seconds() > NOTICEABLE => task.finish(true),
                Ok(()) => {}
                Err(error) => report::warn(error),
            }
        }
    }

    /// A step with no label is mentioned only if it fails or takes long.
    async fn attempt(&self, step: &Step, label: Option<String>, is_undo: bool) -> Result<(), Failure> {
        let is_told = label.is_some() && step.is_change();
        let task = Task::start(label.unwrap_or_else(|| step.describe()));
        let outcome = self.carry_out(step, &task, is_undo).await;
        if outcome.is_err() || is_told || task.seconds() > NOTICEABLE {
            task.finish(outcome.is_ok());
        }
        outcome
    }

    async fn carry_out(&self, step: &Step, task: &Task, is_undo: bool) -> Result<(), Failure> {
        let (machine, disk) = (self.machine, self.machine.disk());
        let waiter = pod_waiter::PodWaiter { machine, task, timeout: self.timeout };
        // A single member has no quorum to protect, and one that the run has broken must still be put back.
        let needs_quorum = |etcd: &&EtcdAccess| !(is_undo && etcd.is_only_member());
        match step {
            Step::SwapPods { pods, etcd, drain_millis } => {
                let etcd = etcd.as_ref().filter(needs_quorum);
                return swap::run(&waiter, pods, etcd, Duration::from_millis(*drain_millis)).await;
            }
            Step::SnapshotEtcd { etcd, directory, keep } => files::snapshot(machine, etcd, directory, *keep).await?,
            Step::RenewCertificate { leaf, serial, valid_for_seconds } => {
                files::renew(disk, leaf, serial, *valid_for_seconds)?
            }
            Step::RestartPod { component } => waiter.restart(*component).await?,
            Step::AwaitCertificate { component, path } => waiter.certificate(*component, path).await?,
            Step::WriteFile { path, before, after } => files::replace(disk, path, before.as_deref(), after.as_deref())?,
            Step::SetServer { path, after, .. } => files::set_server(disk, path, after)?,
            Step::RestartKubelet => machine.restart_kubelet().await?,
            Step::PutObject { .. } => objects::put(&machine.api().await?, step, WriteMode::Store).await?,
            Step::Verify { components } => drop(try_join_all(components.iter().map(|one| waiter.verify(*one))).await?),
        }
        Ok(())
    }
}

/// The last of a run's renewals speaks for them all.
fn label(step: &Step, journal: &Journal) -> Option<String> {
    let is_renewal = |entry: &&Entry| entry.step.renews().is_some();
    match step {
        _ if journal.is_undoing() => Some(format!("undo: {}", step.describe())),
        Step::RenewCertificate { .. } if journal.unfinished().filter(is_renewal).count() > 1 => None,
        Step::RenewCertificate { .. } => {
            Some(format!("renew {}", count(journal.steps.iter().filter(is_renewal).count(), "certificate")))
        }
        _ => Some(step.describe()),
    }
}
