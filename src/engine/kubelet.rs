//! Restarts the kubelet on a new binary or configuration, and waits for its static pods and its Node.
//!
//! A kubelet of another minor computes different UIDs for the same static pod manifests. It starts each pod again
//! at once, while the old one still holds its port, and only later kills the old ones in no fixed order. So the old
//! pods are stopped here, in a safe order, as soon as the new kubelet starts to replace them.

use std::cell::Cell;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use tokio::time::{Instant, sleep};

use super::machine::Machine;
use super::pod_waiter::{POLL, PodWaiter};
use crate::api::{Api, typed};
use crate::error::{Error, Result};
use crate::facts::cluster::summarise;
use crate::model::{Component, Sandbox, Version};

/// A kubelet that has not started new static pods this long after its own start is keeping the old ones.
const REPLACEMENT_WINDOW: Duration = Duration::from_secs(5);
const STOP_GRACE: Duration = Duration::from_secs(1);
/// Time for the old API server to finish the requests that it has begun.
const API_DRAIN: Duration = Duration::from_millis(200);
const NODE_TIMEOUT: Duration = Duration::from_secs(120);

/// Returns once each component is healthy under the restarted kubelet.
pub async fn restart(waiter: &PodWaiter<'_>, components: &[Component]) -> Result<()> {
    let machine = waiter.machine;
    let ready_sandboxes = async || {
        let all = try_join_all(components.iter().map(|component| machine.sandboxes(*component))).await;
        let by_component = components.iter().zip(all.unwrap_or_default());
        let sandboxes = by_component.flat_map(|(one, sandboxes)| sandboxes.into_iter().map(|sandbox| (*one, sandbox)));
        sandboxes.filter(|(_, sandbox)| sandbox.ready).collect::<Vec<_>>()
    };
    // A static pod's UID is a hash with no dashes. Its cgroup appears well before its sandbox.
    let static_pods = || machine.pods_with_cgroups().into_iter().filter(|uid| !uid.contains('-'));
    let (old, old_uids) = (ready_sandboxes().await, static_pods().collect::<Vec<_>>());
    let restarted_at = Cell::new(None::<Instant>);
    let restart = async {
        let outcome = machine.restart_kubelet().await;
        restarted_at.set(Some(Instant::now()));
        outcome
    };
    let stop_old_pods_when_replaced = async {
        while restarted_at.get().is_none_or(|at| at.elapsed() < REPLACEMENT_WINDOW) && !components.is_empty() {
            let is_new = |(_, new): &(_, Sandbox)| old.iter().all(|(_, known)| known.uid != new.uid);
            if static_pods().any(|uid| !old_uids.contains(&uid)) || ready_sandboxes().await.iter().any(is_new) {
                return stop_in_order(machine, &old).await;
            }
            sleep(POLL / 2).await;
        }
    };
    tokio::join!(restart, stop_old_pods_when_replaced).0?;
    for component in components {
        waiter.verify(*component).await?;
    }
    Ok(())
}

/// Stops the API server and then, within moments, etcd. If the new etcd found its ports taken, the kubelet would
/// not retry it until its calls to the new API server, which listens but cannot answer, had timed out.
async fn stop_in_order(machine: &dyn Machine, pods: &[(Component, Sandbox)]) {
    // Errors are ignored, because the kubelet kills whatever is left.
    let stop = async |is_chosen: fn(Component) -> bool, grace| {
        let chosen = pods.iter().filter(|(component, _)| is_chosen(*component));
        let containers = chosen.filter_map(|(_, sandbox)| sandbox.running());
        join_all(containers.map(|container| machine.stop_container(&container.id, grace))).await;
    };
    let stop_api_server_and_etcd = async {
        sleep(API_DRAIN).await;
        stop(|component| component == Component::ApiServer, Duration::ZERO).await;
        stop(|component| component == Component::Etcd, STOP_GRACE).await;
    };
    tokio::join!(stop(|component| component != Component::Etcd, STOP_GRACE), stop_api_server_and_etcd);
}

/// Waits until the kubelet that was started at `since` has reported its Node as Ready at this version.
pub async fn await_node(waiter: &PodWaiter<'_>, name: &str, version: &Version, since: Timestamp) -> Result<()> {
    let (api, began) = (waiter.machine.api().await?.with_retry_timeout(Duration::ZERO), Instant::now());
    while let Err(state) = check_node(&api, name, version, since).await {
        if began.elapsed() > NODE_TIMEOUT {
            let log = waiter.machine.kubelet_errors().await;
            let cause = format!("after {} s {state}. The kubelet's journal says:\n{log}", NODE_TIMEOUT.as_secs());
            return Err(Error::failed(cause).hint("see `journalctl -u kubelet`"));
        }
        waiter.task.status(&state.cause);
        sleep((began.elapsed() / 10).max(POLL)).await;
    }
    Ok(())
}

async fn check_node(api: &Api, name: &str, version: &Version, since: Timestamp) -> Result<()> {
    let node: Node = typed::get(&api.all(), name).await?.ok_or_else(|| Error::failed("the Node does not exist"))?;
    let summary = summarise(&node);
    if !summary.ready || !summary.kubelet.parse().is_ok_and(|found: Version| found.numbers() == version.numbers()) {
        let state = if summary.ready { "Ready" } else { "not Ready" };
        return Err(Error::failed(format!("the Node reports kubelet {} and is {state}", summary.kubelet)));
    }
    // The status may still be the old kubelet's. These timestamps come from this node's own clock, and a kubelet
    // whose status has not changed may renew only its Lease.
    let conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let mut heartbeats = conditions.filter(|one| one.type_ == "Ready").flat_map(|one| &one.last_heartbeat_time);
    if heartbeats.any(|time| time.0.as_second() >= since.as_second()) {
        return Ok(());
    }
    let lease: Option<Lease> = typed::get(&api.namespaced("kube-node-lease"), name).await?;
    match lease.and_then(|lease| lease.spec?.renew_time) {
        Some(time) if time.0 >= since => Ok(()),
        _ => Err(Error::failed("the restarted kubelet has not reported to the API server")),
    }
}
