//! Checks for nodes that a controller such as Cluster API owns. It would replace them with machines of its own version.

use super::{CheckContext, Findings};
use crate::report::some_of;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let fix = |manager| format!("upgrade through {manager}, or have it release the machine first");
    if let Some(manager) = context.node().and_then(|node| node.managed_by.as_ref()) {
        findings.block(format!("{manager} manages this node, and would undo the upgrade"), fix(manager));
    } else if context.node().is_none() {
        let managed: Vec<_> = context.facts.nodes().iter().filter(|node| node.managed_by.is_some()).collect();
        if let Some(manager) = managed.first().and_then(|node| node.managed_by.as_ref()) {
            let names = some_of(managed.iter().map(|node| &node.name));
            findings.block(format!("{manager} manages these nodes, and would undo an upgrade: {names}"), fix(manager));
        }
    }
}
