//! Certificates and authorities that have run out, or soon will and are not renewed by this run.

use super::{CheckContext, Findings};
use crate::pki::{Renewal, Summary};

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    let now = context.facts.now;
    let mut judge = |name: String, summary: &Summary, is_renewed: bool, fix: &str| {
        let day = summary.not_after.strftime("%F %R UTC");
        if summary.not_after <= now {
            findings.block(format!("{name} expired on {day}"), fix);
        } else if summary.expires_soon(now) && !is_renewed {
            findings.warn(format!("{name} expires on {day}"), fix);
        }
    };
    for (path, summary) in &node.certificates.authorities {
        judge(
            format!("the authority {}", path.display()),
            summary,
            false,
            "rotate it, as the Kubernetes manual describes",
        );
    }
    for state in &node.certificates.leaves {
        let is_renewed = context.steps.iter().any(|step| step.renews() == Some(&state.leaf));
        let fix = if state.renewal == Renewal::Possible {
            "run `kubewinch certs renew`"
        } else {
            "have its authority issue a new one"
        };
        judge(format!("certificate {}", state.leaf.name), &state.summary, is_renewed, fix);
    }
    for state in &node.certificates.leaves {
        if let Renewal::Broken(reason) = &state.renewal {
            findings.block(
                format!("certificates cannot be renewed: {reason}"),
                "restore that key, or remove it if the authority is external",
            );
        }
    }
}
