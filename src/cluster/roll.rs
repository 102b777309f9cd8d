//! The sequence of a roll: lock, inventory, plan, checks, preview, staging and execution.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::time::Duration;

use super::context::Context;
use super::events::Event;
use super::executor::Executor;
use super::history::{self, Run};
use super::inventory::Inventory;
use super::marks::{self, Marks};
use super::node_cache::NodeCache;
use super::node_tasks::NodeTasks;
use super::plan::{ClusterPlan, Planner};
use super::preview::Preview;
use super::record::{self, Recorder};
use super::saved_plan::SavedPlan;
use super::staging::{self, Staged};
use super::{checks, drain_checks};
use crate::api::Api;
use crate::api::lease::{self, LeaseLock};
use crate::checks::{Finding, enforce};
use crate::engine::signals;
use crate::error::{Error, Result};
use crate::facts::nodes;
use crate::host::system;
use crate::kubeadm::short_digest;
use crate::model::ObjectRef;
use crate::model::json::JsonExt;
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
}

/// Prepares the client for a roll. A real roll waits for an API server that a previous run is restarting.
pub async fn prepare_api(api: Api, dry_run: bool) -> Result<Api> {
    if dry_run {
        return Ok(api.dry_run());
    }
    let (is_down, api) = (api.time().await.is_err(), api.with_retry_timeout(API_RETRY_TIMEOUT));
    if is_down {
        report::note(format!("{} does not answer; waiting up to two minutes, in case it is restarting.", api.server()));
        Task::run("wait for the API", async |_| api.time().await).await?;
    }
    Ok(api)
}

/// Takes this workstation's lock for a cluster, and returns it with the Lease's holder name.
///
/// The lock is an abstract socket, which the kernel releases when the process ends. Such a socket is visible only
/// within one boot and one network namespace, so the holder name includes both.
fn lock_workstation(cluster_uid: &str) -> Result<(UnixListener, String)> {
    let host = system::host_name();
    let address = SocketAddr::from_abstract_name(format!("kubewinch {}", short_digest(cluster_uid)));
    let socket = address.and_then(|address| UnixListener::bind_addr(&address)).map_err(|_| {
        Error::refused(format!("another roll of this cluster is running on {host}")).hint("wait for it to end")
    })?;
    let scope = (std::fs::read("/proc/sys/kernel/random/boot_id").ok(), std::fs::read_link("/proc/self/ns/net").ok());
    Ok((socket, format!("a roll from {host} ({})", &short_digest(format!("{scope:?}"))[..8])))
}

impl Roll<'_> {
    /// Checks every node and shows the plan. It takes no lock, and so can run beside a real roll.
    pub async fn dry_run(&self, save_to: Option<&Path>) -> Result<()> {
        let (context, cluster_uid) = (&self.context, self.identify_cluster().await?);
        if let Some(holder) = lease::live_holder(&context.api).await? {
            context
                .reporter
                .warn(&format!("{holder} is upgrading this cluster, so this preview may be out of date at once"));
        }
        let (runs, mut inventory) = (history::read(&context.api).await?, Inventory::read(context).await?);
        let preview = self.inspect_and_preview(&mut inventory, &runs).await;
        self.clean_new_hosts(&inventory).await;
        let preview = preview?;
        save_to.map_or(Ok(()), |path| SavedPlan::new(context, &cluster_uid, &inventory, &preview).write(path))
    }

    /// Runs the roll. The outer error means that it did not get the locks, and so did not begin.
    pub async fn run(&self, asks_first: bool) -> Result<Result<()>> {
        let api = &self.context.api;
        let (_lock, holder) = lock_workstation(&self.identify_cluster().await?)?;
        let lease = LeaseLock::new(holder);
        let is_healthy = nodes::list(api).await?.iter().all(|node| node.ready || !node.control_plane);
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
        // With nothing to do, no record is written, unless an earlier attempt's is still open.
        if !plan.batches.is_empty() || record::unfinished(&runs, &inventory).is_some() {
            let checksum = self.saved.map(|saved| saved.checksum.as_str());
            let recorder = Recorder::start(&context.api, &runs, &inventory, &plan, lease.holder(), checksum).await;
            recorder.plan(&inventory, &plan).await?;
            let (outcome, stored) =
                recorder.record(self.reconcile(&mut inventory, plan, staged, lease, &recorder)).await;
            stored.unwrap_or_else(|error| context.reporter.warn(&format!("`cluster status` is out of date: {error}")));
            // After a failure the staged files stay, since the rerun needs them.
            outcome?;
            note_hosts(&inventory);
        }
        staging::clean(context, hosts.values().filter(|host| inventory.nodes.contains_key(&host.name))).await;
        Ok(())
    }

    /// Everything before the first change to the cluster.
    async fn prepare(
        &self,
        inventory: &mut Inventory,
        runs: &[Run],
        asks_first: bool,
    ) -> Result<(ClusterPlan, Staged)> {
        let (context, plan) = (&self.context, self.inspect_and_preview(inventory, runs).await?.plan);
        let verb = if inventory.target.numbers() < plan.from.numbers() { "Downgrade" } else { "Upgrade" };
        let question = format!("\n{verb} {} to {}?", context.api.cluster_name(), inventory.target);
        if asks_first && !plan.batches.is_empty() && !context.reporter.observer.confirm(&question).await {
            return Err(Error::failed("not confirmed; nothing was changed").hint("answer y, or pass --yes"));
        }
        let staged = staging::stage(context, inventory, &plan).await?;
        context.check_health(None, &plan.from).await?;
        Ok((plan, staged))
    }

    /// Inspects the nodes, plans, and shows the preview. It refuses on a blocker, or on drift from a saved plan.
    async fn inspect_and_preview(&self, inventory: &mut Inventory, runs: &[Run]) -> Result<Preview> {
        let context = &self.context;
        let resumed =
            runs.first().filter(|run| self.saved.is_some_and(|saved| run.plan.as_ref() == Some(&saved.checksum)));
        inventory.inspect(context, resumed.map(|run| run.run.as_str())).await?;
        let plan = self.plan(inventory)?;
        let mut findings = self.findings(inventory, &plan).await?;
        findings.extend(checks::of_cluster(inventory, &plan, context.options, &context.inputs.ignored_checks));
        let preview = Preview::new(inventory, plan, findings);
        self.saved.map_or(Ok(()), |saved| saved.require_no_drift(inventory, &preview, resumed.is_some()))?;
        (self.show)(&preview);
        self.report_skipped(inventory);
        enforce(&preview.findings).map(|()| preview)
    }

    fn plan(&self, inventory: &Inventory) -> Result<ClusterPlan> {
        let (options, has_health_check) = (self.context.options, self.context.health_check.is_some());
        Planner { inventory, options, has_health_check, canaries: self.saved.map(|saved| saved.plan.canaries()) }.plan()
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
            let (nodes, controllers_are_ready) = (&NodeCache::new(), Cell::new(false));
            let executor = Executor(NodeTasks {
                context,
                inventory,
                plan: &plan,
                staged: &staged,
                lease,
                nodes,
                recorder,
                controllers_are_ready,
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
            plan = self.plan(inventory)?;
            let findings = self.findings(inventory, &plan).await?;
            findings.iter().for_each(|finding| context.reporter.observer.event(Event::Finding(finding)));
            self.report_skipped(inventory);
            enforce(&findings).map_err(|error| {
                let cause = error.cause.replacen("; nothing was changed", "", 1);
                Error {
                    cause: format!("the planned nodes are done, but not those that joined or came back: {cause}"),
                    ..error
                }
            })?;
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
        let planned = plan.nodes();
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
