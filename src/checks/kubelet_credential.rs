//! Checks the kubelet's client certificate. With an expired one, the kubelet cannot register again after a restart.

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
        // Only an embedded certificate needs a warning: the kubelet rotates one in a separate file by itself.
        findings.warn(format!("the certificate that is embedded in kubelet.conf expires on {day}"), fix);
    }
}
