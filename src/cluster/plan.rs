//! The planner: turns an inventory into ordered batches of nodes and tasks, with no I/O.
//!
//! A hop is one move of the control plane, by at most one minor. Gates are the waits and checks that a node must
//! pass after its upgrade.
//!
//! A saved plan stores these types, so their serialised names are stable.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::events::Stage;
use super::inventory::{Inventory, NodeEntry};
use super::options::Options;
use crate::error::Result;
use crate::model::Version;
use crate::node::inputs::Action;

/// The most nodes in flight, whatever `--max-unavailable` allows. Each holds an ssh process and polls the API.
pub const MAX_PARALLEL: usize = 100;
pub const CANARY: &str = "canary";
pub const UNFINISHED: &str = "begun earlier";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterPlan {
    /// The version of the oldest control plane.
    pub from: Version,
    /// The versions that the control plane goes through. The last is the target.
    pub hops: Vec<Version>,
    /// How many workers may be down at once, including those that are down already.
    pub max_unavailable: usize,
    pub batches: Vec<Batch>,
}

/// Nodes that get the same tasks. A batch ends before the next one begins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Batch {
    /// `ControlPlane`, `Addons`, `Rollout` or `Kubelet`.
    pub stage: Stage,
    pub version: Version,
    pub title: String,
    /// Empty for `Rollout`, which waits for the controllers and add-ons of the whole cluster.
    pub nodes: Vec<String>,
    pub max_parallel: usize,
    /// What is done to each node, in order.
    pub tasks: Vec<Task>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    UpgradeControlPlane,
    UpgradeAddons,
    Cordon,
    Drain,
    UpgradeKubelet,
    /// Waits until the Node and its DaemonSet pods are ready.
    AwaitNode,
    Uncordon,
    AwaitWorkloads,
    HealthCheck,
    /// Records that the node has passed its gates, so that a rerun leaves it alone.
    MarkPassed,
    Pause,
}

impl Batch {
    pub fn has(&self, task: Task) -> bool {
        self.tasks.contains(&task)
    }

    /// The action of the job that each node runs, if there is one.
    pub fn action(&self) -> Option<Action> {
        self.tasks.iter().find_map(|task| match task {
            Task::UpgradeControlPlane => Some(Action::ControlPlane),
            Task::UpgradeAddons => Some(Action::Addons),
            Task::UpgradeKubelet => Some(Action::Kubelet),
            _ => None,
        })
    }
}

impl ClusterPlan {
    /// Each node of each batch that has this task.
    pub fn nodes_with(&self, task: Task) -> impl Iterator<Item = (&Batch, &String)> {
        let batches = self.batches.iter().filter(move |batch| batch.has(task));
        batches.flat_map(|batch| batch.nodes.iter().map(move |node| (batch, node)))
    }

    pub fn nodes(&self) -> BTreeSet<&str> {
        self.batches.iter().flat_map(|batch| &batch.nodes).map(String::as_str).collect()
    }

    pub fn canaries(&self) -> BTreeSet<String> {
        self.batches.iter().filter(|batch| batch.title == CANARY).flat_map(|batch| batch.nodes.clone()).collect()
    }
}

pub struct Planner<'a> {
    pub inventory: &'a Inventory,
    pub options: &'a Options,
    pub has_health_check: bool,
    /// If set, only these nodes can be canaries. A saved plan sets it, so that a resumed roll keeps its order.
    pub canaries: Option<BTreeSet<String>>,
}

/// One kubelet's move to one version.
struct KubeletUpgrade<'a> {
    node: &'a NodeEntry,
    version: Version,
    is_unfinished: bool,
    tasks: Vec<Task>,
}

