//! Waits for what a drain relies on: a working controller manager and scheduler, and add-ons that have rolled out.
//!
//! Without them an evicted pod is not replaced, and its Service keeps sending traffic to it.

use std::time::Duration;

use futures::future::try_join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;

use super::observation::is_accepted;
use crate::api::{Api, typed};
use crate::engine::signals;
use crate::error::{Error, Result};
use crate::facts::rollout::{self, Rollout};
use crate::kubeadm::addons::Addon;
use crate::model::Component;
use crate::poll::{Poll, Status};

pub const KUBE_PROXY: &str = "daemonset/kube-system/kube-proxy";
/// Several times what a leader election takes, even after a crash and its restart back-off.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(120);
/// Time for a new leader to fill its caches.
const WARM_UP: SignedDuration = SignedDuration::from_secs(3);
/// A Lease this old is left over from before leader election was turned off or renamed.
const ABANDONED: SignedDuration = SignedDuration::from_hours(1);
/// kube-proxy is waited for only this long, since it rolls one node at a time and a large cluster takes hours.
const PROXY_TIMEOUT: Duration = Duration::from_secs(30);
/// A new CoreDNS pod is probed every 10 s, and an old one serves for 5 s after it is deleted.
const DNS_SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

/// What is known of the controller manager and the scheduler since a control plane last restarted.
#[derive(Clone, Copy, Default)]
pub enum Leaders {
    #[default]
    Unknown,
    /// When each had last renewed its Lease, as read after the restart.
    LastRenewed([Option<Timestamp>; 2]),
    Working,
}

impl Leaders {
    /// Reading this right after a restart lets a renewal during the node's gates count.
    pub async fn read(api: &Api) -> Result<Self> {
        last_renewals(api).await.map(Self::LastRenewed)
    }

    /// Waits until both leaders renew their Leases. Holding one proves nothing: a dead leader keeps it for 15 s.
    pub async fn await_working(self, api: &Api, status: Status<'_>) -> Result<()> {
        let renewals = match self {
            Self::Unknown => last_renewals(api).await?,
            Self::LastRenewed(renewals) => renewals,
            Self::Working => return Ok(()),
        };
        // The Leases carry the control planes' time, so they are compared with the API server's clock and not ours.
        let now = api.time().await?.unwrap_or_else(Timestamp::now);
        let in_use = Component::ELECTED.into_iter().zip(renewals).filter_map(|(component, renewed)| {
            Some((component, renewed.filter(|renewed| now.duration_since(*renewed) < ABANDONED)?))
        });
        try_join_all(in_use.map(|(component, first)| await_renewal(api, component, first, status))).await.map(drop)
    }
}

/// When a component's Lease was acquired, and when it was last renewed.
async fn lease_times(api: &Api, component: Component) -> Result<Option<[Timestamp; 2]>> {
    let lease: Option<Lease> = typed::get(&api.namespaced("kube-system"), component.name()).await?;
    let times = lease.and_then(|lease| lease.spec).map(|spec| [spec.acquire_time, spec.renew_time]);
    Ok(times.map(|times| times.map(|time| time.map(|time| time.0).unwrap_or_default())))
}

async fn last_renewals(api: &Api) -> Result<[Option<Timestamp>; 2]> {
    let [first, second] = Component::ELECTED.map(|component| lease_times(api, component));
    let times: [_; 2] = tokio::try_join!(first, second)?.into();
    Ok(times.map(|times| times.map(|[_, renewed]| renewed)))
}

async fn await_renewal(api: &Api, component: Component, first: Timestamp, status: Status<'_>) -> Result<()> {
    let (poll, state) = (signals::poll(ELECTION_TIMEOUT, status), format!("no {component} has renewed its Lease"));
    while lease_times(api, component)
        .await?
        .is_some_and(|[acquired, renewed]| renewed == first || renewed.duration_since(acquired) < WARM_UP)
    {
        if !poll.wait(&state).await? {
            return Err(poll.timed_out(&state).hint("see its log on the control planes, then run the same command"));
        }
    }
    Ok(())
}

/// Fails if CoreDNS does not finish rolling out, because a drain would evict the old pods that still serve.
pub async fn await_dns(api: &Api, timeout: Duration, status: Status<'_>) -> Result<()> {
    let poll = signals::poll(timeout, status);
    let Some(rollout) = await_rollout(api, Addon::CoreDns, &poll).await? else { return Ok(()) };
    Err(poll
        .timed_out(&rollout.with_unready_pods(api).await?)
        .hint("see why its new pods fail; to keep the old release, pin dns.imageTag in kubeadm-config"))
}

/// Waits for CoreDNS to roll out and for its old pods to stop, and never fails over that. A kube-proxy learns of their end
/// only from the API, and if that went away first, it would go on sending queries to them.
pub async fn let_dns_settle(api: &Api, status: Status<'_>) -> Result<()> {
    let poll = signals::poll(DNS_SETTLE_TIMEOUT, status);
    await_rollout(api, Addon::CoreDns, &poll).await?;
    while rollout::has_terminating_pod(api, Addon::CoreDns).await?
        && poll.wait("an old CoreDNS pod is stopping").await?
    {}
    Ok(())
}

