//! A certificate that is signed by a wrong clock is refused by the other nodes.

use super::{CheckContext, Findings};

/// Renewed certificates are backdated by five minutes.
const TOLERANCE_SECONDS: i64 = 240;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    let (offset, fix) = (node.system.clock_offset_seconds, "set the clock, and check its time service");
    if offset.abs() > TOLERANCE_SECONDS {
        let side = if offset > 0 { "ahead of" } else { "behind" };
        findings.block(format!("this clock is {} s {side} the API server's", offset.abs()), fix);
    }
    if let Some(early) = node.certificates.leaves.iter().find(|state| state.summary.not_before > context.facts.now) {
        findings.block(format!("by this clock, certificate {} is not valid yet", early.leaf.name), fix);
    }
}
