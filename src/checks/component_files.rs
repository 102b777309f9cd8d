//! Checks that each file which a new static pod reads as it starts is on this node, and is mounted into the pod.

use std::path::Path;

use super::{CheckContext, Findings, Severity};
use crate::facts::Node;
use crate::kubeadm::manifest::Manifest;
use crate::model::Component;
use crate::model::json::JsonExt;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    for component in Component::ALL.into_iter().filter(|component| context.swaps(*component)) {
        if let Some((new, live)) = context.manifest(component).zip(node.manifest(component).ok()) {
            check_pod(node, &new, &live, findings);
        }
    }
}

fn check_pod(node: &Node, new: &Manifest, live: &Manifest, findings: &mut Findings) {
    let (component, live_flags) = (new.component, live.file_flags());
    // Another container of the pod may write the file before the component reads it.
    let has_others = new.pod.items("/spec/containers").len() + new.pod.items("/spec/initContainers").len() > 1;
    let severity = if has_others { Severity::Warning } else { Severity::Blocker };
    let check_exists = |path: &Path, user: String, is_new: bool, findings: &mut Findings| {
        if node.missing.contains(path) {
            let message = format!("{user} needs {}, which does not exist on this node", path.display());
            findings.add(severity, message, "create it on each control plane, or remove that setting");
        } else if is_new && !node.present.contains(path) {
            findings.unchecked(format!("whether {} exists, for {user}", path.display()), "run this on the node");
        }
    };
    for flag @ (name, inside) in &new.file_flags() {
        let (user, is_new) = (format!("{component}'s --{name}"), !live_flags.contains(flag));
        if let Some(path) = new.host_path(inside) {
            check_exists(&path, user, is_new, findings);
        // A file that the running pod has without a volume is part of its image.
        } else if new.mount_of(inside).is_none() && (is_new || live.mount_of(inside).is_some()) {
            findings
                .block(format!("{user} is {inside}, but no volume is mounted there"), "add its folder to extraVolumes");
        }
    }
    for path in new.required_host_paths() {
        let is_new = live.required_host_paths().all(|known| known != path);
        check_exists(&path, format!("a volume of {component}"), is_new, findings);
    }
}
