//! Replaces static pods quickly, while keeping a valid manifest on disk at all times.
//!
//! The kubelet delays a new static pod by 10 to 15 s if the old pod of that name is still terminating. To avoid that,
//! the new manifest is written twice: first with a marker annotation, which makes the kubelet stop the old pod, and
//! then without it, once the old pod is gone. The kubelet treats the second manifest as a different pod and starts it
//! immediately. If the marked pod has already started by then, it is kept, and the swap only takes longer.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::files::{changed_meanwhile, same_manifest};
use super::pod_waiter::{POLL, PodWaiter};
use super::stand_in;
use crate::error::{Error, Result};
use crate::facts::probe;
use crate::host::PollTimer;
use crate::kubeadm::manifest::Manifest;
use crate::kubeadm::{comments, go_duration};
use crate::model::json::JsonExt;
use crate::model::{Component, EtcdAccess, INTERIM_MARKER, PodSwap, Sandbox};

/// The longest that the kubelet takes to notice a manifest change. It rescans the directory periodically, in case it
/// missed an inotify event.
const MANIFEST_RESCAN: Duration = Duration::from_secs(22);
/// How long to wait for a sandbox to stop after its containers have. It normally takes a few seconds.
const SANDBOX_STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for the kubelet to begin creating a pod. If it takes longer, the kubelet has delayed the pod.
const POD_CREATE_TIMEOUT: Duration = Duration::from_secs(2);
/// If etcd takes longer than this to start, API server exits during that time do not count as crashes. An API server
/// exits after 20 s without etcd.
const SLOW_ETCD_START: Duration = Duration::from_secs(15);

/// A static pod whose old instance is terminating.
struct StoppingPod<'a> {
    pod: &'a PodSwap,
    marker: String,
    old: Vec<Sandbox>,
    /// Whether the old pod's cgroups are visible. If not, only the runtime can tell when the pod is gone.
    cgroups_are_visible: bool,
    /// Whether to leave the marker in the manifest. Set if the final manifest was already on disk and its container was
    /// not running, because the kubelet may have that pod in back-off.
    keep_marker: bool,
}

/// Why a step failed, and the components that it left broken.
pub struct Failure {
    pub error: Error,
    pub broken: Vec<Component>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, broken: Vec::new() }
    }
}

