//! How far an add-on has rolled out, and why its pods fail.

use std::fmt::{self, Display};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::Value;

use super::pod_status;
use crate::api::{Api, typed};
use crate::error::Result;
use crate::host::logs;
use crate::kubeadm::addons::Addon;
use crate::model::json::JsonExt;
use crate::report::some_of;

/// An add-on's pods, as its controller counts them.
pub struct Rollout {
    addon: Addon,
    image: String,
    is_current: bool,
    wanted: u64,
    pub present: u64,
    pub updated: u64,
    pub available: u64,
}

async fn pods_of<T>(api: &Api, addon: Addon, convert: impl FnMut(Pod) -> Option<T>) -> Result<Vec<T>> {
    let label = if addon == Addon::CoreDns { "k8s-app=kube-dns" } else { "k8s-app=kube-proxy" };
    typed::list(&api.namespaced("kube-system"), ListParams::default().labels(label), convert).await
}

/// Asks for the previous container only while a new one runs. Once that has exited too, the kubelet removes the previous.
fn crash_log_path(pod: &Pod) -> String {
    let mut containers = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let is_running = containers.any(|one| one.state.as_ref().is_some_and(|state| state.running.is_some()));
    format!("/api/v1/namespaces/kube-system/pods/{}/log?previous={is_running}&tailLines=50", pod.name_any())
}

/// A Deployment's status does not count such a pod.
pub async fn has_terminating_pod(api: &Api, addon: Addon) -> Result<bool> {
    Ok(!pods_of(api, addon, |pod| pod.metadata.deletion_timestamp).await?.is_empty())
}

impl Rollout {
    pub async fn of(api: &Api, addon: Addon) -> Result<Option<Self>> {
        let Some(workload) = api.get(&addon.workload()).await? else { return Ok(None) };
        let number = |pointer: &str| workload.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
        let either = |deployment, daemon_set| number(if addon == Addon::CoreDns { deployment } else { daemon_set });
        Ok(Some(Self {
            addon,
            image: addon.container(&workload).text("/image").to_owned(),
            is_current: number("/status/observedGeneration") >= number("/metadata/generation"),
            wanted: either("/spec/replicas", "/status/desiredNumberScheduled"),
            present: either("/status/replicas", "/status/currentNumberScheduled"),
            updated: either("/status/updatedReplicas", "/status/updatedNumberScheduled"),
            available: either("/status/availableReplicas", "/status/numberAvailable"),
        }))
    }

    pub fn is_complete(&self) -> bool {
        self.is_current && self.updated.min(self.available) >= self.wanted && self.present <= self.updated
    }

    /// Whether the controller has deleted an old pod and has not managed to create any new one.
    pub fn lacks_new_pods(&self) -> bool {
        self.is_current && self.updated == 0 && self.present < self.wanted
    }

    fn is_new(&self, pod: &Pod) -> bool {
        pod.spec.iter().flat_map(|spec| &spec.containers).any(|one| one.image.as_ref() == Some(&self.image))
    }

    /// The counts, and the new pods that are not ready, with their nodes. The fault is often a node's.
    pub async fn with_unready_pods(&self, api: &Api) -> Result<String> {
        let describe = |pod: Pod| {
            let node = pod.spec.as_ref()?.node_name.as_deref().unwrap_or("no node");
            (self.is_new(&pod) && !pod_status::is_ready(&pod))
                .then(|| format!("{} on {node} ({})", pod.name_any(), pod_status::reason(&pod, Timestamp::now())))
        };
        let pods = pods_of(api, self.addon, describe).await?;
        Ok(if pods.is_empty() { self.to_string() } else { format!("{self}; see {}", some_of(pods)) })
    }

    /// Describes a pod of the new image that keeps crashing, with its last log lines.
    pub async fn crash(&self, api: &Api) -> Result<Option<String>> {
        let name_if_crashing = |pod: Pod| {
            (self.is_new(&pod) && pod_status::is_crash_looping(&pod, Timestamp::now()))
                .then(|| (pod.name_any(), crash_log_path(&pod)))
        };
        let Some((name, path)) = pods_of(api, self.addon, name_if_crashing).await?.pop() else { return Ok(None) };
        let log = api.text(&path).await.unwrap_or_else(|error| error.cause);
        Ok(Some(format!("pod {name} keeps exiting. Its last log lines:\n{}", logs::last_lines(log.lines()))))
    }
}

impl Display for Rollout {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { addon, wanted, updated, available, .. } = self;
        write!(out, "{} has {updated} of {wanted} pods updated and {available} available", addon.name())
    }
}

#[cfg(test)]
#[test]
fn the_log_is_that_of_the_container_which_exited_last() {
    for (state, previous) in [("running", true), ("terminated", false), ("waiting", false)] {
        let pod = serde_json::json!({"status": {"containerStatuses": [{"state": {state: {}}}]}});
        assert!(crash_log_path(&serde_json::from_value(pod).unwrap()).contains(&format!("previous={previous}")));
    }
}
