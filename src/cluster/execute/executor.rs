//! Runs a plan's batches in order, with as many nodes in flight as the batch and `--max-unavailable` allow.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use futures::stream::{self, FuturesUnordered, StreamExt};
use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::drains::MIN_CACHE_TIMEOUT;
use super::estimate::Estimate;
use super::node_tasks::{NodeTasks, Stop};
use super::recorder::Recorder;
use super::staging::Staged;
use super::versions::VersionCheck;
use crate::api::lease::LeaseLock;
use crate::cluster::context::Context;
use crate::cluster::events::{Event, Stage};
use crate::cluster::health::endpoint::Endpoint;
use crate::cluster::health::monitor::Monitor;
use crate::cluster::health::{controllers, skew};
use crate::cluster::inventory::Inventory;
use crate::cluster::marks;
use crate::cluster::outcome::{Outcome, Pause};
use crate::cluster::plan::{Batch, BatchKind, ClusterPlan, Task};
use crate::cluster::workloads::cache::Cache;
use crate::cluster::workloads::order;
use crate::engine::signals;
use crate::error::{Error, Kind, Reason, Result};
use crate::model::Signal;
use crate::poll::Status;
use crate::report::{ProgressCount, some_of};
use crate::transport::PARALLEL_CONNECTIONS;

/// How often it is checked whether another node can start.
const TICK: Duration = Duration::from_millis(250);
/// After a choice that found no node to start, this long passes before the next, since one reads every pod.
const CHOICE_PAUSE: Duration = Duration::from_secs(1);

/// The nodes whose drains were blocked under `--on-blocked-drain=defer`, each with its batch and the cause.
type Deferred<'a> = BTreeMap<&'a str, (&'a Batch, String)>;

/// Why no further batch runs.
enum Halt {
    Paused(Pause),
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// What is consulted or told before and after each change, through all of a roll's plans.
#[derive(Clone, Copy)]
pub struct Guards<'a> {
    pub lease: &'a LeaseLock,
    pub recorder: &'a Recorder<'a>,
    pub monitor: &'a Monitor<'a>,
    pub endpoint: &'a Endpoint<'a>,
}

pub async fn run<'a>(
    context: &'a Context<'a>,
    inventory: &'a Inventory,
    (plan, staged): &'a (ClusterPlan, Staged),
    Guards { lease, recorder, monitor, endpoint }: Guards<'a>,
) -> Result<Outcome> {
    let (cache, leaders, a_worker_has_passed) = (&Cache::new(), Cell::default(), Cell::default());
    let tasks = NodeTasks {
        context,
        inventory,
        plan,
        staged,
        lease,
        cache,
        in_flight: Default::default(),
        back_in_service: Default::default(),
        recorder,
        monitor,
        endpoint,
        leaders,
        a_worker_has_passed,
    };
    if plan.nodes_with(Task::UpgradeControlPlane).next().is_some() {
        endpoint.warn_if_hidden();
    }
    let executor = Executor { estimate: RefCell::new(Estimate::new(plan.batches_to_run())), tasks };
    match tokio::select! { outcome = executor.run() => outcome, never = cache.watch_nodes(&context.api) => match never {} }
    {
        Ok(()) => Ok(plan.end),
        Err(Halt::Paused(pause)) => Ok(Outcome::Paused(pause)),
        Err(Halt::Failed(error)) => Err(error),
    }
}

struct Executor<'a> {
    tasks: NodeTasks<'a>,
    estimate: RefCell<Estimate<'a>>,
}

impl<'a> Executor<'a> {
    async fn run(&self) -> Result<(), Halt> {
        let go_together = |a: &Batch, b: &Batch| {
            use Stage::{Addons, Kubelet, Rollout};
            matches!((a.stage, b.stage), (Addons, Rollout) | (Rollout | Kubelet, Kubelet))
        };
        for batches in self.tasks.plan.batches_to_run().chunk_by(go_together) {
            match batches.iter().position(|batch| batch.stage == Stage::Kubelet) {
                Some(first) => self.upgrade_kubelets(&batches[..first], &batches[first..]).await?,
                None => self.run_other_batches(batches).await?,
            }
        }
        let NodeTasks { context, inventory, plan, .. } = self.tasks;
        if let Some(rollback) = plan.policy.jobs.reverts.as_ref().filter(|_| plan.end == Outcome::Done) {
            let work = async |status: Status| VersionCheck { context, inventory, plan, rollback }.run(status).await;
            context.reporter.stage(None, Stage::Versions, plan.target(), work).await?;
        }
        Ok(())
    }

