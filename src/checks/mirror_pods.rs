//! Admission can keep the control plane's pods out of the API. They run all the same.

use super::{CheckContext, Findings};
use crate::model::json::JsonExt;
use crate::model::{Component, ObjectRef};

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(namespace) = context.facts.object(&ObjectRef::namespace("kube-system")) else { return };
    let level = namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"].text("");
    if matches!(level, "baseline" | "restricted") && Component::ALL.iter().any(|component| context.swaps(*component)) {
        findings.warn(
            format!("kube-system enforces the {level} pod security level, so the new mirror pods and kube-proxy's will be refused"),
            "label kube-system pod-security.kubernetes.io/enforce=privileged",
        );
    }
}
