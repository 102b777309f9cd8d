//! Checks for certificates and CAs that have expired, or that expire soon and are not renewed by this run.

use super::{CheckContext, Findings};
use crate::pki::{Renewal, Summary};

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    let now = context.facts.now;
    let mut check_expiry = |name: String, summary: &Summary, is_renewed: bool, fix: &str| {
        let day = summary.not_after.strftime("%F %R UTC");
        if summary.not_after <= now {
            findings.block(format!("{name} expired on {day}"), fix);
        } else if summary.expires_soon(now) && !is_renewed {
            findings.warn(format!("{name} expires on {day}"), fix);
        }
    };
    for (path, summary) in &node.certificates.authorities {
        check_expiry(
            format!("the CA certificate {}", path.display()),
            summary,
            false,
            "rotate the CA, as the Kubernetes documentation describes",
        );
    }
    for state in &node.certificates.leaves {
        let is_renewed = context.steps.iter().any(|step| step.renews() == Some(&state.leaf));
        let fix = if state.renewal == Renewal::Possible {
            "run `kubewinch certs renew`"
        } else {
            "have its CA issue a new one"
        };
        check_expiry(format!("certificate {}", state.leaf.name), &state.summary, is_renewed, fix);
    }
    for state in &node.certificates.leaves {
        if let Renewal::Broken(reason) = &state.renewal {
            findings.block(
                format!("certificates cannot be renewed: {reason}"),
                "restore that key, or remove it if the CA is external",
            );
        }
    }
}