    /// Runs batches that restart no kubelet.
    async fn run_other_batches(&self, batches: &'a [Batch]) -> Result<(), Halt> {
        for batch in batches {
            if batch.stage == Stage::ControlPlane
                && self.tasks.plan.policy.records_hops
                && self.pause_in(batch).is_none()
            {
                self.tasks.recorder.begin_hop(&batch.version).await?;
            }
            match batch.stage {
                Stage::Rollout => self.await_controllers_and_addons(batch).await?,
                _ => _ = self.run_batch(batch, &batch.nodes, None).await?,
            }
        }
        Ok(())
    }

    /// Why no more of this batch's nodes may start. A node that an earlier attempt began is not new.
    fn pause_in(&self, batch: &Batch) -> Option<Pause> {
        let at_deadline = self
            .tasks
            .context
            .options
            .deadline
            .filter(|deadline| Timestamp::now() >= *deadline)
            .map(|_| Pause::AtDeadline);
        let pause = at_deadline.or(self.tasks.is_asked_to_pause().then_some(Pause::Requested));
        pause.filter(|_| batch.kind != BatchKind::Unfinished && !batch.is_cluster_wide())
    }

    async fn await_controllers_and_addons(&self, batch: &Batch) -> Result<()> {
        let NodeTasks { context, inventory, plan, .. } = self.tasks;
        let is_cordoned = std::ptr::eq(batch, &plan.batches[0]) && plan.cordoned_first_node(inventory).is_some();
        let (api, monitor, timeout) = (&context.api, self.tasks.monitor, context.options.drain_timeout);
        let work = async |status: Status| {
            if batch.kind == BatchKind::Skew {
                skew::await_skew(api, &batch.version, timeout, status).await?;
            } else {
                self.tasks.await_leaders(status).await?;
                if !is_cordoned && inventory.must_await_dns && monitor.guards(&Signal::CoreDnsRollout.to_string()) {
                    controllers::await_dns(api, timeout, status).await?;
                }
                let was_healthy = monitor.guards(controllers::KUBE_PROXY);
                controllers::await_proxy(api, was_healthy, &context.options.health.accepted, status).await?;
            }
            if plan.restarts_control_plane_after(batch) {
                controllers::let_dns_settle(api, status).await?;
            }
            Ok(())
        };
        context.reporter.stage(None, Stage::Rollout, &batch.version, work).await?;
        if is_cordoned { Ok(()) } else { monitor.await_health(None, &batch.version, false).await }
    }

    /// Runs the add-ons' batches, if there are any, and then consecutive kubelet batches.
    ///
    /// The kubelets' nodes are tainted meanwhile, so that evicted pods move to nodes that are already done and are not
    /// evicted twice. The first one to be drained is tainted before the add-ons, so that new CoreDNS pods avoid it.
    async fn upgrade_kubelets(&self, addons: &'a [Batch], batches: &'a [Batch]) -> Result<(), Halt> {
        let to_drain = || batches.iter().filter(|batch| batch.has(Task::Cordon)).flat_map(|batch| &batch.nodes);
        let outcome = async {
            self.set_taints(to_drain().take(1).filter(|_| !addons.is_empty()), true).await?;
            self.run_other_batches(addons).await?;
            self.set_taints(to_drain(), true).await?;
            let work = Box::pin(self.run_kubelet_batches(batches));
            match batches.iter().any(|batch| batch.has(Task::Drain) || batch.kind == BatchKind::Unfinished) {
                true => Box::pin(self.tasks.cache.with_workloads(&self.tasks.context.api, work)).await,
                false => work.await,
            }
        };
        let outcome = outcome.await;
        // Uncordoning a node removes its taint, so after a success only skipped nodes still have one.
        let skipped = self.tasks.context.reporter.summary.borrow().skipped.clone();
        let left = to_drain().filter(|name| outcome.is_err() || skipped.contains_key(*name));
        let untainted = self.set_taints(left, false).await;
        match outcome {
            Err(Halt::Failed(_)) => outcome,
            _ => untainted.map_err(Halt::Failed).and(outcome),
        }
    }

    async fn set_taints(&self, nodes: impl Iterator<Item = &String>, tainted: bool) -> Result<()> {
        let set =
            async |name: &String| marks::update(&self.tasks.context.api, name, |marks| marks.tainted = tainted).await;
        let mut outcomes = stream::iter(nodes).map(set).buffer_unordered(PARALLEL_CONNECTIONS);
        while outcomes.next().await.transpose()?.is_some() {}
        Ok(())
    }

