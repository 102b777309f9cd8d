//! The roles and bindings that let nodes join and rotate their certificates.

use crate::error::Result;
use crate::kubeadm::rbac;
use crate::model::ObjectRef;
use crate::pipeline::{Plan, Upgrade};

pub fn plan(upgrade: &Upgrade, plan: &mut Plan) -> Result<()> {
    let mut objects = upgrade.target.grants("bootstrap-token", rbac::bootstrap(&upgrade.target));
    // A newer kubeadm issues the apiserver-kubelet-client certificate without a group. `kubectl logs` and `kubectl
    // exec` then work only with this binding.
    let mut leaves = upgrade.node().into_iter().flat_map(|node| &node.certificates.leaves);
    let lacks_group =
        leaves.any(|state| state.leaf.name == "apiserver-kubelet-client" && state.summary.organizations.is_empty());
    let binding = rbac::kubelet_client_binding();
    if lacks_group && objects.iter().all(|object| ObjectRef::of(object) != ObjectRef::of(&binding)) {
        objects.push(binding);
    }
    plan.grant(upgrade, objects);
    Ok(())
}
