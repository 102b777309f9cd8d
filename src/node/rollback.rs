//! `upgrade rollback`: undoes this node's last run, and then reports what it finds running.

use super::host::ThisHost;
use super::recovery::{lease_lock, reachable_api, require_api_access, run_under_lease};
use super::revert::old_release::Downgrade;
use crate::api::Api;
use crate::checks::{mention_and_enforce, unrollable_change};
use crate::engine::journal::{Entry, Journal, Progress, State};
use crate::engine::machine::ThisMachine;
use crate::engine::undo;
use crate::error::{Error, Result};
use crate::facts::{NodeSummary, nodes, probe};
use crate::host::Disk;
use crate::host::system::{self, KubeletUnit};
use crate::model::{Component, Step, Verdict, Version};
use crate::phases::preflight;
use crate::pipeline::{Request, addon_trial};
use crate::report::{self, some_of};

pub struct RollbackOptions {
    pub force: bool,
    pub dry_run: bool,
    pub asks_first: bool,
    pub ignored_checks: Vec<String>,
}

pub async fn rollback(options: RollbackOptions) -> Result<()> {
    let _lock = preflight::lock_host(&ThisHost, "upgrade rollback").await?;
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
    require_api_access(&journal, &options.ignored_checks).await?;
    if journal.has_served_a_new_minor() {
        match kubelets_allow(&journal).await {
            Verdict::Passed => {}
            Verdict::Failed(fault) => {
                return Err(Error::refused(fault).hint(format!("put kubelet {from} back on those nodes first")));
            }
            // A rollback may be what repairs the API. Without --force it is refused below.
            Verdict::Unknown(reason) => report::warn(format!("the kubelets' versions were not checked: {reason}")),
        }
        if !options.force {
            return Err(Error::refused(format!(
                "{to} has served, and may have stored objects that {from} cannot read"
            ))
            .hint("pass --force to accept that, or restore the snapshot as docs/recovery.md describes"));
        }
    } else if from.minor() < to.minor()
        && !Disk::system().exists(Component::ApiServer.manifest())
        && !options.force
        && let Verdict::Failed(reason) | Verdict::Unknown(reason) = installed_kubelet_allows(&from).await
    {
        return Err(Error::refused(reason).hint(format!("install kubelet {from} first, or pass --force")));
    }
    let steps = undo::of_run(&ThisMachine::new(&journal.node)?, &journal).await?;
    // An API server that never became ready has stored nothing, and a failed run takes it back unasked too.
    if journal.new_api_server_was_ready() {
        let on_disk = |component| probe::manifest(&Disk::system(), component).ok();
        mention_and_enforce(&unrollable_change::of_rollback(&steps, on_disk, &options.ignored_checks)?)?;
    }
    // Files go back exactly as they were. kube-proxy's ConfigMap keeps what was added to it since.
    if let Some(api) = reachable_api(&journal).await {
        let downgrade = Downgrade { steps: &steps, from: &to, to: &from, ignored_checks: &options.ignored_checks };
        match downgrade.of_kube_proxy(&api).await {
            Ok(findings) => mention_and_enforce(&findings)?,
            Err(error) => report::warn(format!("kube-proxy's settings were not checked: {error}")),
        }
        if !options.dry_run {
            let addon_pods = addon_trial::new_pods(&steps);
            mention_and_enforce(&addon_trial::try_for_rollback(&api, &addon_pods, &options.ignored_checks).await)?;
        }
    }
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
        let request = Request { ignored_checks: options.ignored_checks, ..Request::default() };
        run_under_lease(&ThisHost, Some(&lease_lock()), &mut journal, &request).await?;
    }
    let kept = journal.steps.iter().any(|entry| entry.progress == Progress::Done && entry.step.renews().is_some());
    let running = Running { api_server: served_version(&journal).await, kubelet: running_kubelet().await };
    let outcome = running.describe(&journal.node.name, &from)?;
    report::result(format!("{outcome}{}", if kept { " The renewed certificates stay." } else { "" }));
    Ok(())
}

