//! Finds changes that cannot be made one control plane at a time: old and new servers could not work side by side,
//! or the old one could not read what the new one has written.

use super::{CheckContext, Findings, Severity};
use crate::kubeadm::manifest::Manifest;
use crate::model::Component;

const ENCRYPTION: &str = "give every API server the provider for reading first, with `identity` still first in the file, \
    and only then let it write";
const SERVICE_ACCOUNTS: &str = "first have every API server accept the new issuer or key beside the old one, then sign \
    with it, and remove the old one once its tokens have expired";
const ETCD: &str = "move the data first, with every API server stopped; to change only the members, add the new ones to \
    etcd before you list them";
const SUBNETS: &str = "add a ServiceCIDR object for more Service addresses, and use the CNI's own procedure for pods";

/// Each component's flags, with the safe procedure.
const FLAGS: [(Component, &str, &str); 6] = [
    (Component::ApiServer, "encryption-provider-config", ENCRYPTION),
    (
        Component::ApiServer,
        "service-account-issuer service-account-key-file service-account-signing-key-file",
        SERVICE_ACCOUNTS,
    ),
    (Component::ApiServer, "etcd-prefix etcd-servers etcd-servers-overrides", ETCD),
    (Component::ApiServer, "service-cluster-ip-range", SUBNETS),
    (Component::ControllerManager, "service-account-private-key-file", SERVICE_ACCOUNTS),
    (Component::ControllerManager, "cluster-cidr service-cluster-ip-range", SUBNETS),
];

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    // An upgrade has always applied such a change, as kubeadm does.
    let severity = if context.goal.is_sync() { Severity::Blocker } else { Severity::Warning };
    for (component, flags, procedure) in FLAGS.into_iter().filter(|(component, ..)| context.swaps(*component)) {
        let Some((old, new)) = node.manifest(component).ok().zip(context.manifest(component)) else { continue };
        for flag in flags.split(' ').filter(|flag| values(&old, flag) != values(&new, flag)) {
            findings.add(
                severity,
                format!("{component}'s --{flag} would change, which is not safe one control plane at a time"),
                format!("{procedure}; docs/sync.md has the steps"),
            );
        }
    }
}

fn values(manifest: &Manifest, flag: &str) -> Vec<String> {
    let given = manifest.flags().into_iter().filter(|(name, _)| name == flag).map(|(_, value)| value);
    let mut values: Vec<_> = given.flat_map(|list| list.split(',').map(str::to_owned).collect::<Vec<_>>()).collect();
    match flag {
        "etcd-servers" => values.sort(),
        "etcd-prefix" => values.retain(|prefix| prefix != "/registry"),
        _ => {}
    }
    values
}
