//! Checks, after a step, that what this node could observe before the run still holds.
//!
//! A component that has started proves nothing: it may reject its own kubelet, or exit once it leads.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use tokio::time::sleep;

use super::journal::Journal;
use super::kubelet_internals::{KUBELET_SETTLES, NODE_STATUS_UPDATE};
use super::machine::Machine;
use super::pod_waiter::{CRASH_LOOP_EXITS, POLL, PodWaiter};
use crate::api::typed;
use crate::error::{Error, Kind, Result, within};
use crate::facts::probe;
use crate::facts::probe_objects::PATIENCE;
use crate::facts::rollout::Rollout;
use crate::kubeadm::addons::Addon;
use crate::model::{Component, EtcdAccess, Sandbox, Signal, Step};
use crate::poll::Poll;

/// A signal that takes longer before the run does not count, so that an API which is down delays nothing.
const BASELINE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a healthy component may fail a signal, as while it fills its caches.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(30);
/// A server that is ready has its rules, so this only covers a slow webhook or cache. A longer wait would let the Nodes
/// turn NotReady, if it is the kubelets that are denied.
const DENIAL_TIMEOUT: Duration = Duration::from_secs(8);
/// Several times what a leader election takes, even after a crash and its restart back-off.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(120);
/// A controller manager that cannot be asked must have led this long, which is more than starting its controllers takes.
const LEADS_FOR: SignedDuration = SignedDuration::from_secs(10);
/// A Lease this old has no leader.
const STALE: SignedDuration = SignedDuration::from_mins(1);

pub struct Regression {
    pub signal: Signal,
    pub error: Error,
}

pub fn changes(step: &Step, addon: Addon) -> bool {
    matches!(step, Step::PutObject { object, .. } if *object == addon.workload())
}

fn signals_of(step: &Step) -> Vec<Signal> {
    let of = |components: &[Component]| components.iter().flat_map(|one| Signal::of(*one)).copied().collect::<Vec<_>>();
    match step {
        // A rerun finds a new API server in place, and so checks it again with the controllers.
        Step::SwapPods { pods, .. } if pods.iter().all(|pod| Component::ELECTED.contains(&pod.component)) => {
            of(&pods.iter().map(|pod| pod.component).chain([Component::ApiServer]).collect::<Vec<_>>())
        }
        Step::SwapPods { .. } => of(&[Component::Etcd, Component::ApiServer]),
        Step::StartKubelet { components, .. } if components.contains(&Component::ApiServer) => {
            vec![Signal::KubeletStarted, Signal::KubeletApi, Signal::ApiWrites, Signal::StaticPods, Signal::ClusterDns]
        }
        Step::StartKubelet { .. } => vec![Signal::KubeletStarted, Signal::ClusterDns],
        _ => Vec::from_iter(changes(step, Addon::CoreDns).then_some(Signal::CoreDnsRollout)),
    }
}

fn etcd_of(step: &Step) -> Option<&EtcdAccess> {
    if let Step::SwapPods { etcd, .. } = step { etcd.as_ref() } else { None }
}

/// Returns those of the wanted signals that these steps could break, and that hold now.
pub async fn baseline(machine: &dyn Machine, steps: &[Step], is_wanted: impl Fn(&Signal) -> bool) -> BTreeSet<Signal> {
    let (signals, etcd): (BTreeSet<_>, _) =
        (steps.iter().flat_map(signals_of).filter(is_wanted).collect(), steps.iter().find_map(etcd_of));
    let holds = async |signal: Signal| {
        // These end by themselves, and must not be cut off before they have deleted their objects.
        let timeout = if signal.needs_leader() { BASELINE_TIMEOUT + PATIENCE } else { BASELINE_TIMEOUT };
        within(timeout, observe(machine, signal, etcd)).await.ok().map(|()| signal)
    };
    join_all(signals.into_iter().map(holds)).await.into_iter().flatten().collect()
}

