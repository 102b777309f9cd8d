//! Removes the kubelet flags that the target's kubelet rejects, including those removed in minors that this node skips.
//! Also lists what the target's kubeadm would do and kubewinch does not.

use crate::error::Result;
use crate::kubeadm::kubelet_flags::{self, PAUSE_IMAGE, RUNTIME_ENDPOINT};
use crate::kubeadm::release::Change;
use crate::model::paths::KUBELET_FLAGS;
use crate::pipeline::{Plan, Upgrade};

pub fn plan(upgrade: &Upgrade, plan: &mut Plan) -> Result<()> {
    let target = &upgrade.target;
    for (version, generated) in &upgrade.facts.generated {
        plan.notes
            .extend(generated.not_done.iter().map(|action| format!("not done: kubeadm {version} would {action}")));
    }
    if let Some(node) = upgrade.node()
        && let Some(flags) = plan.file(node, KUBELET_FLAGS)
    {
        // The CRI socket's flag is left to the kubelet-config phase, which knows whether the kubelet can do without it.
        let removed = upgrade.removed_kubelet_flags(&target.version).filter(|name| *name != RUNTIME_ENDPOINT);
        let removed = removed.chain(target.has(Change::NoPauseFlag).then_some(PAUSE_IMAGE));
        plan.write(
            node,
            KUBELET_FLAGS,
            removed.fold(flags.to_owned(), |text, name| kubelet_flags::without(&text, name)),
        );
    }
    Ok(())
}