pub async fn run(waiter: &PodWaiter<'_>, pods: &[PodSwap], drain: Duration) -> Result<(), Failure> {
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
    let mut ignored_exits = Vec::new();
    for pod in pods {
        ignored_exits.extend(waiter.exited(pod.component).await?);
    }
    if due.iter().any(|pod| pod.component == Component::Etcd) {
        waiter.ensure_etcd_quorum().await?;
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

/// Stops the old pods in reverse order, then starts the new ones. The API server must stop before its etcd, or its
/// requests would hang instead of failing over.
async fn replace(waiter: &PodWaiter<'_>, due: &[&PodSwap], drain: Duration) -> Result<()> {
    let (machine, mut stopping) = (waiter.machine, Vec::new());
    let is_due = |component| due.iter().any(|pod| pod.component == component);
    let has_stand_in = is_due(Component::ApiServer) && stand_in::take_over(machine).await;
    if machine.disk().exists(Component::StandIn.manifest()) && is_due(Component::ApiServer) {
        // While etcd is away the port must refuse connections, or the kubelet would hang on etcd's mirror pod.
        stand_in::redirect(machine, has_stand_in && !is_due(Component::Etcd)).await;
    }
    for pod in due.iter().rev() {
        let serving = probe::manifest(machine.disk(), pod.component)?;
        // Stopping the API server took some time, in which another etcd member may have failed.
        if pod.component == Component::Etcd && !waiter.etcd.iter().all(EtcdAccess::is_only_member) {
            waiter.ensure_etcd_quorum_again().await?;
        }
        let pod = stop_old_pod(waiter, pod, has_stand_in && pod.component == Component::ApiServer).await?;
        match serving.component {
            Component::ApiServer if !has_stand_in => stop_api_server(waiter, &serving, &pod.old, drain).await?,
            Component::Etcd if has_stand_in => {
                // etcd would wait some seconds for the stand-in's watches to end.
                await_closed_port(waiter, &serving, &pod.old).await;
                machine.disconnect_stand_in();
            }
            _ => {}
        }
        stopping.push(pod);
    }
    // Start etcd first. If the API server listened without etcd, the kubelet's request for etcd's mirror pod would
    // hang.
    for pod in stopping.iter().rev() {
        start_new_pod(waiter, pod).await?;
        if has_stand_in && pod.pod.component == Component::Etcd {
            let mut timer = PollTimer::start();
            while !waiter.has_pod(Component::Etcd).await && timer.elapsed() < SANDBOX_STOP_TIMEOUT {
                timer.pause(POLL / 2).await;
            }
            stand_in::redirect(machine, true).await;
        }
    }
    Ok(())
}

/// With `kill`, the container ends before the kubelet can signal it. That is for an API server with a stand-in: asked to
/// stop, it would take the node out of the `kubernetes` Service's endpoints, and pods could not reach the stand-in.
async fn stop_old_pod<'a>(waiter: &PodWaiter<'_>, pod: &'a PodSwap, kill: bool) -> Result<StoppingPod<'a>> {
    let (machine, path) = (waiter.machine, pod.component.manifest());
    let mut old = waiter.sandboxes(pod.component).await?;
    old.retain(|sandbox| sandbox.ready);
    let cgroups_are_visible = has_cgroups(waiter, &old);
    let keep_marker =
        machine.disk().require(&path)? == pod.after && old.iter().all(|sandbox| sandbox.running().is_none());
    waiter.task.status(&format!("stopping {}", pod.component));
    for container in old.iter().filter_map(Sandbox::running).filter(|_| kill) {
        waiter.stop_container(pod.component, &container.id, Duration::ZERO).await?;
    }
    Ok(StoppingPod { pod, marker: write_marked(waiter, pod)?, old, cgroups_are_visible, keep_marker })
}

fn has_cgroups(waiter: &PodWaiter<'_>, sandboxes: &[Sandbox]) -> bool {
    let pods = waiter.machine.pods_with_cgroups();
    sandboxes.iter().any(|sandbox| pods.contains(&sandbox.uid))
}

/// Writes the new manifest with a unique marker annotation, and returns the marker.
fn write_marked(waiter: &PodWaiter<'_>, pod: &PodSwap) -> Result<String> {
    let (marker, mut interim) = (Timestamp::now().to_string(), Manifest::parse(pod.component, &pod.after)?.pod);
    interim.mapping(&["metadata", "annotations"]).insert(INTERIM_MARKER.into(), marker.clone().into());
    waiter
        .machine
        .disk()
        .write(pod.component.manifest(), &comments::rewrite(&pod.after, &interim), 0o600)
        .map(|()| marker)
}

/// Waits until the kubelet has signalled the old pod, and that has stopped listening.
async fn await_closed_port(waiter: &PodWaiter<'_>, serving: &Manifest, old: &[Sandbox]) {
    let delay = serving.flag("shutdown-delay-duration").and_then(|delay| go_duration(&delay)).unwrap_or_default();
    let mut timer = PollTimer::start();
    while let Some(address) = serving.listener()
        && old.iter().any(|sandbox| sandbox.running().is_some())
        && timer.elapsed() < MANIFEST_RESCAN + delay.unsigned_abs()
        && waiter.machine.is_listening(address).await
    {
        timer.pause(POLL / 2).await;
    }
}

/// Waits until the old API server stops listening, gives its requests `drain` to finish, and then kills it. With open
/// watches it would otherwise use its whole grace period.
async fn stop_api_server(waiter: &PodWaiter<'_>, serving: &Manifest, old: &[Sandbox], drain: Duration) -> Result<()> {
    await_closed_port(waiter, serving, old).await;
    waiter.task.status("letting requests to the old kube-apiserver finish");
    for container in old.iter().filter_map(Sandbox::running) {
        // Send no signal during the drain, because a second SIGTERM makes the API server exit immediately.
        let deadline = Instant::now() + drain;
        while Instant::now() < deadline && waiter.container_runs(serving.component, &container.id).await? {
            sleep(POLL.min(drain)).await;
        }
        waiter.stop_container(serving.component, &container.id, Duration::ZERO).await?;
    }
    Ok(())
}

/// Waits until the old pod is gone, then writes the final manifest so that the kubelet starts the new pod.
async fn start_new_pod(waiter: &PodWaiter<'_>, stopping: &StoppingPod<'_>) -> Result<()> {
    let (machine, component) = (waiter.machine, stopping.pod.component);
    let grace = Manifest::parse(component, &stopping.pod.before)?.pod["spec"]["terminationGracePeriodSeconds"].as_u64();
    let mut deadline = MANIFEST_RESCAN + Duration::from_secs(grace.unwrap_or(30).min(3600));
    let (mut timer, mut stopped_at) = (PollTimer::start(), None);
    loop {
        let sandboxes = waiter.sandboxes(component).await?;
        if sandboxes.iter().any(|sandbox| sandbox.marker.as_ref() == Some(&stopping.marker)) {
            return Ok(());
        }
        let is_old = |sandbox: &&Sandbox| sandbox.ready && stopping.old.iter().any(|old| old.id == sandbox.id);
        let still_ready: Vec<_> = sandboxes.iter().filter(is_old).collect();
        if still_ready.is_empty() {
            // Wait until the kubelet has removed the old pod's cgroups. If they are not visible, wait long enough for
            // the kubelet's next check of its pods.
            let waited = timer.elapsed().saturating_sub(*stopped_at.get_or_insert(timer.elapsed()));
            let is_gone = stopping.cgroups_are_visible && !has_cgroups(waiter, &stopping.old);
            if is_gone || waited > Duration::from_secs(if stopping.cgroups_are_visible { 4 } else { 1 }) {
                break;
            }
        } else if timer.elapsed() > deadline {
            write_final(waiter, stopping)?;
            return waiter.restart_stuck_kubelet(component).await;
        } else if still_ready.iter().all(|sandbox| sandbox.running().is_none()) {
            deadline = deadline.min(timer.elapsed() + SANDBOX_STOP_TIMEOUT);
        }
        waiter.task.status("waiting for the kubelet to remove the old pods");
        timer.pause(POLL / 2).await;
    }
    sleep(POLL / 2).await;
    let before = machine.pods_with_cgroups();
    write_final(waiter, stopping)?;
    // On a busy node the kubelet may still have been cleaning up the old pod, and then delays the new one. Writing a
    // new marker makes it a different pod, which starts sooner than the back-off ends.
    let mut timer = PollTimer::start();
    while stopping.cgroups_are_visible && machine.pods_with_cgroups().is_subset(&before) {
        if waiter.has_pod(component).await {
            break;
        }
        if timer.elapsed() > POD_CREATE_TIMEOUT {
            write_marked(waiter, stopping.pod)?;
            sleep(POLL * 3).await;
            break;
        }
        timer.pause(POLL / 4).await;
    }
    Ok(())
}

/// Writes the manifest without the marker, unless `keep_marker` is set.
fn write_final(waiter: &PodWaiter<'_>, stopping: &StoppingPod<'_>) -> Result<()> {
    if stopping.keep_marker {
        return Ok(());
    }
    crate::report::detail(format!("placing the manifest of {}", stopping.pod.component));
    waiter.machine.disk().write(stopping.pod.component.manifest(), &stopping.pod.after, 0o600)
}
