//! Checks that the control plane is healthy before the upgrade. Otherwise a failure of the new version could not be
//! told from an existing one.

use super::{CheckContext, Findings, Severity};
use crate::facts::HealthProblem;
use crate::model::Component;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    for (component, problem) in &node.health_problems {
        match problem {
            HealthProblem::OtherImage => findings.block(
                format!("{component} runs a different image from the one in {}", component.manifest().display()),
                "look for a second manifest of that pod, and restart the kubelet",
            ),
            HealthProblem::Unknown(reason) => {
                findings.unchecked(format!("the health of {component}: {reason}"), "check the container runtime");
            }
            HealthProblem::Unhealthy(reason) => {
                // Only a warning for the controller manager and the scheduler: they restart after every API outage, and
                // take a while to become healthy again.
                let severity = if *component <= Component::ApiServer { Severity::Blocker } else { Severity::Warning };
                findings.add(
                    severity,
                    format!("{component} is not healthy: {reason}"),
                    "see its log under /var/log/pods",
                );
            }
        }
    }
    if node.kubelet.running.is_empty() && node.control_plane && !matches!(node.kubelet.unit, Some(Err(_))) {
        findings.block("the kubelet is not running, so no manifest would take effect", "see `journalctl -u kubelet`");
    }
    if let Some(cluster) = context.cluster() {
        findings.given(&cluster.pods);
    }
    let others = context
        .cluster()
        .into_iter()
        .flat_map(|cluster| &cluster.api_servers)
        .filter(|server| server.node != node.name);
    for (server, reason) in others.filter_map(|server| Some((server, server.version.as_ref().err()?))) {
        findings.block(
            format!("the API server on {} does not answer: {reason}", server.node),
            "fix that API server, or delete its Node if the machine no longer exists",
        );
    }
}
