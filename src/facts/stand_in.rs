//! Reads how much room a node has for a second API server.

use std::path::PathBuf;

use k8s_openapi::api::core::v1::{self as core, Pod, ResourceRequirements};
use serde::{Deserialize, Serialize};

use super::Node;
use crate::api::{Api, typed};
use crate::error::{Context, Error, Result};
use crate::host::listener::ApiServerProcess;
use crate::host::stand_in;
use crate::kubeadm::quantity::millis;
use crate::model::Component;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Room {
    pub free_port: Option<u16>,
    pub available_bytes: u64,
    pub api_server_bytes: u64,
    /// What the kubelet can still admit. It would evict a pod to admit a static pod that asks for more.
    pub free_pods: u64,
    pub free_cpu_millis: u64,
}

pub async fn room(api: &Api, node: &Node, pods: &[Pod]) -> Result<Room> {
    let listener = node.manifest(Component::ApiServer)?.listener();
    let port = listener.ok_or_else(|| Error::failed("the API server has no port"))?.port();
    stand_in::require_redirect(port)?;
    let status = typed::get(&api.all::<core::Node>(), &node.name).await?.and_then(|node| node.status);
    let allocatable = status.and_then(|status| status.allocatable).unwrap_or_default();
    let limit = |name| allocatable.get(name).and_then(|amount| millis(&amount.0)).unwrap_or(0);
    let requests: Vec<_> = pods.iter().filter_map(cpu_request).collect();
    let process = ApiServerProcess::listening_on(|address| address.port() == port)?;
    Ok(Room {
        free_port: stand_in::free_port(),
        available_bytes: bytes_in("/proc/meminfo".into(), "MemAvailable:")?,
        api_server_bytes: bytes_in(process.folder.join("status"), "VmRSS:")?,
        free_pods: (limit("pods") / 1000).saturating_sub(requests.len() as u64),
        free_cpu_millis: requests.into_iter().fold(limit("cpu"), u64::saturating_sub),
    })
}

/// Adds up every request in the Pod, which is never less than what the kubelet counts.
fn cpu_request(pod: &Pod) -> Option<u64> {
    let spec = pod.spec.clone()?;
    let containers = spec.containers.into_iter().chain(spec.init_containers.unwrap_or_default());
    let resources = containers.map(|container| container.resources).chain([spec.resources]).flatten();
    let requests = resources.filter_map(|ResourceRequirements { requests, .. }| requests).chain(spec.overhead);
    Some(requests.filter_map(|amounts| millis(&amounts.get("cpu")?.0)).fold(0, u64::saturating_add))
}

/// Reads a size from a file such as /proc/meminfo.
fn bytes_in(file: PathBuf, field: &str) -> Result<u64> {
    let text = std::fs::read_to_string(&file).context(file.display())?;
    let size = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok());
    size.map(|kibibytes| kibibytes << 10).ok_or_else(|| Error::failed(format!("{} has no {field}", file.display())))
}
