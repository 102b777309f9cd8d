//! Replacing static pods quickly, with a runnable manifest on disk at every instant.
//!
//! The kubelet puts a new static pod off for 10 to 15 s if the old one of that name is still
//! terminating. So the new manifest goes in twice: first with a marker, which ends the old pod, and
//! then without, once that pod is gone. The kubelet takes the second for another pod and starts it at
//! once. If the first has started by then, it stays, and nothing but time is lost.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::files::{changed_meanwhile, same_manifest};
use super::pod_waiter::{POLL, PodWaiter};
use super::{Failure, quorum};
use crate::error::Result;
use crate::facts::probe;
use crate::kubeadm::manifest::Manifest;
use crate::kubeadm::{comments, go_duration};
use crate::model::json::JsonExt;
use crate::model::{Component, EtcdAccess, INTERIM_MARKER, PodSwap, Sandbox};

/// The kubelet rereads its folder this often, in case it missed an event.
const KUBELET_NOTICE: Duration = Duration::from_secs(22);
/// Once its containers have stopped, a pod's sandbox goes within a few seconds.
const TEARDOWN: Duration = Duration::from_secs(10);
/// The kubelet takes a pod up within moments, unless it has put that pod off.
const TAKE_UP: Duration = Duration::from_secs(2);
/// An API server gives up on an absent etcd after 20 s, which is not its own fault.
const SLOW_ETCD_START: Duration = Duration::from_secs(15);

/// A pod on its way out.
struct StoppingPod<'a> {
    pod: &'a PodSwap,
    marker: String,
    old: Vec<Sandbox>,
    /// Without this, only the runtime tells when the pod is gone.
    cgroups_are_visible: bool,
    /// The final manifest is one that the kubelet has just seen, and may hold a back-off against.
    keep_marker: bool,
}

pub async fn run(
    waiter: &PodWaiter<'_>,
    pods: &[PodSwap],
    etcd: Option<&EtcdAccess>,
    drain: Duration,
) -> Result<(), Failure> {
    let mut due = Vec::new();
    for pod in pods {
        let text = waiter.machine.disk().require(pod.component.manifest())?;
        let is_placed = same_manifest(pod.component, &text, &pod.after);
        if !is_placed && !same_manifest(pod.component, &text, &pod.before) {
            return Err(changed_meanwhile(&pod.component.manifest()).into());
        }
        let etcd_restarts = due.iter().any(|pod: &&PodSwap| pod.component == Component::Etcd);
        if !is_placed || etcd_restarts || !waiter.is_running(pod.component).await? {
            due.push(pod);
        }
    }
    if let Some(etcd) = etcd.filter(|_| due.iter().any(|pod| pod.component == Component::Etcd)) {
        quorum::ensure_etcd_quorum(waiter.machine, etcd).await?;
    }
    let mut ignored_exits = Vec::new();
    for pod in pods {
        ignored_exits.extend(waiter.exited(pod.component).await?);
    }
    let all = || pods.iter().map(|pod| pod.component).collect();
    replace(waiter, &due, drain).await.map_err(|error| Failure { error, broken: all() })?;

    let (base, rest): (Vec<_>, Vec<_>) = pods.iter().map(|pod| pod.component).partition(|one| *one == Component::Etcd);
    let began = Instant::now();
    await_all(waiter, &base, &ignored_exits).await?;
    if began.elapsed() > SLOW_ETCD_START {
        ignored_exits.extend(waiter.exited(Component::ApiServer).await.unwrap_or_default());
    }
    await_all(waiter, &rest, &ignored_exits).await
}

async fn await_all(waiter: &PodWaiter<'_>, components: &[Component], ignored_exits: &[String]) -> Result<(), Failure> {
    let outcomes = join_all(components.iter().map(|component| waiter.healthy(*component, ignored_exits))).await;
    let failed = components.iter().zip(outcomes).filter_map(|(component, outcome)| Some((*component, outcome.err()?)));
    let (broken, errors): (Vec<_>, Vec<_>) = failed.unzip();
    let merged = errors.into_iter().reduce(|first, second| second.within(first));
    merged.map_or(Ok(()), |error| Err(Failure { error, broken }))
}

/// The API server stops before the etcd under it, or its requests would hang rather than fail over.
async fn replace(waiter: &PodWaiter<'_>, due: &[&PodSwap], drain: Duration) -> Result<()> {
    let mut stopping = Vec::new();
    for pod in due.iter().rev() {
        let serving = probe::manifest(waiter.machine.disk(), pod.component)?;
        let pod = stop_old_pod(waiter, pod).await?;
        if serving.component == Component::ApiServer {
            end_api_server(waiter, &serving, &pod.old, drain).await;
        }
        stopping.push(pod);
    }
    // An API server that listens with no etcd behind it would hang the kubelet's call about etcd's mirror pod.
    for pod in stopping.iter().rev() {
        start_new_pod(waiter, pod).await?;
    }
    Ok(())
}

