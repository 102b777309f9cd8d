//! Checks that etcd would keep its members and find its data after a restart. No flag skips this.

use super::{CheckContext, Finding};
use crate::kubeadm::etcd_data::{self, CHECK};
use crate::model::Component;

pub fn findings(context: &CheckContext) -> Vec<Finding> {
    let present = context.node().and_then(|node| node.manifest(Component::Etcd).ok());
    let Some((present, next)) = present.zip(context.manifest(Component::Etcd)) else { return Vec::new() };
    // The present manifest counts too, because an undo starts it again.
    let restartable = |etcd| etcd_data::require_restartable(etcd, |path| context.file(path).map(str::to_owned));
    let outcomes = [restartable(&present).and(restartable(&next)), etcd_data::require_same_storage(&present, &next)];
    let errors = outcomes.into_iter().filter_map(Result::err);
    errors.map(|error| Finding::blocker(CHECK, error.cause, error.hint.unwrap_or_default())).collect()
}
