//! Releases the Lease of a controller manager or scheduler that a job has stopped.
//!
//! Those components exit without releasing it, so the others would wait 15 s for it to expire. A failure here only costs
//! that time, and is not reported.

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::PostParams;

use crate::api::{Api, typed};
use crate::model::Component;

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
        let mut leaders = Vec::new();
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
        for (component, old) in self.0.iter().filter(|(component, _)| stopped.contains(component)) {
            let Some((mut lease, _)) = read(api, *component).await.filter(|(_, holder)| holder == old) else {
                continue;
            };
            lease.spec.get_or_insert_default().holder_identity = Some(String::new());
            // The resourceVersion makes this fail if another process has taken the Lease meanwhile.
            let _ = api.namespaced("kube-system").replace(component.name(), &PostParams::default(), &lease).await;
        }
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_lease_is_released_only_if_its_holder_is_the_process_that_was_stopped() {
    use serde_json::json;

    use crate::api::fake::FakeServer;
    use crate::model::ObjectRef;

    let stopped = &[Component::Scheduler][..];
    for (before, after, stopped, expected) in [
        ("CP1_a", "CP1_a", stopped, ""),
        ("cp1_a", "cp1_a", &[Component::ControllerManager], "cp1_a"),
        ("cp1_a", "cp1_b", stopped, "cp1_b"),
        ("cp10_a", "cp10_a", stopped, "cp10_a"),
    ] {
        let metadata = json!({"name": "kube-scheduler", "namespace": "kube-system"});
        let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": {"holderIdentity": before}});
        let (name, server) = (ObjectRef::of(&lease), FakeServer::holding([lease]));
        let leaders = Leaders::on(&server.api(), "cp1").await;
        server.edit(&name, &json!({"spec": {"holderIdentity": after}}));
        leaders.release(&server.api(), stopped).await;
        assert_eq!(server.object(&name).unwrap()["spec"]["holderIdentity"], expected);
    }
}
