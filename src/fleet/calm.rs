//! What a drain relies on: working controllers, and add-ons that are not in mid-rollout.
//!
//! Without them an evicted pod gets no successor, and its Service goes on sending to it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::api::Api;
use crate::engine::signals;
use crate::error::{Error, Result};
use crate::kubeadm::addons::Addon;
use crate::model::json::JsonExt;
use crate::model::{Component, ObjectRef};

const POLL: Duration = Duration::from_millis(250);
/// Several times what an election takes, even after a crash and its back-off.
const ELECTION: Duration = Duration::from_secs(120);
/// A new leader first fills its caches.
const WARM_UP: SignedDuration = SignedDuration::from_secs(3);
/// A Lease this old is left over from before elections were switched off or renamed.
const ABANDONED: SignedDuration = SignedDuration::from_hours(1);
/// kube-proxy rolls a node at a time, which in a large cluster outlasts any sensible wait.
const PROXY_ROLLOUT: Duration = Duration::from_secs(30);

/// A leader that was restarted still holds its Lease for 15 s, so only a renewal shows that one works.
pub async fn await_leaders(api: &Api, status: &dyn Fn(&str)) -> Result<()> {
    let of = |component| await_leader(api, component, status);
    tokio::try_join!(of(Component::ControllerManager), of(Component::Scheduler)).map(drop)
}

async fn await_leader(api: &Api, component: Component, status: &dyn Fn(&str)) -> Result<()> {
    let lease = ObjectRef::lease(component.name());
    let times = async || {
        let time = |lease: &Value, pointer| lease.text(pointer).parse::<Timestamp>().unwrap_or_default();
        let found = api.get(&lease).await?;
        Ok::<_, Error>(found.map(|lease| (time(&lease, "/spec/acquireTime"), time(&lease, "/spec/renewTime"))))
    };
    let is_in_use = |(_, renewed): &(_, Timestamp)| Timestamp::now().duration_since(*renewed) < ABANDONED;
    let Some((_, first)) = times().await?.filter(is_in_use) else { return Ok(()) };
    let began = Instant::now();
    while times().await?.is_some_and(|(acquired, renewed)| renewed == first || renewed < acquired + WARM_UP) {
        if began.elapsed() > ELECTION {
            return Err(Error::failed(format!("no {component} has renewed {lease} in {} s", ELECTION.as_secs()))
                .hint("see its log on the control planes, then run the same command"));
        }
        pause(&format!("waiting for a leading {component}"), status).await?;
    }
    Ok(())
}

/// A drain would evict the old CoreDNS pods, so it must not start while the new ones fail.
pub async fn await_dns(api: &Api, limit: Duration, status: &dyn Fn(&str)) -> Result<()> {
    let Some(state) = await_rollout(api, Addon::CoreDns, limit, status).await? else { return Ok(()) };
    Err(Error::failed(format!("after {} s {state}", limit.as_secs()))
        .hint("see why its new pods fail; to keep the old release, pin dns.imageTag in kubeadm-config"))
}

pub async fn await_proxy(api: &Api, status: &dyn Fn(&str)) -> Result<()> {
    await_rollout(api, Addon::KubeProxy, PROXY_ROLLOUT, status).await.map(drop)
}

/// Pods that were short before the roll are not its concern, unless old ones are all that still serve.
pub async fn must_await_dns(api: &Api) -> Result<bool> {
    let found = Rollout::of(api, Addon::CoreDns).await?;
    Ok(found.is_some_and(|dns| dns.is_complete() || (dns.present > dns.updated && dns.available > 0)))
}

/// What was last seen, if the time ran out.
async fn await_rollout(api: &Api, addon: Addon, limit: Duration, status: &dyn Fn(&str)) -> Result<Option<String>> {
    let began = Instant::now();
    while let Some(Rollout { wanted, updated, available, .. }) =
        Rollout::of(api, addon).await?.filter(|rollout| !rollout.is_complete())
    {
        let state = format!("{} has {updated} of {wanted} pods updated and {available} available", addon.name());
        if began.elapsed() > limit {
            return Ok(Some(state));
        }
        pause(&state, status).await?;
    }
    Ok(None)
}

/// An add-on's pods, as its controller counts them.
struct Rollout {
    is_current: bool,
    wanted: u64,
    present: u64,
    updated: u64,
    available: u64,
}

impl Rollout {
    async fn of(api: &Api, addon: Addon) -> Result<Option<Self>> {
        let Some(workload) = api.get(&addon.workload()).await? else { return Ok(None) };
        let number = |pointer: &str| workload.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
        let either = |deployment, daemon_set| number(if addon == Addon::CoreDns { deployment } else { daemon_set });
        Ok(Some(Self {
            is_current: number("/status/observedGeneration") >= number("/metadata/generation"),
            wanted: either("/spec/replicas", "/status/desiredNumberScheduled"),
            present: either("/status/replicas", "/status/currentNumberScheduled"),
            updated: either("/status/updatedReplicas", "/status/updatedNumberScheduled"),
            available: either("/status/availableReplicas", "/status/numberAvailable"),
        }))
    }

    fn is_complete(&self) -> bool {
        self.is_current && self.updated.min(self.available) >= self.wanted && self.present <= self.updated
    }
}

async fn pause(state: &str, status: &dyn Fn(&str)) -> Result<()> {
    if signals::stop_requested() {
        return Err(super::interrupted());
    }
    status(state);
    sleep(POLL).await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::WriteMode;
    use crate::api::fake::FakeServer;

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
        let waiter = async { await_leaders(&api, &|_| {}).await.map(|()| began.elapsed().as_secs()) };
        assert_eq!(tokio::try_join!(waiter, successor).unwrap().0, 19);
    }

    #[tokio::test(start_paused = true)]
    async fn no_leader_is_an_error_unless_elections_are_not_in_use() {
        let outcome = async |age| await_leaders(&server_with_lease(age).0, &|_| {}).await;
        assert!(outcome(SignedDuration::ZERO).await.unwrap_err().cause.starts_with("no kube-controller-manager"));
        assert_eq!(outcome(ABANDONED * 2).await, Ok(()));
    }
}
