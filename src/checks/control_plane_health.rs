//! A component that is broken beforehand would hide whether its successor works.

use super::{CheckContext, Findings, Severity};
use crate::facts::HealthProblem;
use crate::model::Component;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    for (component, problem) in &node.health_problems {
        match problem {
            HealthProblem::OtherImage => findings.block(
                format!("{component} runs another image than {} names", component.manifest().display()),
                "look for a second manifest of that pod, and restart the kubelet",
            ),
            HealthProblem::Unhealthy(reason) => {
                // The other two restart whenever the API has been away, and need a while to return.
                let severity = if *component <= Component::ApiServer { Severity::Blocker } else { Severity::Warning };
                findings.add(
                    severity,
                    format!("{component} is not healthy: {reason}"),
                    "see its log under /var/log/pods",
                );
            }
        }
    }
    if node.kubelet.running.is_empty() && node.control_plane {
        findings.block("the kubelet is not running, so no manifest would take effect", "see `journalctl -u kubelet`");
    }
    let others = context
        .cluster()
        .into_iter()
        .flat_map(|cluster| &cluster.api_servers)
        .filter(|server| server.node != node.name);
    for (server, reason) in others.filter_map(|server| Some((server, server.version.as_ref().err()?))) {
        findings.block(
            format!("the API server on {} does not answer: {reason}", server.node),
            "bring it back, or delete its Node if it is gone",
        );
    }
}
