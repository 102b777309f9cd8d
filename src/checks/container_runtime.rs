//! Checks that the container runtime responds, and that it supports the CRI calls that future kubelets need.

use super::{CheckContext, Findings};
use crate::kubeadm::release::Change;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(system) = context.node().map(|node| &node.system) else { return };
    if let Some(fault) = &system.runtime_fault {
        findings.block(fault, "start the container runtime");
    } else if !system.has_runtime_config && context.destination.has(Change::RuntimeConfigCall) {
        findings.warn(
            format!(
                "{} lacks the CRI's RuntimeConfig call, which the kubelet is due to need from 1.38",
                system.runtime
            ),
            "move to containerd 2, or to another runtime that has it",
        );
    }
}
