//! Checks that the kubelet can still probe the API server. Its HTTP probes carry no credential, so without anonymous
//! access they get 401, and the kubelet keeps restarting a server that is healthy.

use super::{CheckContext, Findings, Severity};
use crate::kubeadm::kubelet_command::parse_bool;
use crate::kubeadm::manifest::Manifest;
use crate::model::Component;
use crate::model::json::JsonExt;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some((node, new)) = context.node().zip(context.manifest(Component::ApiServer)) else { return };
    let refused_now = node.manifest(Component::ApiServer).map(|old| refused_probes(&old)).unwrap_or_default();
    let refused = refused_probes(&new);
    if !refused.is_empty() {
        let is_new = refused.iter().any(|probe| !refused_now.contains(probe));
        findings.add(
            if is_new { Severity::Blocker } else { Severity::Warning },
            format!(
                "with --anonymous-auth=false, kube-apiserver answers the kubelet's {} with 401",
                refused.join(", ")
            ),
            "allow anonymous access to only /livez and /readyz with --authentication-config, or patch the probes",
        );
    }
}

fn refused_probes(api_server: &Manifest) -> Vec<&'static str> {
    let is_off = api_server.flag("anonymous-auth").is_some_and(|value| parse_bool(&value) == Some(false));
    let is_anonymous = |probe: &&str| {
        let request = &api_server.container()[*probe]["httpGet"];
        let mut headers = request.items("/httpHeaders").iter();
        request.is_object() && !headers.any(|header| header.text("/name").eq_ignore_ascii_case("authorization"))
    };
    ["startupProbe", "livenessProbe", "readinessProbe"].into_iter().filter(|_| is_off).filter(is_anonymous).collect()
}
