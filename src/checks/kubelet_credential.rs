//! A kubelet whose certificate has run out cannot register again after a restart.

use super::{CheckContext, Findings};
use crate::model::LeafFormat;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(credential) = context.node().and_then(|node| node.kubelet.credential.as_ref()) else { return };
    let (summary, now) = (&credential.summary, context.facts.now);
    let day = summary.not_after.strftime("%F %R UTC");
    let fix = "on a control plane run `kubewinch certs renew kubelet.conf`; on a worker, join it again";
    if summary.not_after <= now {
        findings.block(format!("the kubelet's client certificate expired on {day}"), fix);
    } else if summary.expires_soon(now) && credential.leaf.format == LeafFormat::Kubeconfig {
        // The kubelet rotates a certificate in a file by itself.
        findings.warn(format!("the certificate that is embedded in kubelet.conf expires on {day}"), fix);
    }
}
