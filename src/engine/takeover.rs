//! Starting another kubelet under a running control plane.
//!
//! A kubelet of another minor hashes the same manifests differently. It starts each static pod again
//! at once, while the old one still holds its port, and only later kills the old ones in no order.

use std::cell::Cell;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};

use super::pod_waiter::{POLL, PodWaiter};
use super::{Engine, quorum};
use crate::error::Result;
use crate::model::{Component, EtcdAccess, Sandbox};
use crate::report::Task;

/// A kubelet that has not started new pods this long after its own start is keeping the old ones.
const DECISION: Duration = Duration::from_secs(5);
const GRACE: Duration = Duration::from_secs(1);
/// For requests that the API server has begun.
const DRAIN: Duration = Duration::from_millis(200);

impl Engine<'_> {
    /// Makes sure that the cluster can do without this node's etcd member for a moment.
    pub async fn excuse_etcd(&self, etcd: &EtcdAccess) -> Result<()> {
        quorum::ensure_etcd_quorum(self.machine, etcd).await
    }

    /// Returns once each component is healthy under the new kubelet.
    pub async fn restart_kubelet_under(&self, components: &[Component]) -> Result<()> {
        let (machine, task) = (self.machine, Task::start("restart the kubelet"));
        let waiter = PodWaiter { machine, task: &task, timeout: self.timeout };
        let standing = async || {
            let all = try_join_all(components.iter().map(|component| machine.sandboxes(*component)))
                .await
                .unwrap_or_default();
            let of_components = components
                .iter()
                .zip(all)
                .flat_map(|(one, sandboxes)| sandboxes.into_iter().map(|sandbox| (*one, sandbox)));
            of_components.filter(|(_, sandbox)| sandbox.ready).collect::<Vec<_>>()
        };
        // A static pod's id is a bare hash. Its control group appears well before its sandbox.
        let static_pods = || machine.pods_with_cgroups().into_iter().filter(|id| !id.contains('-'));
        let (old, old_ids) = (standing().await, static_pods().collect::<Vec<_>>());
        let restarted_at = Cell::new(None::<Instant>);
        let restart = async {
            let outcome = machine.restart_kubelet().await;
            restarted_at.set(Some(Instant::now()));
            outcome
        };
        let make_way = async {
            while restarted_at.get().is_none_or(|at| at.elapsed() < DECISION) && !components.is_empty() {
                let is_new = |(_, new): &(_, Sandbox)| old.iter().all(|(_, known)| known.uid != new.uid);
                if static_pods().any(|id| !old_ids.contains(&id)) || standing().await.iter().any(is_new) {
                    return self.stop_in_order(&old).await;
                }
                sleep(POLL / 2).await;
            }
        };
        tokio::join!(restart, make_way).0?;
        for component in components {
            waiter.verify(*component).await?;
        }
        Ok(())
    }

    /// If the new etcd found its ports taken, the kubelet would not try again until calls to the new
    /// API server, which listens and cannot answer, had timed out. So the old etcd goes within moments.
    async fn stop_in_order(&self, pods: &[(Component, Sandbox)]) {
        // What fails to stop here, the kubelet kills.
        let stop = async |is_meant: fn(Component) -> bool, grace| {
            let meant = pods.iter().filter(|(component, _)| is_meant(*component));
            let containers = meant.filter_map(|(_, sandbox)| sandbox.running());
            join_all(containers.map(|container| self.machine.stop_container(&container.id, grace))).await;
        };
        let end_base = async {
            sleep(DRAIN).await;
            stop(|component| component == Component::ApiServer, Duration::ZERO).await;
            stop(|component| component == Component::Etcd, GRACE).await;
        };
        tokio::join!(stop(|component| component != Component::Etcd, GRACE), end_base);
    }
}
