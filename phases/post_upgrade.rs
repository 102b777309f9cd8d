//! Removes the kubelet flags that the target's kubelet rejects, including those removed in minors that this node skips.

use crate::error::Result;
use crate::kubeadm::kubelet_flags;
use crate::kubeadm::release::Change;
use crate::model::paths::KUBELET_FLAGS;
use crate::pipeline::{Plan, Upgrade};

pub fn plan(upgrade: &Upgrade, plan: &mut Plan) -> Result<()> {
    if let Some(node) = upgrade.node().filter(|_| upgrade.target.has(Change::NoPauseFlag))
        && let Some(flags) = plan.file(node, KUBELET_FLAGS)
    {
        plan.write(node, KUBELET_FLAGS, kubelet_flags::without(flags, kubelet_flags::PAUSE_IMAGE));
    }
    Ok(())
}
