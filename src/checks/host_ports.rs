//! Checks that no other pod on the node has a host port that a new manifest declares. From 1.34 kubeadm's manifests
//! declare their ports, and a metrics proxy often has the same ones on another address.

use super::{CheckContext, Findings};
use crate::kubeadm::host_ports::HostPort;
use crate::model::Component;
use crate::model::json::JsonExt;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node() else { return };
    for component in Component::ALL.into_iter().filter(|component| context.swaps(*component)) {
        let Some((old, new)) = node.manifest(component).ok().zip(context.manifest(component)) else { continue };
        let (held, mut wanted) = (HostPort::all_of(&old.pod), HostPort::all_of(&new.pod));
        wanted.retain(|port| !held.contains(port));
        if wanted.is_empty() {
            continue;
        }
        let static_pods =
            context.static_pods().into_iter().filter(|(_, pod)| pod["metadata"]["name"] != component.name());
        let mut others: Vec<_> = static_pods
            .map(|(path, pod)| {
                let name = format!("the static pod {} in {}", pod.text("/metadata/name"), path.display());
                (name, HostPort::all_of(&pod))
            })
            .collect();
        others.extend(node.host_ports.as_ref().and_then(|known| findings.given(known)).cloned().unwrap_or_default());
        for (other, ports) in others {
            for port in wanted.iter().filter(|port| ports.iter().any(|taken| taken.conflicts_with(port))) {
                findings.block(
                    format!("the new {component} declares host port {}, and so does {other}", port.number),
                    "give that pod another port, or remove its `ports`: the kubelet would run only one of the two",
                );
            }
        }
    }
}