async fn lease(machine: &dyn Machine, component: Component) -> Result<LeaseSpec> {
    let leases = machine.api().await?.with_retry_timeout(Duration::ZERO).namespaced::<Lease>("kube-system");
    Ok(typed::get(&leases, component.name()).await?.and_then(|lease| lease.spec).unwrap_or_default())
}

async fn observe(machine: &dyn Machine, signal: Signal, etcd: Option<&EtcdAccess>) -> Result<()> {
    let fault = match (signal, signal.component()) {
        (Signal::EtcdMembers, _) => {
            let etcd = etcd.ok_or_else(|| Error::failed("etcd is external"))?;
            let members = machine.etcd_members(etcd).await?;
            let is_gone = |peer: &&String| members.iter().all(|member| member.url != **peer);
            etcd.peers.iter().find(is_gone).map(|peer| format!("{peer} is no longer listed"))
        }
        (Signal::CoreDnsRollout, _) => match Rollout::of(&machine.api().await?, Addon::CoreDns).await? {
            Some(rollout) => (!rollout.is_complete()).then(|| rollout.to_string()),
            None => None,
        },
        (_, Some(component)) if signal.is_leadership() => {
            let renewed = lease(machine, component).await?.renew_time.map(|time| time.0).unwrap_or_default();
            (Timestamp::now().duration_since(renewed) > STALE).then(|| "its Lease is not renewed".to_owned())
        }
        _ => return machine.observe(signal).await,
    };
    fault.map_or(Ok(()), |fault| Err(Error::failed(fault)))
}

/// Waits for each signal of the baseline that the journal's present step could have broken.
pub async fn check(waiter: &PodWaiter<'_>, step: &Step, journal: &Journal) -> Result<(), Regression> {
    let mut signals = signals_of(step);
    // CoreDNS is awaited after the last add-on has been written, so that they roll out together.
    let is_addon = |step: &Step| Addon::ALL.iter().any(|addon| changes(step, *addon));
    signals.retain(|signal| *signal != Signal::CoreDnsRollout);
    if is_addon(step) && !journal.unfinished().skip(1).any(|entry| is_addon(&entry.step)) {
        signals.push(Signal::CoreDnsRollout);
    }
    signals.retain(|signal| journal.baseline.contains(signal));
    let wait = async |signal: Signal| {
        let outcome = match (signal, signal.component()) {
            (Signal::CoreDnsRollout, _) => await_dns(waiter).await,
            (Signal::KubeletStarted, _) => await_kubelet(waiter).await,
            (_, Some(component)) if signal.is_leadership() => await_leader(waiter, component).await,
            _ => await_signal(waiter, signal, etcd_of(step)).await,
        };
        outcome.map_err(|error| Regression { signal, error: error.within(format!("[{signal}] {}", signal.failure())) })
    };
    // A failure in an earlier round explains those of a later one.
    let round = |signal: &Signal| match signal.component() {
        Some(Component::Etcd) => 0,
        _ if !signal.needs_leader() && !matches!(signal, Signal::StaticPods | Signal::ClusterDns) => 1,
        _ if *signal != Signal::PodCaBundle => 2,
        _ => 3,
    };
    signals.sort_by_key(round);
    for together in signals.chunk_by(|one, next| round(one) == round(next)) {
        try_join_all(together.iter().copied().map(wait)).await?;
    }
    Ok(())
}

/// Whether the kubelet that an undo has started must be started again. It admits its pods by what the Node allows, which
/// is at first what the failed kubelet reported, and so it may have rejected them.
pub async fn has_lost_static_pods(machine: &dyn Machine, step: &Step, journal: &Journal) -> bool {
    let signal = Signal::StaticPods;
    if !signals_of(step).contains(&signal) || !journal.baseline.contains(&signal) {
        return false;
    }
    sleep(KUBELET_SETTLES).await;
    Poll::start(NODE_STATUS_UPDATE, &|_| {}).retry(async || machine.observe(signal).await).await.is_err()
}

