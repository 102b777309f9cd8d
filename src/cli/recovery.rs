//! `upgrade status`, `upgrade rollback`, and finishing an interrupted run. None of them needs the API.

use std::time::Duration;

use serde_json::json;

use super::apply::execute;
use super::args::shared::Form;
use super::args::upgrade::Rollback;
use super::request::Order;
use crate::api::Api;
use crate::engine::journal::{Journal, Progress, State};
use crate::engine::lease::Claim;
use crate::engine::machine::{Machine, ThisMachine};
use crate::engine::undo;
use crate::error::{Error, Kind, Result};
use crate::facts::cluster::ListedNode;
use crate::host::{Disk, HostLock};
use crate::kubeadm::manifest::Manifest;
use crate::model::{Component, Version};
use crate::phases::preflight;
use crate::pipeline::Request;
use crate::report::{self, count, some_of};

pub fn status(form: Form) -> Result<()> {
    preflight::require_root()?;
    let disk = Disk::system();
    let (holder, journal) = (HostLock::holder(&disk), Journal::load(&disk)?);
    let (state, advice) = match journal.as_ref().map(|journal| journal.state) {
        _ if holder.is_some() => ("running", ""),
        None => ("none", "No upgrade has run on this node."),
        Some(State::Open) => {
            ("interrupted", "Run the same command to finish, or `kubewinch upgrade rollback` to go back.")
        }
        Some(State::Done) => ("done", ""),
        Some(State::Failed) if journal.as_ref().is_some_and(Journal::has_served_a_new_minor) => {
            ("failed", "The new API server is up. Fix the cause, and run the same upgrade command to finish.")
        }
        Some(State::Failed) => {
            ("failed", "Fix the cause and run the same upgrade command, or `kubewinch upgrade rollback`.")
        }
        Some(State::RolledBack) => ("rolled-back", ""),
    };
    let mut document = json!({"state": state, "holder": holder});
    let mut lines = vec![format!("State:   {state}")];
    lines.extend(holder.map(|holder| format!("Holder:  {holder}")));
    if let Some(journal) = &journal {
        let Journal { node, from, to, started, updated, error, .. } = journal;
        let error = error.as_deref().map(crate::redact::text);
        let entries =
            journal.steps.iter().map(|entry| (entry, "")).chain(journal.undo.iter().map(|entry| (entry, "undo: ")));
        let steps: Vec<_> = entries
            .filter(|(entry, _)| entry.step.is_change())
            .map(|(entry, prefix)| (entry.progress, format!("{prefix}{}", entry.step.describe())))
            .collect();
        let listed: Vec<_> =
            steps.iter().map(|(progress, step)| json!({"progress": progress, "description": step})).collect();
        let more = json!({"node": node.name, "from": from, "to": to, "started": started, "updated": updated, "error": error, "steps": listed});
        json_patch::merge(&mut document, &more);
        let from = report::departure(from, to);
        lines.push(format!("Run:     {from} {to} on {}, started {}\n", node.name, started.strftime("%F %T UTC")));
        let word = |progress: &Progress| match progress {
            Progress::Started if journal.state == State::Failed => "failed",
            Progress::Started => "started",
            Progress::Pending => "pending",
            Progress::Done => "done",
        };
        lines.extend(steps.iter().map(|(progress, step)| format!("  {:8} {step}", word(progress))));
        lines.extend(error.map(|error| format!("\n{}", report::fold_lines(&error))));
    }
    lines.extend((!advice.is_empty()).then(|| format!("\n{}", report::fold(advice, 0, 2))));
    super::print(form, &document, || lines.join("\n"));
    Ok(())
}

/// A preview of a node that is half way would otherwise puzzle its reader.
pub fn mention_unfinished(request: &Request) {
    let last = Journal::load(&Disk::system()).ok().flatten().filter(|_| request.capture.is_none());
    if let Some(fate) = last.as_ref().and_then(fate_if_unfinished) {
        report::warn(format!("{fate}; see `kubewinch upgrade status`"));
    }
}

/// A failure is no news once something else, such as kubeadm, has taken this node further.
pub fn fate_if_unfinished(last: &Journal) -> Option<String> {
    // A swap that was not undone leaves the new manifest, even if its pod never came up.
    let is_undone = last.is_undoing() && last.next_entry().is_none() && !last.is_committed();
    let left_at = if is_undone { &last.from } else { &last.to };
    let text = Disk::system().read(Component::ApiServer.manifest()).ok().flatten();
    let running = text.and_then(|text| Manifest::parse(Component::ApiServer, &text).ok()?.version());
    let fate = match last.state {
        State::Open => "has not ended, and a real run would finish it first",
        State::Failed if running.is_none_or(|running| running <= *left_at) => "failed",
        State::Failed | State::Done | State::RolledBack => return None,
    };
    Some(format!("the last upgrade of this node, to {}, {fate}", last.to))
}

