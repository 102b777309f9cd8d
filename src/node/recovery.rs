//! Runs a journal, resumes an interrupted one, and rolls one back. All of this works while the API is down.

use std::time::Duration;

use crate::api::Api;
use crate::api::lease::LeaseLock;
use crate::engine::journal::{Entry, Journal, Progress, State};
use crate::engine::machine::{Machine, ThisMachine};
use crate::engine::{DEFAULT_TIMEOUT, Engine, files, signals, undo};
use crate::error::{Error, Kind, Result};
use crate::facts::{NodeSummary, cluster};
use crate::host::{Disk, system};
use crate::kubeadm::manifest::Manifest;
use crate::model::{Component, Step, Version};
use crate::phases::preflight;
use crate::pipeline::Request;
use crate::report::{self, Task, count, some_of};

/// The Lease under this node's name. The caller must hold the host's lock.
pub fn lease_lock() -> LeaseLock {
    let id = system::machine_id();
    LeaseLock::new(format!("node {} ({})", system::host_name(), id.get(..8).unwrap_or("no machine id")))
}

pub async fn run_journal(journal: &mut Journal, request: &Request) -> Result<()> {
    signals::defer()?;
    let machine = ThisMachine::new(&journal.node)?;
    let timeout = request.file.upgrade.timeouts.upgrade_manifests.0.unwrap_or(DEFAULT_TIMEOUT);
    Engine { machine: &machine, timeout }.run(journal, &signals::stop_requested).await
}

/// Warns before a preview that the node is half upgraded, which would otherwise make the preview confusing.
pub fn warn_if_unfinished(request: &Request) {
    let last = Journal::load(&Disk::system()).ok().flatten().filter(|_| request.capture.is_none());
    if let Some(state) = last.as_ref().and_then(describe_if_unfinished) {
        report::warn(format!("{state}; see `kubewinch upgrade status`"));
    }
}

/// Describes a run that was interrupted or failed. A failure is left out once another tool, such as kubeadm, has
/// upgraded the node further.
pub fn describe_if_unfinished(last: &Journal) -> Option<String> {
    // A swap that was not undone leaves the new manifest, even if its pod never came up.
    let left_at = if last.is_fully_undone() && !last.new_api_server_was_ready() { &last.from } else { &last.to };
    let text = Disk::system().read(Component::ApiServer.manifest()).ok().flatten();
    let running = text.and_then(|text| Manifest::parse(Component::ApiServer, &text).ok()?.version());
    let state = match last.state {
        State::Open => "has not ended, and a real run would finish it first",
        State::Failed if running.is_none_or(|running| running <= *left_at) => "failed",
        State::Failed | State::Done | State::RolledBack => return None,
    };
    Some(format!("the last upgrade of this node, to {}, {state}", last.to))
}

/// Finishes the run that was interrupted, if there is one, and returns whether it did. `lease` is `None` in a
/// roll, whose coordinator holds the Lease and has planned for the interrupted run.
pub async fn resume(request: &Request, lease: Option<&LeaseLock>, asks_first: bool) -> Result<bool> {
    let disk = Disk::system();
    let Some(mut journal) = Journal::load(&disk)?.filter(|journal| journal.state == State::Open) else {
        return Ok(false);
    };
    if let Some(path) = files::first_changed_by_others(&disk, journal.unfinished().map(|entry| &entry.step)) {
        let cause = Error::failed(format!("given up, because {} has been changed since", path.display()));
        report::warn(format!("the interrupted upgrade to {} is {cause}", journal.to));
        let _ = journal.close(&disk, State::Failed, Some(cause));
        return Ok(false);
    }
    let (to, was_undoing) = (journal.to.clone(), journal.is_undoing());
    if lease.is_some() && !was_undoing && request.version.as_ref().is_some_and(|version| *version != to) {
        return Err(Error::refused(format!("an upgrade of this node to {to} was interrupted")).hint(format!(
            "finish it with `kubewinch upgrade apply {to}`, or undo it with `kubewinch upgrade rollback`"
        )));
    }
    let what = if was_undoing { "undoing of the upgrade" } else { "upgrade" };
    let left = count(journal.unfinished().count(), "step");
    report::result(format!("Finishing the interrupted {what} to {to}: {left} left."));
    if asks_first && !report::confirm("Go on?").await {
        return Err(Error::failed("not confirmed").hint("answer y, or go back with `kubewinch upgrade rollback`"));
    }
    match run_under_lease(lease, &mut journal, request).await {
        // The failure that was being undone belongs to the last run, so this run still makes its own attempt.
        Err(error) if journal.is_fully_undone() && was_undoing => {
            report::warn(format!("the last run had failed: {error}"))
        }
        outcome => outcome?,
    }
    Ok(!was_undoing)
}