async fn await_signal(waiter: &PodWaiter<'_>, signal: Signal, etcd: Option<&EtcdAccess>) -> Result<()> {
    let fills_caches = matches!(signal, Signal::ControllersWork | Signal::SchedulerWorks);
    let poll = Poll::start(if fills_caches { ELECTION_TIMEOUT } else { SIGNAL_TIMEOUT }, &|_| {});
    while let Err(error) = observe(waiter.machine, signal, etcd).await {
        waiter.task.status(&signal.failure());
        let is_denied = matches!(error.http_status, Some(401 | 403)) && poll.elapsed() > DENIAL_TIMEOUT;
        if is_denied || error.kind == Kind::Refused || !poll.again().await {
            let Some(component) = signal.component() else { return Err(error.of_kind(Kind::Failed)) };
            let sandboxes = waiter.sandboxes(component).await.unwrap_or_default();
            let running = sandboxes.iter().rev().find_map(Sandbox::running).map(|container| container.id.clone());
            let log = waiter.log_of(&running.unwrap_or_default()).await;
            return Err(Error::failed(format!("{error}. Its last log lines:\n{log}")));
        }
    }
    Ok(())
}

async fn await_kubelet(waiter: &PodWaiter<'_>) -> Result<()> {
    let (machine, poll) = (waiter.machine, Poll::every(POLL, SIGNAL_TIMEOUT));
    while machine.observe(Signal::KubeletStarted).await.is_err() && !machine.kubelet_has_exited().await {
        waiter.task.status("waiting for the kubelet's container manager");
        if !poll.again().await {
            return Err(Error::failed(format!(
                "it has not finished starting. Its journal says:\n{}",
                machine.kubelet_errors().await
            )));
        }
    }
    sleep(KUBELET_SETTLES).await;
    match machine.kubelet_has_exited().await {
        true => Err(Error::failed(format!("it has exited. Its journal says:\n{}", machine.kubelet_errors().await))),
        false => Ok(()),
    }
}

/// The old process has ended by now, so any renewal from here on is a living leader's.
async fn await_leader(waiter: &PodWaiter<'_>, component: Component) -> Result<()> {
    let (machine, poll) = (waiter.machine, Poll::every(POLL * 2, ELECTION_TIMEOUT));
    let (manifest, earlier_exits) = (probe::manifest(machine.disk(), component)?, waiter.exited(component).await?);
    let (mut first, mut exits) = (None, Vec::new());
    loop {
        if let Ok(LeaseSpec { acquire_time: Some(acquired), renew_time: Some(renewed), holder_identity, .. }) =
            lease(machine, component).await
            && *first.get_or_insert(renewed.0) != renewed.0
            && holder_identity.is_some_and(|holder| !holder.is_empty())
            && (component == Component::Scheduler
                || renewed.0.duration_since(acquired.0) >= LEADS_FOR
                || machine.runs_controllers(&manifest).await)
        {
            return Ok(());
        }
        for id in waiter.exited(component).await? {
            if !earlier_exits.contains(&id) && !exits.contains(&id) {
                exits.push(id);
            }
        }
        waiter.task.status(&format!("waiting for a {component} to lead"));
        if exits.len() >= CRASH_LOOP_EXITS || !poll.again().await {
            return Err(match exits.last() {
                Some(last) => waiter.crash_error(component, last).await,
                None => poll.timed_out("none has kept its Lease; see its log on each control plane"),
            });
        }
    }
}

async fn await_dns(waiter: &PodWaiter<'_>) -> Result<()> {
    let (api, status) = (waiter.machine.api().await?, |state: &str| waiter.task.status(state));
    let poll = Poll::start(waiter.timeout, &status);
    while let Some(rollout) = Rollout::of(&api, Addon::CoreDns).await?.filter(|rollout| !rollout.is_complete()) {
        if let Some(crash) = rollout.crash(&api).await? {
            return Err(Error::failed(crash));
        }
        if !poll.wait(&rollout.to_string()).await? {
            return Err(poll.timed_out(&rollout.with_unready_pods(&api).await?));
        }
    }
    Ok(())
}
