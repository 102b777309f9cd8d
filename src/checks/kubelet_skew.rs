//! Checks the version skew policy: a kubelet may be up to three minors older than the API server, but not a minor
//! newer.

use std::collections::BTreeMap;

use super::{CheckContext, Findings, Severity};
use crate::kubeadm::skew::KUBELET_LAG;
use crate::model::Version;
use crate::report::some_of;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let target = &context.target.version;
    let severity = if context.allow.force { Severity::Warning } else { Severity::Blocker };
    let mut by_version: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for node in context.cluster().and_then(|cluster| findings.given(&cluster.nodes)).into_iter().flatten() {
        by_version.entry(&node.kubelet).or_default().push(&node.name);
    }
    for (reported, nodes) in by_version {
        let nodes = some_of(nodes);
        match reported.parse::<Version>() {
            Err(_) => findings
                .warn(format!("the kubelet's version is unknown on {nodes}"), "delete Nodes that have no machine"),
            Ok(kubelet) if kubelet.minor() + KUBELET_LAG < target.minor() => findings.add(
                severity,
                format!("kubelet {kubelet} is more than {KUBELET_LAG} minors older than {target}, on {nodes}"),
                "upgrade those kubelets first",
            ),
            Ok(kubelet) if kubelet.minor() > target.minor() => {
                findings.add(
                    severity,
                    format!("kubelet {kubelet} is newer than {target}, on {nodes}"),
                    "install an older kubelet there",
                );
            }
            Ok(kubelet) if kubelet.minor() > context.running.minor() && context.running < target => findings.warn(
                format!("kubelet {kubelet} is ahead of the control plane's {}, on {nodes}", context.running),
                "continue with this upgrade; in future, upgrade the control plane before the kubelets",
            ),
            Ok(_) => {}
        }
    }
    if let Some(reason) = context.node().and_then(|node| node.kubelet.installed_error.as_ref()) {
        findings.unchecked(format!("the installed kubelet's version: {reason}"), "check that binary");
    }
    if let Some(installed) = context.node().and_then(|node| node.kubelet.installed.as_ref())
        && installed.minor() > target.minor()
    {
        let message = format!(
            "the installed kubelet is {installed}, which is newer than {target} and will run after the next restart"
        );
        findings.add(severity, message, format!("install kubelet {target}, or the version that runs now"));
    }
}
