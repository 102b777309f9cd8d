//! Points a control plane's kubelet at the local API server, so that the kubelet is never newer than its API server.

use crate::error::Result;
use crate::kubeadm::release::KUBELET_LOCAL_MODE;
use crate::model::{Component, Step, paths};
use crate::pipeline::{Plan, Upgrade};

pub fn plan(upgrade: &Upgrade, plan: &mut Plan) -> Result<()> {
    let (Some(node), config) = (upgrade.node(), upgrade.config()) else { return Ok(()) };
    let Some(endpoint) = node.manifest(Component::ApiServer)?.advertised() else { return Ok(()) };
    let local = format!("https://{endpoint}");
    let shared = match config.control_plane_endpoint.as_str() {
        "" => return Ok(()),
        host if host.parse::<std::net::Ipv6Addr>().is_ok() => format!("https://[{host}]:{}", endpoint.port()),
        host if !host.contains(':') || host.ends_with(']') => format!("https://{host}:{}", endpoint.port()),
        host_and_port => format!("https://{host_and_port}"),
    };
    let (before, after) = match upgrade.target.gate(KUBELET_LOCAL_MODE, &config.feature_gates) {
        Some(true) => (shared, local),
        Some(false) if config.feature_gates.contains_key(KUBELET_LOCAL_MODE) => (local, shared),
        _ => return Ok(()),
    };
    // If kubelet.conf names any other server, the operator chose it, and it is kept.
    if node.kubelet.server == before && before != after {
        plan.steps.extend([Step::SetServer { path: paths::KUBELET_CONF.into(), before, after }, Step::RestartKubelet]);
    }
    Ok(())
}