    async fn run_kubelet_batches(&self, batches: &'a [Batch]) -> Result<(), Halt> {
        let plan = self.tasks.plan;
        self.tasks.a_worker_has_passed.set(plan.has_passed_a_worker && batches[0].version == *plan.target());
        let total = batches.iter().map(|batch| batch.nodes.len()).sum();
        let progress = ProgressCount::start(&format!("kubelets at {}", batches[0].version), total);
        let (mut deferred, mut blocked) = (Deferred::new(), Deferred::new());
        for batch in batches {
            progress.label(&batch.title);
            deferred.extend(self.run_batch(batch, &batch.nodes, Some(&progress)).await?);
        }
        // Each deferred node gets one more try, after all the others.
        for batch in batches {
            let is_deferred =
                |name: &&String| deferred.get(name.as_str()).is_some_and(|(own, _)| std::ptr::eq(*own, batch));
            blocked.extend(self.run_batch(batch, batch.nodes.iter().filter(is_deferred), Some(&progress)).await?);
        }
        if blocked.is_empty() {
            return Ok(());
        }
        let causes: String = blocked.iter().take(8).map(|(node, (_, cause))| format!("\n  {node}: {cause}")).collect();
        Err(Error::failed(format!("all other kubelets are done, but not those on {}{causes}", some_of(blocked.keys())))
            .hint("unblock their drains and run the same command")
            .into())
    }

