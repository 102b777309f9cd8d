//! Checks that etcd would keep its members and find its data after a restart. No flag skips this.

use super::Finding;
use crate::facts::Node;
use crate::kubeadm::etcd_data::{self, CHECK};
use crate::kubeadm::manifest::Manifest;
use crate::model::{Component, Step};

pub fn findings(node: &Node, steps: &[Step]) -> Vec<Finding> {
    let Ok(present) = node.manifest(Component::Etcd) else { return Vec::new() };
    let planned = steps.iter().rev().find_map(|step| step.text_for(&Component::Etcd.manifest()));
    let next = planned.and_then(|text| Manifest::parse(Component::Etcd, text).ok()).unwrap_or_else(|| present.clone());
    // The present manifest counts too, because an undo starts it again.
    let restartable = |etcd| etcd_data::require_restartable(etcd, |path| node.file(path).map(str::to_owned));
    let outcomes = [restartable(&present).and(restartable(&next)), etcd_data::require_same_storage(&present, &next)];
    let errors = outcomes.into_iter().filter_map(Result::err);
    errors.map(|error| Finding::blocker(CHECK, error.cause, error.hint.unwrap_or_default())).collect()
}