/// Runs a control plane's journal under the Lease. If the API is down it runs without, and takes the Lease as soon
/// as the API is back. The etcd quorum check protects the cluster either way.
async fn run_under_lease(lease: Option<&LeaseLock>, journal: &mut Journal, request: &Request) -> Result<()> {
    let lease = lease.filter(|_| Disk::system().exists(Component::ApiServer.manifest()));
    let api = async { ThisMachine::new(&journal.node)?.api().await }.await;
    let (Some(lease), Ok(api)) = (lease, api) else { return run_journal(journal, request).await };
    if let Some(api) = reachable_api(journal).await {
        let task = Task::start("wait for the Lease");
        // The control plane counts as healthy here, because this journal may be what repairs it.
        let taken = async {
            lease.wait_until_free(&api, true, &|status| task.status(status)).await?;
            lease.acquire(&api).await
        };
        if let Err(refusal @ Error { kind: Kind::Refused, .. }) = taken.await {
            return Err(refusal);
        }
    }
    lease.hold(&api, run_journal(journal, request)).await
}

async fn reachable_api(journal: &Journal) -> Option<Api> {
    let api = ThisMachine::new(&journal.node).ok()?.api().await.ok()?.with_retry_timeout(Duration::ZERO);
    tokio::time::timeout(Duration::from_secs(2), api.text("/readyz")).await.ok()?.ok().map(|_| api)
}

pub struct RollbackOptions {
    pub force: bool,
    pub dry_run: bool,
    pub asks_first: bool,
}

pub async fn rollback(options: RollbackOptions) -> Result<()> {
    let _lock = preflight::lock_host("upgrade rollback").await?;
    let Some(mut journal) = Journal::load(&Disk::system())?.filter(|journal| journal.state != State::RolledBack) else {
        report::result("Nothing to roll back.");
        return Ok(());
    };
    let (from, to) = (journal.from.clone(), journal.to.clone());
    let installs =
        |entry: &Entry| matches!(entry.step, Step::InstallBinaries { .. }) && entry.progress != Progress::Pending;
    if journal.is_kubelet_half_upgraded()
        && journal.kubelet_upgrade().into_iter().flatten().any(installs)
        && !options.force
    {
        return Err(Error::refused(
            "a roll has half replaced this node's kubelet, and a rollback leaves binaries alone",
        )
        .hint("run the roll again, which finishes or undoes that; or pass --force to restore only the files"));
    }
    if journal.has_served_a_new_minor() {
        require_no_newer_kubelet(&journal).await?;
        if !options.force {
            return Err(Error::refused(format!(
                "{to} has served, and may have stored objects that {from} cannot read"
            ))
            .hint("pass --force to accept that, or restore the snapshot as docs/recovery.md describes"));
        }
    } else if from.minor() < to.minor() && !Disk::system().exists(Component::ApiServer.manifest()) {
        let installed = system::installed_kubelet("kubelet").await.and_then(|version| version.parse::<Version>().ok());
        if let Some(installed) = installed.filter(|installed| installed.minor() > from.minor() && !options.force) {
            return Err(Error::refused(format!(
                "kubelet {installed} is installed, and may not start with the files of {from}"
            ))
            .hint(format!("install kubelet {from} first, or pass --force")));
        }
    }
    let steps = undo::of_run(&ThisMachine::new(&journal.node)?, &journal).await?;
    let way = if from == to { format!("within {to}") } else { format!("from {to} to {from}") };
    report::result(format!("Rolling {} back {way}:", journal.node.name));
    steps.iter().filter(|step| step.is_change()).for_each(|step| report::result(format!("  {}", step.describe())));
    if options.dry_run {
        report::result("\nDry run: nothing was changed. Leave out --dry-run to go back.");
        return Ok(());
    }
    if options.asks_first && !report::confirm("Go on?").await {
        return Err(Error::failed("not confirmed; nothing was changed").hint("answer y, or pass --yes"));
    }
    if steps.is_empty() {
        journal.close(&Disk::system(), State::RolledBack, None)?;
    } else {
        journal.start_undo(steps, None);
        run_under_lease(Some(&lease_lock()), &mut journal, &Request::default()).await?;
    }
    let kept = journal.steps.iter().any(|entry| entry.progress == Progress::Done && entry.step.renews().is_some());
    report::result(format!(
        "{} is back at {from}.{}",
        journal.node.name,
        if kept { " The renewed certificates stay." } else { "" }
    ));
    Ok(())
}

async fn require_no_newer_kubelet(journal: &Journal) -> Result<()> {
    let Some(api) = reachable_api(journal).await else {
        report::warn("the API does not answer, so the kubelets' versions were not checked");
        return Ok(());
    };
    let is_newer = |node: &NodeSummary| {
        node.kubelet.parse::<Version>().is_ok_and(|kubelet| kubelet.minor() > journal.from.minor())
    };
    let newer: Vec<_> = cluster::nodes(&api).await?.into_iter().filter(is_newer).map(|node| node.name).collect();
    if newer.is_empty() {
        return Ok(());
    }
    Err(Error::refused(format!(
        "[KubeletVersionSkew] kubelets would be newer than the API server, on {}",
        some_of(newer)
    ))
    .hint(format!("put kubelet {} back on those nodes first", journal.from)))
}