    /// Runs a batch's tasks on these nodes. After a failure no further node is started, and those in flight finish.
    async fn run_batch(
        &self,
        batch: &'a Batch,
        nodes: impl IntoIterator<Item = &'a String>,
        progress: Option<&ProgressCount>,
    ) -> Result<Deferred<'a>, Halt> {
        let context = self.tasks.context;
        let (mut queue, mut running) = (nodes.into_iter().collect::<VecDeque<_>>(), FuturesUnordered::new());
        let (mut in_flight, mut deferred, mut failure) = (Vec::<&String>::new(), Deferred::new(), None);
        let wait_for_room = || signals::poll(context.options.drain_timeout.max(MIN_CACHE_TIMEOUT), &|_| {});
        let mut poll = wait_for_room();
        let run = async |name: &'a String| (name, Instant::now(), self.tasks.run(batch, name).await);
        let (mut pause, mut chooses_at) = (None, Instant::now());
        while !running.is_empty() || (failure.is_none() && !queue.is_empty()) {
            while !queue.is_empty() && failure.is_none() && self.has_slot(batch, &in_flight) {
                pause = self.pause_in(batch);
                if pause.is_some() {
                    queue.clear();
                    break;
                }
                if Instant::now() < chooses_at && !in_flight.is_empty() {
                    break;
                }
                match self.choose(batch, queue.make_contiguous(), &self.unavailable(batch, &in_flight)) {
                    Ok(at) => {
                        let snapshot = self.tasks.cache.snapshot().ok().filter(|_| batch.has(Task::Drain));
                        chooses_at =
                            Instant::now() + snapshot.map_or(Duration::ZERO, |it| order::head_start(&it, queue[at]));
                        in_flight.push(queue[at]);
                        running.extend(queue.remove(at).map(run));
                    }
                    Err(state) if in_flight.is_empty() && !poll.wait(&state).await? => {
                        return Err(poll
                            .timed_out(&state)
                            .hint("make them Ready, or raise --max-unavailable, and run the same command")
                            .into());
                    }
                    Err(_) => {
                        chooses_at = Instant::now() + CHOICE_PAUSE;
                        break;
                    }
                }
            }
            let Ok(Some((name, began, outcome))) = timeout(TICK, running.next()).await else {
                continue;
            };
            in_flight.retain(|other| *other != name);
            poll = wait_for_room();
            let error = match outcome {
                Ok(()) | Err(Stop::Skipped(_)) => {
                    progress.inspect(|progress| progress.advance());
                    let estimate =
                        self.estimate.borrow_mut().node_ended(batch, outcome.is_ok().then(|| began.elapsed()));
                    estimate
                        .into_iter()
                        .for_each(|estimate| context.reporter.observer.event(Event::Progress(estimate)));
                    continue;
                }
                Err(Stop::DrainBlocked(error)) if context.options.defer_blocked_drains => {
                    context.reporter.warn(&format!("deferring {name}: {error}"));
                    deferred.insert(name, (batch, error.cause));
                    continue;
                }
                Err(Stop::DrainBlocked(error)) => {
                    let fix = error.hint.clone().unwrap_or_default();
                    let more = "The node keeps its kubelet; see also --drain-timeout and --on-blocked-drain=defer";
                    error.of_kind(Kind::Failed).hint(format!("{fix}; then run the same command. {more}"))
                }
                Err(Stop::Failed(error)) if failure.is_some() && error.reason == Some(Reason::Interrupted) => continue,
                Err(Stop::Failed(error)) => error,
            };
            let error = error.within(name);
            match failure {
                None => failure = Some(error),
                // The first failure is the roll's error. Later ones are shown too, since each names a node's state.
                Some(_) => context.reporter.warn(&format!("{error}\n  {}", error.hint.as_deref().unwrap_or_default())),
            }
        }
        failure.map(Halt::Failed).or(pause.map(Halt::Paused)).map_or(Ok(deferred), Err)
    }

    /// Workers go one at a time until one has passed, in case the canary was skipped or deferred.
    fn max_parallel(&self, batch: &Batch) -> usize {
        if self.tasks.a_worker_has_passed.get() || !batch.has(Task::Cordon) { batch.max_parallel } else { 1 }
    }

    /// The nodes in flight that count against `--max-unavailable`.
    fn unavailable<'n>(&self, batch: &Batch, in_flight: &[&'n String]) -> Vec<&'n String> {
        let (back, overlaps) = (self.tasks.back_in_service.borrow(), self.tasks.plan.overlaps_gates(batch));
        in_flight
            .iter()
            .copied()
            .filter(|name| !(overlaps && self.max_parallel(batch) > 1 && back.contains(*name)))
            .collect()
    }

    /// As many nodes again as may be unavailable can be waiting for their evicted pods.
    fn has_slot(&self, batch: &Batch, in_flight: &[&String]) -> bool {
        self.unavailable(batch, in_flight).len() < self.max_parallel(batch)
            && in_flight.len() < 2 * self.max_parallel(batch)
    }

    /// Returns the position in the queue of the node to start, or the reason why none can start now.
    fn choose(&self, batch: &Batch, queue: &[&String], unavailable: &[&String]) -> Result<usize, String> {
        let NodeTasks { context, plan, cache, .. } = &self.tasks;
        self.check_room(batch, queue[0], unavailable)?;
        // Nodes that go one at a time keep the preview's order.
        if !batch.has(Task::Drain) || batch.max_parallel == 1 {
            return Ok(0);
        }
        let at = order::choose(&*cache.snapshot()?, plan.policy.drain_rules(context), queue, unavailable);
        let at = at.ok_or("the next drain needs a node that is in flight")?;
        self.check_room(batch, queue[at], unavailable).map_or(Ok(0), |()| Ok(at))
    }

    /// Fails, with the reason, if taking this node down now would exceed `--max-unavailable`.
    fn check_room(&self, batch: &Batch, next: &str, in_flight: &[&String]) -> Result<(), String> {
        let NodeTasks { inventory, plan, cache, .. } = &self.tasks;
        let is_worker = |name: &str| inventory.nodes.get(name).is_none_or(|node| !node.is_control_plane());
        // Control planes do not count. Nor does a node that is cordoned already, by the operator or an earlier roll.
        let counts = |name: &str| {
            let marks = &inventory.nodes[name].info.marks;
            is_worker(name) && !(marks.unschedulable && (!marks.cordoned_by_us || batch.kind == BatchKind::Unfinished))
        };
        if !batch.has(Task::Cordon) || !counts(next) {
            return Ok(());
        }
        let snapshot = cache.nodes()?;
        let not_ready: Vec<_> =
            snapshot.nodes.iter().filter(|(_, node)| !node.is_ready).map(|(name, _)| name).collect();
        // A node that is down already is skipped in its turn, or is one that an earlier roll must finish.
        if not_ready.iter().any(|name| *name == next) {
            return Ok(());
        }
        let is_draining = |name: &String| in_flight.contains(&name) && counts(name);
        let down: Vec<_> = not_ready.into_iter().filter(|name| is_worker(name) && !is_draining(name)).collect();
        if down.len() + in_flight.iter().filter(|name| counts(name)).count() < plan.max_unavailable {
            return Ok(());
        }
        Err(format!("workers that are not Ready use up --max-unavailable: {}", some_of(down)))
    }
}
