//! Names the pods that mount a renewed file by its own path, as kube-vip mounts admin.conf. A renewal replaces the
//! file, and such a container keeps the old one until it restarts.

use super::{CheckContext, Findings};
use crate::facts::FileMount;
use crate::model::{Component, Step};
use crate::report::some_of;

pub const FIX: &str = "restart them afterwards, one node at a time: `crictl stop` restarts a static pod's container";

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node().filter(|_| context.steps.iter().any(|step| step.renews().is_some())) else {
        return;
    };
    let Some(mounts) = node.system.file_mounts.as_ref().and_then(|mounts| findings.given(mounts)) else { return };
    if let Some(message) = describe(mounts, context.steps, &node.name) {
        findings.warn(message, FIX);
    }
}

/// Leaves out the control plane's own pods, which the steps restart where that is needed.
pub fn describe(mounts: &[FileMount], steps: &[Step], node: &str) -> Option<String> {
    let own = Component::ALL.map(|component| format!("kube-system/{component}-{node}"));
    let is_renewed = |mount: &&FileMount| steps.iter().filter_map(Step::renews).any(|leaf| leaf.path == mount.path);
    let stale = mounts.iter().filter(is_renewed).filter(|mount| !own.contains(&mount.pod));
    let names = some_of(stale.map(|mount| format!("{} ({})", mount.pod, mount.path.display())));
    (!names.is_empty()).then(|| format!("these pods keep the old certificate until they restart: {names}"))
}