impl Planner<'_> {
    pub fn plan(&self) -> Result<ClusterPlan> {
        let route = self.inventory.route()?;
        let nodes = || self.inventory.nodes.values();
        let max_unavailable = self.options.max_unavailable.of(nodes().filter(|node| !node.is_control_plane()).count());
        let room = max_unavailable.saturating_sub(nodes().filter(|node| node.is_unavailable_worker()).count());

        let mut before_hop: Vec<Vec<KubeletUpgrade>> = (0..=route.hops.len()).map(|_| Vec::new()).collect();
        for node in nodes().filter(|node| node.is_eligible()) {
            let mut from = node.info.kubelet.clone().unwrap_or_else(|| route.running.clone());
            for (count, (index, version)) in route.kubelet_versions(node).into_iter().enumerate() {
                before_hop[index].extend(self.kubelet_upgrade(node, &from, &version, count == 0));
                from = version;
            }
        }

        let mut batches = Vec::new();
        let reached = [&route.running].into_iter().chain(&route.hops);
        for (index, (upgrades, reached)) in before_hop.into_iter().zip(reached).enumerate() {
            // Evicted pods need working controllers and DNS, so drains wait for them. The end of a roll does too.
            let is_settled = batches.last().is_some_and(|last: &Batch| last.stage == Stage::Kubelet);
            let ends_with_addons =
                index == route.hops.len() && batches.last().is_some_and(|last: &Batch| last.stage != Stage::Kubelet);
            if !is_settled && (ends_with_addons || !upgrades.is_empty()) {
                batches.push(serial(Stage::Rollout, reached, "controllers and add-ons", Vec::new(), Vec::new()));
            }
            batches.extend(self.kubelet_batches(upgrades, room.clamp(1, MAX_PARALLEL)));
            if let Some(hop) = route.hops.get(index) {
                batches.extend(self.control_plane_batch(hop, index == 0));
                batches.extend(self.addons_batch(hop, index == 0));
            }
        }
        Ok(ClusterPlan { from: route.running, hops: route.hops, max_unavailable, batches })
    }

    /// The last tasks for each node.
    fn closing_tasks(&self) -> impl Iterator<Item = Task> {
        let pause = (!self.options.pause.is_zero()).then_some(Task::Pause);
        self.has_health_check.then_some(Task::HealthCheck).into_iter().chain([Task::MarkPassed]).chain(pause)
    }

    /// The reports describe only the first hop. Every later hop changes every control plane.
    fn control_plane_batch(&self, hop: &Version, is_first_hop: bool) -> Option<Batch> {
        let mut due = Vec::new();
        for (node, state) in self.inventory.control_planes() {
            let is_unfinished = state.unfinished.is_some() || node.has_unfinished_control_plane();
            let has_own_changes = node.changes(Action::ControlPlane).iter().any(|change| !change.cluster_wide);
            if !is_first_hop || is_unfinished || has_own_changes || state.version.differs_from(hop) {
                due.push((!(is_first_hop && is_unfinished), node.name().to_owned()));
            }
        }
        due.sort();
        let mut nodes: Vec<_> = due.into_iter().map(|(_, name)| name).collect();
        // Any control plane's job makes the cluster-wide changes, so one is enough if there are no others.
        if nodes.is_empty() {
            let (node, _) =
                self.inventory.control_planes().find(|(node, _)| !node.changes(Action::ControlPlane).is_empty())?;
            nodes.push(node.name().to_owned());
        }
        let tasks = [Task::UpgradeControlPlane].into_iter().chain(self.closing_tasks()).collect();
        Some(serial(Stage::ControlPlane, hop, "control planes", nodes, tasks))
    }

    fn addons_batch(&self, hop: &Version, is_first_hop: bool) -> Option<Batch> {
        let is_due = |(node, _): &(&NodeEntry, _)| !is_first_hop || !node.changes(Action::Addons).is_empty();
        let (node, _) = self.inventory.control_planes().filter(is_due).last()?;
        Some(serial(Stage::Addons, hop, "add-ons", vec![node.name().to_owned()], vec![Task::UpgradeAddons]))
    }

    /// Returns `None` if there is nothing to do. The node's report describes only its first upgrade.
    fn kubelet_upgrade<'n>(
        &self,
        node: &'n NodeEntry,
        from: &Version,
        to: &Version,
        is_first: bool,
    ) -> Option<KubeletUpgrade<'n>> {
        let state = node.report().filter(|_| is_first).map(|report| &report.kubelet);
        let is_unfinished = is_first && node.has_unfinished_kubelet();
        let restarts =
            from.differs_from(to) || state.is_some_and(|state| state.needs_restart || state.is_half_upgraded);
        let skips_drain = self.options.skip_patch_drains && from.minor() == to.minor();
        let mut tasks = Vec::new();
        if restarts {
            tasks.push(Task::Cordon);
            tasks.extend((!skips_drain).then_some(Task::Drain));
        }
        if restarts || (is_first && !node.changes(Action::Kubelet).is_empty()) {
            tasks.push(Task::UpgradeKubelet);
        }
        if restarts || is_unfinished {
            tasks.extend([Task::AwaitNode, Task::Uncordon, Task::AwaitWorkloads]);
            tasks.extend(self.closing_tasks());
        }
        (!tasks.is_empty()).then(|| KubeletUpgrade { node, version: to.clone(), is_unfinished, tasks })
    }

    /// Orders the kubelets: those that have not passed, one canary, the control planes, and then the workers, one
    /// zone after another. Only workers run in parallel.
    fn kubelet_batches(&self, mut upgrades: Vec<KubeletUpgrade>, parallel_workers: usize) -> Vec<Batch> {
        upgrades.sort_by_key(|upgrade| (&upgrade.node.info.zone, upgrade.node.name()));
        let mut take =
            |is_in: &dyn Fn(&KubeletUpgrade) -> bool| upgrades.extract_if(.., |one| is_in(one)).collect::<Vec<_>>();
        let unfinished = take(&|upgrade| upgrade.is_unfinished);
        // A kubelet's restart can restart etcd, so a node with an etcd member is never in a parallel batch.
        let control_planes = take(&|upgrade| {
            upgrade.node.is_control_plane() || upgrade.node.report().is_some_and(|report| report.hosts_etcd)
        });
        let can_be_canary = |upgrade: &&KubeletUpgrade| {
            upgrade.tasks.contains(&Task::Cordon)
                && self.canaries.as_ref().is_none_or(|names| names.contains(upgrade.node.name()))
        };
        // A node that the operator has cordoned runs no workloads, so it is the canary only if all are cordoned.
        let canary = upgrades.iter().filter(can_be_canary).min_by_key(|upgrade| upgrade.node.info.marks.unschedulable);
        let canary = canary.map(|upgrade| upgrade.node.name());
        let canary = upgrades.extract_if(.., |upgrade| Some(upgrade.node.name()) == canary).collect();

        let mut zones: BTreeMap<&str, Vec<KubeletUpgrade>> = BTreeMap::new();
        upgrades.into_iter().for_each(|upgrade| zones.entry(&upgrade.node.info.zone).or_default().push(upgrade));
        let mut batches = Vec::new();
        for (title, upgrades) in [(UNFINISHED, unfinished), (CANARY, canary), ("control planes", control_planes)] {
            batches.extend(split_by_tasks(title, upgrades, 1));
        }
        for (zone, upgrades) in zones {
            let title = if zone.is_empty() { "workers".to_owned() } else { format!("workers in {zone}") };
            batches.extend(split_by_tasks(&title, upgrades, parallel_workers));
        }
        batches
    }
}

fn serial(stage: Stage, version: &Version, title: &str, nodes: Vec<String>, tasks: Vec<Task>) -> Batch {
    Batch { stage, version: version.clone(), title: title.to_owned(), nodes, max_parallel: 1, tasks }
}

/// Makes one batch for each distinct version and list of tasks.
fn split_by_tasks(title: &str, upgrades: Vec<KubeletUpgrade>, max_parallel: usize) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    for KubeletUpgrade { node, version, tasks, .. } in upgrades {
        match batches.iter_mut().find(|batch| batch.version == version && batch.tasks == tasks) {
            Some(batch) => batch.nodes.push(node.name().to_owned()),
            None => batches.push(Batch {
                max_parallel,
                ..serial(Stage::Kubelet, &version, title, vec![node.name().to_owned()], tasks)
            }),
        }
    }
    batches
}
