//! Every control plane's Node must be Ready.

use super::{CheckContext, Findings};
use crate::report::some_of;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(nodes) = context.cluster().and_then(|cluster| findings.given(&cluster.nodes)) else { return };
    let down: Vec<_> = nodes.iter().filter(|node| node.control_plane && !node.ready).map(|node| &node.name).collect();
    if !down.is_empty() {
        findings.block(
            format!("control planes that are not Ready: {}", some_of(down)),
            "fix each node, or delete its Node object if the machine no longer exists",
        );
    }
}
