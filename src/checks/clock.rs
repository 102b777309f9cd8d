//! Checks this host's clock, because other nodes reject a certificate that was signed with the wrong time.

use super::{CheckContext, Findings};

/// The allowed clock skew. It is below the five minutes by which renewed certificates are backdated.
const TOLERANCE_SECONDS: u64 = 240;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    let fix = "set the clock, and check its NTP service";
    match node.system.clock_offset_seconds {
        Some(offset) if offset.unsigned_abs() > TOLERANCE_SECONDS => {
            let side = if offset > 0 { "ahead of" } else { "behind" };
            findings.block(format!("this clock is {} s {side} the API server's", offset.unsigned_abs()), fix);
        }
        Some(_) => {}
        None => findings.unchecked("the API server's answers carry no Date header", "compare the clocks by hand"),
    }
    if let Some(early) = node.certificates.leaves.iter().find(|state| state.summary.not_before > context.facts.now) {
        findings.block(format!("certificate {} is not valid yet according to this host's clock", early.leaf.name), fix);
    }
}
