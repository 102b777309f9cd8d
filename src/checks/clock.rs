//! Checks this host's clock, because other nodes reject a certificate that was signed with the wrong time.

use super::{CheckContext, Findings};

/// The allowed clock skew. It is below the five minutes by which renewed certificates are backdated.
const TOLERANCE_SECONDS: i64 = 240;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    let (offset, fix) = (node.system.clock_offset_seconds, "set the clock, and check its NTP service");
    if offset.abs() > TOLERANCE_SECONDS {
        let side = if offset > 0 { "ahead of" } else { "behind" };
        findings.block(format!("this clock is {} s {side} the API server's", offset.abs()), fix);
    }
    if let Some(early) = node.certificates.leaves.iter().find(|state| state.summary.not_before > context.facts.now) {
        findings.block(format!("certificate {} is not valid yet according to this host's clock", early.leaf.name), fix);
    }
}
