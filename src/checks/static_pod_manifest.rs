//! Checks the static pod directory and its manifests. The kubelet runs every file there, so a backup copy conflicts
//! with the original.

use super::{CheckContext, Findings};
use crate::model::json::JsonExt;
use crate::model::{Component, paths};
use crate::yaml;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node().filter(|node| node.control_plane) else { return };
    let is_stray = |path: &std::path::Path| {
        path.starts_with(paths::MANIFESTS) && Component::ALL.iter().all(|one| one.manifest() != path)
    };
    for (path, text) in node.files.iter().filter(|(path, _)| is_stray(path)) {
        let (pod, fix) = (yaml::parse(text, "").unwrap_or_default(), format!("move it out of {}", paths::MANIFESTS));
        let name = pod.text("/metadata/name");
        if pod["kind"] != "Pod" {
            findings.warn(format!("{} is not a Pod", path.display()), fix);
        } else if Component::ALL.iter().any(|component| component.name() == name) {
            findings.block(
                format!("{} also defines {name}, and the kubelet may keep running that copy", path.display()),
                fix,
            );
        }
    }
    for manifest in Component::ALL.into_iter().filter_map(|component| node.manifest(component).ok()) {
        let (component, metadata) = (manifest.component, &manifest.pod["metadata"]);
        if metadata["name"] != component.name() || metadata["namespace"] != "kube-system" {
            let message = format!("{} does not define the pod kube-system/{component}", component.manifest().display());
            findings.block(message, "restore that name and namespace: kubewinch finds the pod by them");
        }
    }
    let config = context.kubelet().map(|kubelet| kubelet.effective.config).unwrap_or_default();
    let watched = config.text("/staticPodPath");
    if !watched.is_empty() && std::path::Path::new(watched) != std::path::Path::new(paths::MANIFESTS) {
        findings.block(
            format!("the kubelet's staticPodPath is {watched}, not {}", paths::MANIFESTS),
            "set it back, unless it is a symlink to that directory",
        );
    }
}