/// Passes if no kubelet would be newer than the old API server.
async fn kubelets_allow(journal: &Journal) -> Verdict {
    let Some(api) = reachable_api(journal).await else { return Verdict::Unknown("the API does not answer".into()) };
    let nodes = match nodes::list(&api).await {
        Ok(nodes) => nodes,
        Err(error) => return Verdict::Unknown(error.cause),
    };
    let is_newer = |node: &NodeSummary| {
        node.kubelet.parse::<Version>().is_ok_and(|kubelet| kubelet.minor() > journal.from.minor())
    };
    Verdict::of_faults(nodes.into_iter().filter(is_newer).map(|node| node.name).collect(), |newer| {
        format!("[KubeletVersionSkew] kubelets would be newer than the API server, on {}", some_of(newer))
    })
}

async fn installed_kubelet_allows(from: &Version) -> Verdict {
    match async { system::kubelet_version(KubeletUnit::read().await?.binary()).await }.await {
        Ok(installed) if installed.minor() > from.minor() => {
            Verdict::Failed(format!("kubelet {installed} is installed, and may not start with the files of {from}"))
        }
        Ok(_) => Verdict::Passed,
        Err(error) => Verdict::Unknown(format!("the installed kubelet's version is unknown: {error}")),
    }
}

/// The versions that the processes on this node report.
struct Running {
    /// `None` on a worker.
    api_server: Option<Result<Version>>,
    kubelet: Result<Version>,
}

async fn served_version(journal: &Journal) -> Option<Result<Version>> {
    let address = probe::manifest(&Disk::system(), Component::ApiServer).ok()?.listener()?;
    let ask =
        async { Api::connect(&ThisMachine::new(&journal.node)?.kubeconfig()).await?.direct(address)?.version().await };
    Some(ask.await)
}

async fn running_kubelet() -> Result<Version> {
    KubeletUnit::read().await?.running_version(&ThisHost).await
}

impl Running {
    /// Says that the node is back only of what does run the old version.
    fn describe(&self, node: &str, from: &Version) -> Result<String> {
        let not_back = |found: String| {
            Error::failed(format!("the steps were undone, but the API server on {node} {found}")).hint(format!(
                "compare its manifest with the journal's; `upgrade apply {from} --force` installs that version"
            ))
        };
        let kubelet = match &self.kubelet {
            Ok(version) if version.numbers() == from.numbers() => None,
            Ok(version) => {
                Some(format!("kubelet {version} is running; drain the node before you replace or restart it"))
            }
            Err(error) => Some(format!("kubelet's version is unknown: {error}")),
        };
        match (&self.api_server, kubelet) {
            (Some(Err(error)), _) => Err(not_back(format!("does not answer: {error}"))),
            (Some(Ok(served)), _) if served.numbers() != from.numbers() => Err(not_back(format!("serves {served}"))),
            (_, None) => Ok(format!("{node} is back at {from}.")),
            (Some(_), Some(kubelet)) => Ok(format!("The control plane on {node} is back at {from}. Its {kubelet}.")),
            (None, Some(kubelet)) => Ok(format!("{node} has the files of {from} again, but its {kubelet}.")),
        }
    }
}

#[cfg(test)]
#[test]
fn a_node_is_called_back_only_as_far_as_the_old_version_runs() {
    let (old, new) = (Version::kubernetes(33, 4), Version::kubernetes(34, 3));
    let said = |api_server: Option<&Version>, kubelet: &Version| {
        Running { api_server: api_server.cloned().map(Ok), kubelet: Ok(kubelet.clone()) }.describe("n", &old)
    };
    assert_eq!(said(Some(&old), &old).unwrap(), "n is back at v1.33.4.");
    assert!(said(Some(&new), &old).unwrap_err().cause.ends_with("serves v1.34.3"));
    assert!(
        said(None, &new).unwrap().starts_with("n has the files of v1.33.4 again, but its kubelet v1.34.3 is running")
    );
}