/// Fails if no new pod can be created, or if one crashes although kube-proxy `was_healthy` before.
pub async fn await_proxy(api: &Api, was_healthy: bool, accepted: &[String], status: Status<'_>) -> Result<()> {
    let unfinished = await_rollout(api, Addon::KubeProxy, &signals::poll(PROXY_TIMEOUT, status)).await?;
    let Some(rollout) = unfinished.filter(|_| !is_accepted(KUBE_PROXY, accepted)) else { return Ok(()) };
    let cause = if rollout.lacks_new_pods() {
        "a node has lost its pod and no new one is created; see the DaemonSet's events".to_owned()
    } else if was_healthy && let Some(crash) = rollout.crash(api).await? {
        crash
    } else {
        return Ok(());
    };
    Err(Error::failed(format!("kube-proxy does not roll out: {cause}"))
        .hint(format!("fix the cause, or pass --accept-unhealthy={KUBE_PROXY}, and run the same command")))
}

/// False if CoreDNS lacked pods before the roll, which the roll cannot fix, unless its old pods are all that serve.
pub async fn must_await_dns(api: &Api) -> Result<bool> {
    let found = Rollout::of(api, Addon::CoreDns).await?;
    Ok(found.is_some_and(|dns| dns.is_complete() || (dns.present > dns.updated && dns.available > 0)))
}

/// Returns what was last seen, if the time ran out.
async fn await_rollout(api: &Api, addon: Addon, poll: &Poll<'_>) -> Result<Option<Rollout>> {
    while let Some(rollout) = Rollout::of(api, addon).await?.filter(|rollout| !rollout.is_complete()) {
        if !poll.wait(&rollout.to_string()).await? {
            return Ok(Some(rollout));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::api::WriteMode;
    use crate::api::fake::FakeServer;
    use crate::model::ObjectRef;
    use crate::model::json::JsonExt;

    fn spec(acquired: Timestamp, renewed: Timestamp) -> Value {
        json!({"spec": {"acquireTime": acquired, "renewTime": renewed}})
    }

    fn server_with_lease(age: SignedDuration) -> (Api, ObjectRef) {
        let mut lease = spec(Timestamp::UNIX_EPOCH, Timestamp::now() - age);
        let metadata = json!({"name": "kube-controller-manager", "namespace": "kube-system"});
        lease.fill_from(&json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}));
        (FakeServer::holding([lease.clone()]).api(), ObjectRef::of(&lease))
    }

    #[tokio::test(start_paused = true)]
    async fn a_dead_leaders_fresh_lease_is_not_believed() {
        let ((api, lease), began) = (server_with_lease(SignedDuration::ZERO), Instant::now());
        let successor = async {
            let acquired = Timestamp::now();
            sleep(Duration::from_secs(15)).await;
            for seconds in [0, 2, 4] {
                let (read, renewed) = (api.require(&lease).await?, acquired + SignedDuration::from_secs(seconds));
                api.patch(&read, &spec(acquired, renewed), WriteMode::Store).await?;
                sleep(Duration::from_secs(2)).await;
            }
            Ok(())
        };
        let waiter = async { Leaders::Unknown.await_working(&api, &|_| {}).await.map(|()| began.elapsed().as_secs()) };
        assert_eq!(tokio::try_join!(waiter, successor).unwrap().0, 19);
    }

    #[tokio::test(start_paused = true)]
    async fn a_renewal_counts_only_if_it_came_after_the_restart() {
        for renews in [true, false] {
            let (api, lease) = server_with_lease(SignedDuration::from_secs(1));
            let leaders = Leaders::read(&api).await.unwrap();
            if renews {
                let renewal = spec(Timestamp::UNIX_EPOCH, Timestamp::now());
                api.patch(&api.require(&lease).await.unwrap(), &renewal, WriteMode::Store).await.unwrap();
            }
            assert_eq!(leaders.await_working(&api, &|_| {}).await.is_ok(), renews);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_deleted_dns_pod_is_awaited_until_it_has_stopped_or_for_30_s() {
        for (stops_after, waited) in [(5, 5), (600, 30)] {
            let pod = ObjectRef::new("v1", "Pod", "kube-system", "coredns-old");
            let metadata = json!({"labels": {"k8s-app": "kube-dns"}, "deletionTimestamp": Timestamp::now()});
            let (server, began) = (FakeServer::holding([pod.with(json!({"metadata": metadata}))]), Instant::now());
            let kubelet = async {
                sleep(Duration::from_secs(stops_after)).await;
                server.remove(&pod);
            };
            let waiter = async { let_dns_settle(&server.api(), &|_| {}).await.map(|()| began.elapsed().as_secs()) };
            assert_eq!(tokio::join!(waiter, kubelet).0, Ok(waited));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_kube_proxy_that_gets_no_new_pod_stops_the_roll_and_a_slow_one_does_not() {
        let outcome = async |present: u64, updated: u64, accepted: &[String]| {
            let status = json!({"desiredNumberScheduled": 9, "currentNumberScheduled": present,
                "updatedNumberScheduled": updated, "numberAvailable": 8});
            let server = FakeServer::holding([Addon::KubeProxy.workload().with(json!({"status": status}))]);
            await_proxy(&server.api(), false, accepted, &|_| {}).await
        };
        assert!(outcome(8, 0, &[]).await.unwrap_err().cause.contains("no new one is created"));
        assert_eq!(outcome(8, 0, &[KUBE_PROXY.into()]).await, Ok(()));
        assert_eq!(outcome(9, 0, &[]).await, Ok(()), "an old pod is still stopping");
        assert_eq!(outcome(8, 3, &[]).await, Ok(()), "the rollout is between two pods");
    }

    #[tokio::test(start_paused = true)]
    async fn no_leader_is_an_error_unless_elections_are_not_in_use() {
        let outcome = async |age| Leaders::Unknown.await_working(&server_with_lease(age).0, &|_| {}).await;
        assert!(outcome(SignedDuration::ZERO).await.unwrap_err().cause.contains("no kube-controller-manager"));
        assert_eq!(outcome(ABANDONED * 2).await, Ok(()));
    }
}
