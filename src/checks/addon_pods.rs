//! Refuses to change an add-on whose new pods admission would reject. Its controller deletes an old pod before it creates
//! the new one, so a node would be left with no kube-proxy.

use super::mirror_pods::{ALLOW_PRIVILEGED_PODS, restrictive_level};
use super::{CheckContext, Findings};
use crate::model::Component;

/// Predicts what Pod Security does. Both restrictive levels forbid the host's network, which kube-proxy needs.
pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(level) = restrictive_level(context) else { return };
    let local = context.manifest(Component::ApiServer);
    let mut servers = context.facts.mirror_pods(Component::ApiServer).map(|(_, pod)| pod).chain(local);
    let may_be_exempt = servers.any(|server| server.flag("admission-control-config-file").is_some());
    for (addon, _) in context.addon_pods.iter().filter(|(_, pod)| pod["spec"]["hostNetwork"] == true) {
        let fault =
            format!("kube-system enforces Pod Security level {level}, which rejects {}'s new pods", addon.name());
        if !may_be_exempt {
            findings.block(fault, ALLOW_PRIVILEGED_PODS);
        } else if context.is_preview {
            findings.unchecked(
                format!("{fault} unless the AdmissionConfiguration exempts them"),
                "none: a real run tries such a pod with a server-side dry run before it changes the add-on",
            );
        }
    }
}