/// Finishes the run that was interrupted, if there is one, and says whether there was.
pub async fn resume(order: &Order) -> Result<bool> {
    let disk = Disk::system();
    let Some(mut journal) = Journal::load(&disk)?.filter(|journal| journal.state == State::Open) else {
        return Ok(false);
    };
    if let Some(path) = journal.file_changed_by_others(&disk) {
        let cause = Error::failed(format!("given up, because {} has been changed since", path.display()));
        report::warn(format!("the interrupted upgrade to {} is {cause}", journal.to));
        let _ = journal.close(&disk, State::Failed, Some(cause));
        return Ok(false);
    }
    let (to, was_undoing) = (journal.to.clone(), journal.is_undoing());
    if !was_undoing && order.request.version.as_ref().is_some_and(|version| *version != to) {
        return Err(Error::refused(format!("an upgrade of this node to {to} was interrupted")).hint(format!(
            "finish it with `kubewinch upgrade apply {to}`, or undo it with `kubewinch upgrade rollback`"
        )));
    }
    let what = if was_undoing { "undoing of the upgrade" } else { "upgrade" };
    report::result(format!(
        "Finishing the interrupted {what} to {to}: {} left.",
        count(journal.unfinished().count(), "step")
    ));
    if order.asks_first && !report::confirm("Go on?") {
        return Err(Error::failed("not confirmed").hint("answer y, or go back with `kubewinch upgrade rollback`"));
    }
    match guarded(&order.claim, &mut journal, &order.request).await {
        // The failure that was being undone belongs to the last run. This one gets its own try.
        Err(error) if was_undoing && journal.next_entry().is_none() => {
            report::warn(format!("the last run had failed: {error}"))
        }
        outcome => outcome?,
    }
    Ok(!was_undoing)
}

/// Runs a journal under the Lease if the API answers. If it does not, the quorum guard still holds.
async fn guarded(claim: &Claim, journal: &mut Journal, request: &Request) -> Result<()> {
    let api = match Api::connect(&journal.node.kubeconfig).await {
        Ok(api) if Disk::system().exists(Component::ApiServer.manifest()) => api,
        _ => return execute(journal, request).await,
    };
    if let Some(answering) = reachable_api(journal).await
        && let Err(refusal @ Error { kind: Kind::Refused, .. }) = claim.take(&answering, true).await
    {
        return Err(refusal);
    }
    claim.hold(&api, execute(journal, request)).await
}

async fn reachable_api(journal: &Journal) -> Option<Api> {
    let api = ThisMachine::new(&journal.node).ok()?.api().await.ok()?.with_retry_timeout(Duration::ZERO);
    tokio::time::timeout(Duration::from_secs(2), api.text("/readyz")).await.ok()?.ok().map(|_| api)
}

pub async fn rollback(args: Rollback) -> Result<()> {
    let _lock = preflight::lock_host("upgrade rollback").await?;
    let Some(mut journal) = Journal::load(&Disk::system())?.filter(|journal| journal.state != State::RolledBack) else {
        report::result("Nothing to roll back.");
        return Ok(());
    };
    let (from, to) = (journal.from.clone(), journal.to.clone());
    if journal.has_served_a_new_minor() {
        require_no_newer_kubelet(&journal).await?;
        if !args.force {
            return Err(Error::refused(format!(
                "{to} has served, and may have stored objects that {from} cannot read"
            ))
            .hint("pass --force to accept that, or restore the snapshot as docs/recovery.md describes"));
        }
    } else if from.minor() < to.minor() && !Disk::system().exists(Component::ApiServer.manifest()) {
        let installed =
            crate::host::system::installed_kubelet("kubelet").await.and_then(|version| version.parse::<Version>().ok());
        if let Some(installed) = installed.filter(|installed| installed.minor() > from.minor() && !args.force) {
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
    if args.dry_run {
        report::result("\nDry run: nothing was changed. Leave out --dry-run to go back.");
        return Ok(());
    }
    if !args.yes && !report::confirm("Go on?") {
        return Err(Error::failed("not confirmed; nothing was changed").hint("answer y, or pass --yes"));
    }
    if steps.is_empty() {
        journal.close(&Disk::system(), State::RolledBack, None)?;
    } else {
        journal.start_undo(steps, None);
        guarded(&Claim::of_this_host("node"), &mut journal, &Request::default()).await?;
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
    let nodes: Vec<ListedNode> = api.list("/api/v1/nodes", &[]).await?;
    let is_newer = |node: &&ListedNode| {
        node.summary().kubelet.parse::<Version>().is_ok_and(|kubelet| kubelet.minor() > journal.from.minor())
    };
    let newer: Vec<_> = nodes.iter().filter(is_newer).map(|node| &node.metadata.name).collect();
    if newer.is_empty() {
        return Ok(());
    }
    Err(Error::refused(format!(
        "[KubeletVersionSkew] kubelets would be newer than the API server, on {}",
        some_of(newer)
    ))
    .hint(format!("put kubelet {} back on those nodes first", journal.from)))
}
