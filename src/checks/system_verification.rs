//! Checks that the host meets the requirements of the target's kubelet.

use super::{CheckContext, Findings};
use crate::kubeadm::release::{Change, Release};
use crate::model::Step;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else {
        let message = "nothing on the nodes themselves was checked: local edits, etcd, certificates, disks, runtimes";
        return findings.unchecked(message, "run this as root on a control plane, or `upgrade cluster --dry-run`");
    };
    if let Some(Err(reason)) = &node.kubelet.unit {
        let fix = "check that `systemctl status kubelet` works here";
        // On a control plane, any swap may have to restart the kubelet.
        if node.control_plane || context.steps.iter().any(|step| matches!(step, Step::StartKubelet { .. })) {
            findings.block(reason, fix);
        } else {
            findings.unchecked(format!("the kubelet's command line: {reason}"), fix);
        }
    }
    if let Some(kubelet) = context.new_kubelet().filter(|_| !node.system.cgroup_v2) {
        let release = context.kubelet_release();
        let (version, fix) = (&release.version, "boot with systemd.unified_cgroup_hierarchy=1");
        if release.has(Change::FailCgroupV1) && kubelet.effective.config["failCgroupV1"] != false {
            findings.block(
                format!("this host uses cgroup v1, on which kubelet {version} refuses to start"),
                format!("{fix}, or set failCgroupV1: false in ConfigMap kubelet-config"),
            );
        } else if release.has(Change::CgroupV1MayBeRemoved) {
            findings
                .warn(format!("this host uses cgroup v1, which kubelet {version} may no longer support at all"), fix);
        }
    }
    let begins = |change| context.destination.has(change) && !Release::nearest(context.running).has(change);
    if node.system.has_selinux && begins(Change::SelinuxMount) {
        findings.warn(
            format!(
                "this host has SELinux, and {} mounts a volume with one label, so pods with different labels can no longer share it",
                context.destination.version
            ),
            "give such pods seLinuxChangePolicy: Recursive first; the selinux-warning-controller finds them",
        );
    }
}
