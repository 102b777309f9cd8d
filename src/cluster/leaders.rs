//! Releases the Lease of a controller manager or scheduler that a job has stopped.
//!
//! Those components exit without releasing it, so the others would wait 15 s for it to expire. A failure here only costs
//! that time, and is not reported.

use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::PostParams;

use crate::api::{Api, typed};
use crate::model::Component;

/// Time for a load balancer to see that the only API server is back.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// The leaders that run on one host, each with its identity, which is the host name and a UUID for the process.
#[derive(Default)]
pub struct Leaders(Vec<(Component, String)>);

async fn read(api: &Api, component: Component) -> Option<(Lease, String)> {
    let lease: Lease = typed::get(&api.namespaced("kube-system"), component.name()).await.ok()??;
    let holder = lease.spec.as_ref()?.holder_identity.clone()?;
    Some((lease, holder))
}

impl Leaders {
    /// No other control plane may have this host name.
    pub async fn on(api: &Api, host_name: &str) -> Self {
        let (api, mut leaders) = (&api.with_retry_timeout(Duration::ZERO), Vec::new());
        for component in Component::ELECTED {
            let holder = read(api, component).await.map(|(_, holder)| holder);
            let is_here =
                |holder: &String| holder.rsplit_once('_').is_some_and(|(host, _)| host.eq_ignore_ascii_case(host_name));
            leaders.extend(holder.filter(is_here).map(|holder| (component, holder)));
        }
        Self(leaders)
    }

    /// Releases each Lease that is still held by a process which has been seen to end.
    pub async fn release(&self, api: &Api, stopped: &[Component]) {
        let api = &api.with_retry_timeout(RELEASE_TIMEOUT);
        let release = async |(component, old): &(Component, String)| {
            let Some((mut lease, _)) = read(api, *component).await.filter(|(_, holder)| holder == old) else { return };
            lease.spec.get_or_insert_default().holder_identity = Some(String::new());
            // The resourceVersion makes this fail if another process has taken the Lease meanwhile.
            let _ = api.namespaced("kube-system").replace(component.name(), &PostParams::default(), &lease).await;
        };
        join_all(self.0.iter().filter(|(component, _)| stopped.contains(component)).map(release)).await;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::time::Instant;

    use super::*;
    use crate::api::fake::FakeServer;
    use crate::error::Error;
    use crate::model::ObjectRef;

    fn scheduler_lease(holder: &str) -> (ObjectRef, FakeServer) {
        let metadata = json!({"name": "kube-scheduler", "namespace": "kube-system"});
        let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": {"holderIdentity": holder}});
        (ObjectRef::of(&lease), FakeServer::holding([lease]))
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_is_released_only_if_its_holder_is_the_process_that_was_stopped() {
        let stopped = &[Component::Scheduler][..];
        for (before, after, stopped, expected) in [
            ("CP1_a", "CP1_a", stopped, ""),
            ("cp1_a", "cp1_a", &[Component::ControllerManager], "cp1_a"),
            ("cp1_a", "cp1_b", stopped, "cp1_b"),
            ("cp10_a", "cp10_a", stopped, "cp10_a"),
        ] {
            let (name, server) = scheduler_lease(before);
            let leaders = Leaders::on(&server.api(), "cp1").await;
            server.edit(&name, &json!({"spec": {"holderIdentity": after}}));
            leaders.release(&server.api(), stopped).await;
            assert_eq!(server.object(&name).unwrap()["spec"]["holderIdentity"], expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_release_waits_briefly_for_the_load_balancer() {
        for (seconds_down, expected) in [(2, ""), (60, "cp1_a")] {
            let (name, server) = scheduler_lease("cp1_a");
            let (leaders, began) = (Leaders::on(&server.api(), "cp1").await, Instant::now());
            server.intercept(move |_, _| {
                (began.elapsed().as_secs() < seconds_down).then(|| Err(Error::failed("connection refused")))
            });
            leaders.release(&server.api(), &[Component::Scheduler]).await;
            assert_eq!(server.object(&name).unwrap()["spec"]["holderIdentity"], expected);
            assert!(began.elapsed() <= RELEASE_TIMEOUT);
        }
    }
}
