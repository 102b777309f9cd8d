//! Warns if Pod Security admission would reject the control plane's mirror pods. The static pods still run, but are not
//! visible in the API.

use super::{CheckContext, Findings};
use crate::model::json::JsonExt;
use crate::model::{Component, ObjectRef};

pub const ALLOW_PRIVILEGED_PODS: &str = "label kube-system pod-security.kubernetes.io/enforce=privileged";

pub fn check(context: &CheckContext, findings: &mut Findings) {
    if let Some(level) = restrictive_level(context)
        && Component::ALL.iter().any(|component| context.swaps(*component))
    {
        findings.warn(
            format!("kube-system enforces Pod Security level {level}, which rejects the new mirror pods"),
            ALLOW_PRIVILEGED_PODS,
        );
    }
}

/// The Pod Security level that kube-system's label enforces, unless it allows every pod.
pub fn restrictive_level<'a>(context: &CheckContext<'a>) -> Option<&'a str> {
    let namespace = context.facts.object(&ObjectRef::namespace("kube-system"))?;
    let level = namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"].text("");
    matches!(level, "baseline" | "restricted").then_some(level)
}