async fn stop_old_pod<'a>(waiter: &PodWaiter<'_>, pod: &'a PodSwap) -> Result<StoppingPod<'a>> {
    let (machine, path) = (waiter.machine, pod.component.manifest());
    let mut old = machine.sandboxes(pod.component).await?;
    old.retain(|sandbox| sandbox.ready);
    let cgroups_are_visible = has_cgroups(waiter, &old);
    let keep_marker =
        machine.disk().require(&path)? == pod.after && old.iter().all(|sandbox| sandbox.running().is_none());
    waiter.task.status(&format!("stopping {}", pod.component));
    Ok(StoppingPod { pod, marker: write_marked(waiter, pod)?, old, cgroups_are_visible, keep_marker })
}

fn has_cgroups(waiter: &PodWaiter<'_>, sandboxes: &[Sandbox]) -> bool {
    let pods = waiter.machine.pods_with_cgroups();
    sandboxes.iter().any(|sandbox| pods.contains(&sandbox.uid))
}

fn write_marked(waiter: &PodWaiter<'_>, pod: &PodSwap) -> Result<String> {
    let (marker, mut interim) = (Timestamp::now().to_string(), Manifest::parse(pod.component, &pod.after)?.pod);
    interim.mapping(&["metadata", "annotations"]).insert(INTERIM_MARKER.into(), marker.clone().into());
    waiter
        .machine
        .disk()
        .write(pod.component.manifest(), &comments::rewrite(&pod.after, &interim), 0o600)
        .map(|()| marker)
}

/// An API server with open watches uses its whole grace period, so it is ended once it has drained.
async fn end_api_server(waiter: &PodWaiter<'_>, serving: &Manifest, old: &[Sandbox], drain: Duration) {
    let machine = waiter.machine;
    let containers: Vec<_> = old.iter().filter_map(Sandbox::running).collect();
    let delay = serving.flag("shutdown-delay-duration").and_then(|delay| go_duration(&delay)).unwrap_or_default();
    let deadline = Instant::now() + KUBELET_NOTICE + delay.unsigned_abs();
    while let Some(address) = serving.listener()
        && !containers.is_empty()
        && Instant::now() < deadline
        && machine.is_listening(address).await
    {
        sleep(POLL / 2).await;
    }
    waiter.task.status("letting requests to the old kube-apiserver finish");
    for container in containers {
        // A second signal would make it exit at once, so none is sent until the time is up.
        let deadline = Instant::now() + drain;
        while Instant::now() < deadline && waiter.container_runs(serving.component, &container.id).await {
            sleep(POLL.min(drain)).await;
        }
        // If this fails, the kubelet still ends it when its grace period is over.
        let _ = machine.stop_container(&container.id, Duration::ZERO).await;
    }
}

async fn start_new_pod(waiter: &PodWaiter<'_>, stopping: &StoppingPod<'_>) -> Result<()> {
    let (machine, component) = (waiter.machine, stopping.pod.component);
    let grace = Manifest::parse(component, &stopping.pod.before)?.pod["spec"]["terminationGracePeriodSeconds"].as_u64();
    let mut deadline = Instant::now() + KUBELET_NOTICE + Duration::from_secs(grace.unwrap_or(30).min(3600));
    let mut stopped_at = None;
    loop {
        // The runtime may be restarting; the deadline covers that.
        let sandboxes = machine.sandboxes(component).await.unwrap_or_else(|_| stopping.old.clone());
        if sandboxes.iter().any(|sandbox| sandbox.marker.as_ref() == Some(&stopping.marker)) {
            return Ok(());
        }
        let is_old = |sandbox: &&Sandbox| sandbox.ready && stopping.old.iter().any(|old| old.id == sandbox.id);
        let standing: Vec<_> = sandboxes.iter().filter(is_old).collect();
        if standing.is_empty() {
            // Where the control groups cannot be seen, the kubelet's next look at its pods must do.
            let waited = stopped_at.get_or_insert_with(Instant::now).elapsed();
            let is_gone = stopping.cgroups_are_visible && !has_cgroups(waiter, &stopping.old);
            if is_gone || waited > Duration::from_secs(if stopping.cgroups_are_visible { 4 } else { 1 }) {
                break;
            }
        } else if Instant::now() > deadline {
            place(waiter, stopping)?;
            return waiter.restart_stuck_kubelet(component).await;
        } else if standing.iter().all(|sandbox| sandbox.running().is_none()) {
            deadline = deadline.min(Instant::now() + TEARDOWN);
        }
        waiter.task.status("waiting for the kubelet to remove the old pods");
        sleep(POLL / 2).await;
    }
    sleep(POLL / 2).await;
    let before = machine.pods_with_cgroups();
    place(waiter, stopping)?;
    // On a busy node the kubelet may not have been quite done. Yet another pod is then quicker than its back-off.
    let placed = Instant::now();
    while stopping.cgroups_are_visible && machine.pods_with_cgroups().is_subset(&before) {
        if waiter.has_pod(component).await {
            break;
        }
        if placed.elapsed() > TAKE_UP {
            write_marked(waiter, stopping.pod)?;
            sleep(POLL * 3).await;
            break;
        }
        sleep(POLL / 4).await;
    }
    Ok(())
}

fn place(waiter: &PodWaiter<'_>, stopping: &StoppingPod<'_>) -> Result<()> {
    if stopping.keep_marker {
        return Ok(());
    }
    crate::report::detail(format!("placing the manifest of {}", stopping.pod.component));
    waiter.machine.disk().write(stopping.pod.component.manifest(), &stopping.pod.after, 0o600)
}
