//! The findings of a roll: those that its nodes reported, and those that only the whole inventory shows.

use std::collections::BTreeMap;

use super::inventory::{Inventory, NodeEntry};
use super::options::Options;
use super::plan::{ClusterPlan, Task};
use crate::checks::{self, Finding, Severity};
use crate::error::Error;
use crate::node::revert;
use crate::report::some_of;

/// The check that fails if a node cannot be reached or inspected.
pub const NODE_ACCESS: &str = "NodeAccess";

const CANNOT_GO_BACK: &str = "make them Ready and selected; a node that joined after the upgrade has no old kubelet, \
                              so drain it and delete its Node, or install the old kubelet there by hand";

pub fn node_access(error: &Error) -> Finding {
    Finding::blocker(NODE_ACCESS, &error.cause, error.hint.as_deref().unwrap_or("fix this on the node"))
}

/// Merges findings that several nodes share into one that names the nodes.
pub fn merge<'a>(findings: impl IntoIterator<Item = (&'a str, Finding)>) -> Vec<Finding> {
    let mut nodes = BTreeMap::<_, Vec<_>>::new();
    for (node, found) in findings {
        nodes.entry((found.severity, found.check, found.message, found.fix)).or_default().push(node);
    }
    let merged = nodes.into_iter().map(|((severity, check, message, fix), mut nodes)| {
        nodes.sort_unstable();
        Finding { severity, check, fix, message: format!("{}: {message}", some_of(nodes)) }
    });
    merged.collect()
}

/// A worker with nothing to do cannot block the roll, unless a conflict hides what it has to do.
pub fn of_nodes(inventory: &Inventory, plan: &ClusterPlan) -> Vec<Finding> {
    let (planned, mut found) = (plan.nodes(), Vec::new());
    for node in inventory.nodes.values() {
        let matters = |finding: &&Finding| {
            node.is_control_plane()
                || planned.contains(node.name())
                || [checks::LOCAL_EDITS, revert::CHECK].contains(&&*finding.check)
        };
        match &node.report {
            Some(Ok(report)) => {
                found.extend(report.findings.iter().filter(matters).map(|one| (node.name(), one.clone())))
            }
            Some(Err(error)) if node.is_unchecked => {
                found.push((node.name(), node_access(error).with_severity(Severity::Unchecked)))
            }
            Some(Err(error)) => found.push((node.name(), node_access(error))),
            None => {}
        }
    }
    merge(found)
}

/// Collects findings that each name some nodes or objects.
pub struct Findings<'a> {
    pub ignored: &'a [String],
    pub found: Vec<Finding>,
}

impl Findings<'_> {
    /// Adds nothing if there are no names.
    pub fn add(&mut self, check: &str, severity: Severity, names: &[impl std::fmt::Display], message: &str, fix: &str) {
        let severity = if checks::is_ignored(check, self.ignored) { severity.max(Severity::Warning) } else { severity };
        if !names.is_empty() {
            self.found
                .push(Finding::blocker(check, format!("{message}: {}", some_of(names)), fix).with_severity(severity));
        }
    }
}

pub fn of_cluster(inventory: &Inventory, plan: &ClusterPlan, options: &Options, ignored: &[String]) -> Vec<Finding> {
    let (target, mut findings) = (&inventory.target, Findings { ignored, found: Vec::new() });
    let names = |is_in: &dyn Fn(&NodeEntry) -> bool| -> Vec<_> {
        inventory.nodes.values().filter(|node| is_in(node)).map(NodeEntry::name).collect()
    };
    let before_hook = |node: &NodeEntry| node.info.marks.gates.as_ref()?.kubelet.clone();
    let kubelet = |node: &NodeEntry| {
        node.kubelet_after_rollback().or(node.info.kubelet.clone()).unwrap_or_else(|| target.clone())
    };
    let (too_new, stays_newer) = match inventory.goal.is_rollback() {
        true => (CANNOT_GO_BACK, CANNOT_GO_BACK),
        false => ("choose a later target", "make them Ready and selected"),
    };
    findings.add(
        "KubeletVersionSkew",
        Severity::Blocker,
        &names(&|node| !node.is_eligible() && node.info.is_too_old_for(target)),
        "these kubelets would not be upgraded, and are too old for the target",
        "make them Ready and selected, or choose a nearer target",
    );
    findings.add(
        "KubeletVersionSkew",
        Severity::Blocker,
        &names(&|node| before_hook(node).unwrap_or_else(|| kubelet(node)).minor() > target.minor()),
        "these kubelets are a minor newer than the target",
        too_new,
    );
    findings.add(
        "KubeletVersionSkew",
        Severity::Warning,
        &names(&|node| {
            (!node.is_eligible() || inventory.goal.is_rollback())
                && kubelet(node).minor() == target.minor()
                && kubelet(node).patch() > target.patch()
        }),
        "these kubelets would not be downgraded, and would stay newer than the API server",
        stays_newer,
    );
    findings.add(
        "NodeNotPassed",
        if plan.batches.is_empty() { Severity::Warning } else { Severity::Blocker },
        &names(&|node| !node.selected && node.has_unfinished_kubelet()),
        "an earlier roll began on these nodes and they have not passed, but --node-selector leaves them out",
        "select them too, or pass --ignore-preflight-errors=NodeNotPassed",
    );
    findings.add(
        "NodeRole",
        Severity::Warning,
        &names(&|node| node.report().is_some() && node.is_control_plane() != node.info.has_control_plane_label),
        "the control-plane label of these Nodes disagrees with their manifests, and the roll goes by the manifests",
        "correct the label node-role.kubernetes.io/control-plane",
    );
    if let Some(selector) = options.node_selector.as_ref().filter(|_| names(&|node| node.selected).is_empty()) {
        let message = format!("--node-selector {selector:?} matches no Node, so no kubelet is upgraded");
        findings.found.push(Finding::warning(
            "NodeSelector",
            message,
            "check the selector, unless that is what you want",
        ));
    }

    let unavailable = names(&NodeEntry::is_unavailable_worker);
    let takes_a_worker_down = plan.nodes_with(Task::Cordon).any(|(_, name)| {
        let node = &inventory.nodes[name];
        !node.is_control_plane() && !node.info.marks.unschedulable
    });
    if takes_a_worker_down && unavailable.len() >= plan.max_unavailable {
        let message = format!("workers that are not Ready use up --max-unavailable: {}", some_of(unavailable));
        let fix = "make them Ready, delete their Nodes, or raise --max-unavailable";
        findings.found.push(Finding::blocker("MaxUnavailable", message, fix));
    }
    findings.found
}
