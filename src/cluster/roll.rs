//! The sequence of a roll: lock, inventory, plan, checks, preview, staging and execution.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::time::Duration;

use super::context::Context;
use super::drift::Drift;
use super::events::{Event, Stage};
use super::executor::Executor;
use super::history::{self, NodeState, Run};
use super::hook_runs::HookRuns;
use super::inventory::Inventory;
use super::maintenance_checks::{self, UPGRADE_IN_PROGRESS};
use super::marks::{self, Marks};
use super::node_cache::NodeCache;
use super::node_tasks::NodeTasks;
use super::options::StopAfter;
use super::plan::ClusterPlan;
use super::planner::Planner;
use super::preview::Preview;
use super::record::{self, Recorder};
use super::saved_plan::SavedPlan;
use super::staging::{self, Staged};
use super::way_back::WayBack;
use super::{address_book, checks, drain_checks, reboot, soak};
use crate::api::Api;
use crate::api::lease::{self, LeaseLock};
use crate::checks::{Finding, enforce};
use crate::engine::signals;
use crate::error::{Error, Result};
use crate::facts::nodes;
use crate::host::system;
use crate::kubeadm::short_digest;
use crate::model::json::JsonExt;
use crate::model::{Goal, ObjectRef, Version};
use crate::report::{self, Task};

/// Long enough for the only API server to be replaced, or to be put back.
const API_RETRY_TIMEOUT: Duration = Duration::from_secs(120);
/// Nodes that join during a roll are planned again, but not for ever.
const MAX_PLANS: usize = 5;

pub struct Roll<'a> {
    pub context: Context<'a>,
    /// The approved plan that this roll must match.
    pub saved: Option<&'a SavedPlan>,
    /// Shows the preview.
    pub show: &'a dyn Fn(&Preview),
    /// What a rollback takes back.
    pub way_back: Option<&'a WayBack>,
}

/// Prepares the client for a roll. A real roll waits for an API server that a previous run is restarting, and for up
/// to `reboot_timeout` for one that it may be rebooting.
pub async fn prepare_api(api: Api, dry_run: bool, reboot_timeout: Duration) -> Result<Api> {
    if dry_run {
        return Ok(api.dry_run());
    }
    let (is_down, api) =
        (api.time().await.is_err_and(|error| !error.is_authentication()), api.with_retry_timeout(API_RETRY_TIMEOUT));
    if is_down {
        let timeout = API_RETRY_TIMEOUT.max(reboot_timeout);
        let minutes = timeout.as_secs().div_ceil(60);
        report::note(format!(
            "{} does not answer; waiting up to {minutes} minutes, in case it is restarting.",
            api.server()
        ));
        Task::run("wait for the API", async |_| api.with_retry_timeout(timeout).time().await).await?;
    }
    Ok(api)
}

/// Takes this workstation's lock for a cluster, and returns it with the Lease's holder name.
///
/// The lock is an abstract socket, which the kernel releases when the process ends. Such a socket is visible only
/// within one boot and one network namespace, so the holder name includes both.
pub(super) fn lock_workstation(cluster_uid: &str) -> Result<(UnixListener, String)> {
    let host = system::host_name();
    let address = SocketAddr::from_abstract_name(format!("kubewinch {}", short_digest(cluster_uid)));
    let socket = address.and_then(|address| UnixListener::bind_addr(&address)).map_err(|_| {
        Error::refused(format!("another roll of this cluster is running on {host}")).hint("wait for it to end")
    })?;
    let scope = (std::fs::read(crate::host::reboot::BOOT_ID).ok(), std::fs::read_link("/proc/self/ns/net").ok());
    Ok((socket, format!("a roll from {host} ({})", &short_digest(format!("{scope:?}"))[..8])))
}

