//! Checks that the host meets the requirements of the target's kubelet.

use super::{CheckContext, Findings, Severity};
use crate::kubeadm::release::Change;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else {
        let message = "nothing on the nodes themselves was checked: local edits, etcd, certificates, disks, runtimes";
        return findings.add(
            Severity::Unchecked,
            message,
            "run this as root on a control plane, or `upgrade cluster --dry-run`",
        );
    };
    let is_waived = context.node_kubelet_config().is_some_and(|config| config["failCgroupV1"] == false);
    if !node.system.cgroup_v2 && context.destination.has(Change::FailCgroupV1) && !is_waived {
        findings.block(
            format!("this host uses cgroup v1, on which kubelet {} refuses to start", context.destination.version),
            "boot with systemd.unified_cgroup_hierarchy=1, or set failCgroupV1: false in ConfigMap kubelet-config",
        );
    }
}
