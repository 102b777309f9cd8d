//! Warns if Pod Security admission would reject the control plane's mirror pods. The static pods still run, but are not
//! visible in the API.

use super::{CheckContext, Findings};
use crate::model::json::JsonExt;
use crate::model::{Component, ObjectRef};

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(namespace) = context.facts.object(&ObjectRef::namespace("kube-system")) else { return };
    let level = namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"].text("");
    if matches!(level, "baseline" | "restricted") && Component::ALL.iter().any(|component| context.swaps(*component)) {
        findings.warn(
            format!(
                "kube-system enforces Pod Security level {level}, which rejects the new mirror and kube-proxy pods"
            ),
            "label kube-system pod-security.kubernetes.io/enforce=privileged",
        );
    }
}