impl Roll<'_> {
    /// Checks every node and shows the plan. It takes no lock, and so can run beside a real roll.
    pub async fn dry_run(&self, save_to: Option<&Path>) -> Result<()> {
        let cluster_uid = self.identify_cluster().await?;
        let (inventory, preview) = self.preview_without_lock().await?;
        self.show_and_enforce(&inventory, &preview)?;
        save_to.map_or(Ok(()), |path| SavedPlan::new(&self.context, &cluster_uid, &inventory, &preview).write(path))
    }

    /// Finds drift, and changes nothing. What would only block a sync is left out, unless it hides drift.
    pub async fn check(&self) -> Result<Drift> {
        let (inventory, mut preview) = self.preview_without_lock().await?;
        preview.findings.retain(|found| [checks::NODE_ACCESS, UPGRADE_IN_PROGRESS].contains(&found.check.as_str()));
        self.show_and_enforce(&inventory, &preview)?;
        Ok(Drift::of(&inventory, &preview))
    }

    async fn preview_without_lock(&self) -> Result<(Inventory, Preview)> {
        let context = &self.context;
        if let Some(holder) = lease::live_holder(&context.api).await? {
            context
                .reporter
                .warn(&format!("{holder} is upgrading this cluster, so this preview may be out of date at once"));
        }
        let (runs, mut inventory) = (history::read(&context.api).await?, Inventory::read(context).await?);
        let preview = self.inspect_and_plan(&mut inventory, &runs).await;
        self.clean_new_hosts(&inventory).await;
        Ok((inventory, preview?))
    }

    /// Runs the roll. The outer error means that it did not get the locks, and so did not begin.
    pub async fn run(&self, asks_first: bool) -> Result<Result<()>> {
        let api = &self.context.api;
        let (_lock, holder) = lock_workstation(&self.identify_cluster().await?)?;
        let lease = LeaseLock::new(holder);
        let is_healthy = nodes::control_planes_are_ready(&nodes::list(api).await?);
        let task = Task::start("wait for the Lease");
        lease.wait_until_free(api, is_healthy, &|status| task.status(status)).await?;
        drop(task);
        lease.acquire(api).await?;
        Ok(lease.hold(api, self.run_under_lease(&lease, asks_first)).await)
    }

    /// Returns the UID of kube-system, which is the same whatever a kubeconfig calls the cluster.
    async fn identify_cluster(&self) -> Result<String> {
        let namespace = self.context.api.require(&ObjectRef::namespace("kube-system")).await?;
        let uid = namespace.text("/metadata/uid");
        self.saved.map_or(Ok(()), |saved| saved.require_same_request(&self.context, uid))?;
        Ok(uid.to_owned())
    }

    async fn run_under_lease(&self, lease: &LeaseLock, asks_first: bool) -> Result<()> {
        let context = &self.context;
        let (runs, mut inventory) = (history::read(&context.api).await?, Inventory::read(context).await?);
        if reboot::await_interrupted(context, &inventory).await {
            inventory = Inventory::read(context).await?;
        }
        let (plan, staged) = match self.prepare(&mut inventory, &runs, asks_first).await {
            Ok(prepared) => prepared,
            Err(error) => {
                self.clean_new_hosts(&inventory).await;
                return Err(error);
            }
        };
        signals::defer()?;
        self.remove_stale_marks(&inventory, &plan).await?;
        let mut hosts = BTreeMap::new();
        let mut note_hosts = |inventory: &Inventory| {
            let inspected = inventory.nodes.values().filter(|node| node.probe.is_some());
            hosts.extend(inspected.map(|node| (node.name().to_owned(), node.info.host.clone())));
        };
        note_hosts(&inventory);
        address_book::write(context.cache, &context.api, &inventory).unwrap_or_else(report::detail);
        let reported = inventory.nodes.values().filter_map(|node| Some((node, node.report()?)));
        let kept: Vec<_> =
            reported.map(|(node, report)| (node.info.host.clone(), report.kept_versions.clone())).collect();
        // With nothing to do, no record is written, unless the records would then disagree with the cluster.
        let is_open = record::unfinished(&runs, &inventory).is_some();
        let takes_back = self.way_back.is_some() && !history::last_upgrade(&runs).is_empty();
        if !plan.batches.is_empty() || is_open || takes_back || context.inputs.begins_soak {
            let checksum = self.saved.map(|saved| saved.checksum.as_str());
            let recorder = Recorder::start(&context.api, &runs, &inventory, &plan, lease.holder(), checksum).await;
            recorder.set_flags(context.options.maintenance_flags());
            recorder.plan(&inventory, &plan).await?;
            let pauses_at_once =
                plan.stop_before.is_some() && plan.batches_to_run().iter().all(|batch| batch.nodes.is_empty());
            // This future is large, and each wrapper around it would hold a copy on the stack.
            let work = Box::pin(self.reconcile(&mut inventory, plan, staged, lease, &recorder));
            let hooks = HookRuns { context, recorder: &recorder };
            let (outcome, stored) =
                recorder.record(async { if pauses_at_once { work.await } else { hooks.around(work).await } }).await;
            stored.unwrap_or_else(|error| context.reporter.warn(&format!("`cluster status` is out of date: {error}")));
            // After a failure or a pause the staged files stay, since the rerun needs them.
            outcome
                .map_err(|error| context.reporter.summary.borrow().add_changes_to(self.with_state_of_config(error)))?;
            note_hosts(&inventory);
            let (from, to) = (recorder.from(), &inventory.target);
            if self.way_back.is_some() {
                history::mark_rolled_back(&context.api, &runs).await.unwrap_or_else(report::detail);
            } else if inventory.goal.is_upgrade() && from != *to {
                let is_outdated = |version: &Version| version != to && (*version <= from || version > to);
                let outdated = kept
                    .iter()
                    .map(|(host, kept)| (host, kept.iter().filter(|one| is_outdated(one)).cloned().collect()));
                staging::discard(context, outdated).await;
            }
        }
        staging::clean(context, hosts.values().filter(|host| inventory.nodes.contains_key(&host.name))).await;
        Ok(())
    }

    /// Adds to a failed sync's hint that `--reconfigure` has stored nothing, and how to go back.
    fn with_state_of_config(&self, error: Error) -> Error {
        let summary = self.context.reporter.summary.borrow();
        if !self.context.inputs.stores_config_last() || summary.stored_config {
            return error;
        }
        let hint = error.hint.clone().unwrap_or_else(|| "fix the cause and run the same command".into());
        let back = "`kubewinch cluster sync` without --config takes back any node that has the new one";
        error.hint(format!("{hint}. The stored configuration is unchanged, and {back}"))
    }

    /// Everything before the first change to the cluster.
    async fn prepare(
        &self,
        inventory: &mut Inventory,
        runs: &[Run],
        asks_first: bool,
    ) -> Result<(ClusterPlan, Staged)> {
        let (context, preview) = (&self.context, self.inspect_and_plan(inventory, runs).await?);
        self.show_and_enforce(inventory, &preview)?;
        let (plan, cluster, target) = (preview.plan, context.api.cluster_name(), &inventory.target);
        let question = match inventory.goal {
            Goal::Sync { .. } => format!("\nSync {cluster}?"),
            Goal::Rollback => format!("\nRoll {cluster} back to {target}?"),
            _ if context.inputs.begins_soak => format!("\nSoak {cluster} on {target}?"),
            _ if target.numbers() < plan.from.numbers() => format!("\nDowngrade {cluster} to {target}?"),
            _ => format!("\nUpgrade {cluster} to {target}?"),
        };
        if asks_first && !plan.batches.is_empty() && !context.reporter.observer.confirm(&question).await {
            return Err(Error::failed("not confirmed; nothing was changed").hint("answer y, or pass --yes"));
        }
        let staged = staging::stage(context, inventory, &plan).await?;
        // A rollback may be what makes the health check pass again.
        if !inventory.goal.is_rollback() {
            context.check_health(None, &plan.from).await?;
        }
        Ok((plan, staged))
    }

    /// Inspects the nodes, plans and checks. It refuses on drift from a saved plan.
    async fn inspect_and_plan(&self, inventory: &mut Inventory, runs: &[Run]) -> Result<Preview> {
        let (context, unfinished) = (&self.context, record::unfinished(runs, inventory));
        let resumed =
            runs.first().filter(|run| self.saved.is_some_and(|saved| run.plan.as_ref() == Some(&saved.checksum)));
        inventory.inspect(context, resumed.or(unfinished).map(|run| run.run.as_str())).await?;
        let plan = self.plan(inventory, unfinished)?;
        let mut findings = self.findings(inventory, &plan).await?;
        findings.extend(checks::of_cluster(inventory, &plan, context.options, &context.inputs.ignored_checks));
        findings.extend(maintenance_checks::findings(context, inventory, &plan, runs));
        findings.extend(soak::findings(&context.api, inventory).await);
        if let Some(way_back) = self.way_back {
            findings.extend(way_back.findings(&context.api, inventory, context.options.force).await?);
        }
        let preview =
            Preview { continues: unfinished.map(|run| run.run.clone()), ..Preview::new(inventory, plan, findings) };
        self.saved.map_or(Ok(()), |saved| saved.require_no_drift(inventory, &preview, resumed.is_some()))?;
        Ok(preview)
    }

    fn show_and_enforce(&self, inventory: &Inventory, preview: &Preview) -> Result<()> {
        (self.show)(preview);
        self.report_skipped(inventory);
        enforce(&preview.findings)
    }

    /// `unfinished` is the run that this one continues.
    fn plan(&self, inventory: &Inventory, unfinished: Option<&Run>) -> Result<ClusterPlan> {
        let Context { options, hooks, health_check, .. } = self.context;
        // Otherwise each rerun of `--stop-after=canary` would choose one more canary.
        let earlier_canaries = unfinished.filter(|_| options.stop_after == Some(StopAfter::Canary));
        let earlier_canaries = earlier_canaries.map(|run| &run.canaries - &run.nodes_in(NodeState::Skipped));
        let saved_canaries = self.saved.map(|saved| saved.plan.canaries());
        let canaries =
            [earlier_canaries.filter(|names| !names.is_empty()), saved_canaries].into_iter().flatten().next();
        let passed = unfinished.map(|run| run.nodes_in(NodeState::Passed)).unwrap_or_default();
        Planner { inventory, options, has_health_check: health_check.is_some(), hooks, canaries, passed }.plan()
    }

    async fn findings(&self, inventory: &Inventory, plan: &ClusterPlan) -> Result<Vec<Finding>> {
        Ok([checks::of_nodes(inventory, plan), drain_checks::findings(&self.context, inventory, plan).await?].concat())
    }

    /// Names the selected nodes that cannot be upgraded now and may have work left.
    fn report_skipped(&self, inventory: &Inventory) {
        for node in inventory.nodes.values().filter(|node| node.selected) {
            let is_at_target =
                node.info.kubelet.as_ref().is_some_and(|kubelet| !kubelet.differs_from(&inventory.target));
            match node.skip_reason() {
                Some(reason) if node.info.linux || !is_at_target => self.context.reporter.skip(node.name(), reason),
                _ => {}
            }
        }
    }

    /// Executes the plan, and then plans again until nothing is left, which takes in nodes that joined meanwhile.
    async fn reconcile(
        &self,
        inventory: &mut Inventory,
        mut plan: ClusterPlan,
        mut staged: Staged,
        lease: &LeaseLock,
        recorder: &Recorder,
    ) -> Result<()> {
        let context = &self.context;
        for _ in 0..MAX_PLANS {
            let nodes = &NodeCache::new();
            let executor = Executor::new(NodeTasks {
                context,
                inventory,
                plan: &plan,
                staged: &staged,
                lease,
                nodes,
                recorder,
                leaders: Cell::default(),
                a_worker_has_passed: Cell::new(false),
            });
            tokio::select! { outcome = executor.run() => outcome?, never = nodes.watch(&context.api) => match never {} }

            inventory.refresh_after_plan(context).await?;
            if self.saved.is_some() {
                for node in
                    inventory.nodes.values().filter(|node| node.selected && node.probe.is_none() && node.is_eligible())
                {
                    context.reporter.skip(node.name(), "it is not in the saved plan");
                }
                return Ok(());
            }
            inventory.inspect(context, None).await?;
            plan = self.plan(inventory, None)?;
            let findings = self.findings(inventory, &plan).await?;
            findings.iter().for_each(|finding| context.reporter.observer.event(Event::Finding(finding)));
            self.report_skipped(inventory);
            enforce(&findings)
                .map_err(|error| error.within("the planned nodes are done, but not those that joined or came back"))?;
            recorder.plan(inventory, &plan).await?;
            if plan.batches.is_empty() {
                return Ok(());
            }
            staged = staging::stage(context, inventory, &plan).await?;
        }
        Err(Error::failed("nodes keep joining with an old kubelet or configuration")
            .hint("update the image that new nodes start from, and run the same command"))
    }

    /// Removes the taint that a killed roll left on nodes with no work, and the cordon from a node that went down
    /// in the middle of its drain.
    async fn remove_stale_marks(&self, inventory: &Inventory, plan: &ClusterPlan) -> Result<()> {
        let kubelets = plan.batches_to_run().iter().filter(|batch| batch.stage == Stage::Kubelet);
        let planned: BTreeSet<_> = kubelets.flat_map(|batch| &batch.nodes).map(String::as_str).collect();
        for node in inventory.nodes.values() {
            if node.info.skip_reason().is_some() && node.info.has_unfinished_kubelet() {
                marks::update(&self.context.api, node.name(), Marks::clear).await?;
            } else if node.info.marks.tainted && !planned.contains(node.name()) {
                marks::update(&self.context.api, node.name(), |marks| marks.tainted = false).await?;
            }
        }
        Ok(())
    }

    /// Removes this run's files from the nodes, except where an earlier roll's are still needed.
    async fn clean_new_hosts(&self, inventory: &Inventory) {
        let nodes =
            inventory.nodes.values().filter(|node| node.probe.as_ref().is_some_and(|probe| !probe.has_leftovers));
        staging::clean(&self.context, nodes.map(|node| &node.info.host)).await;
    }
}
