//! Starting another kubelet under a running control plane.
//!
//! A kubelet of another minor hashes the same manifests differently. It starts each static pod again
//! at once, while the old one still holds its port, and only later kills the old ones in no order.

use std::cell::Cell;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};

use super::watch::{POLL, Watcher};
use super::{Engine, quorum};
use crate::error::Result;
use crate::model::{Component, EtcdAccess, Sandbox};
use crate::report::Task;

/// A kubelet that has not started new pods this long after its own start is keeping the old ones.
const DECISION: Duration = Duration::from_secs(5);
const GRACE: Duration = Duration::from_secs(1);

impl Engine<'_> {
    /// Makes sure that the cluster can do without this node's etcd member for a moment.
    pub async fn excuse_etcd(&self, etcd: &EtcdAccess) -> Result<()> {
        quorum::prepare(self.machine, etcd).await
    }

    /// Returns once each component is healthy under the new kubelet.
    pub async fn restart_kubelet_under(&self, components: &[Component]) -> Result<()> {
        let (machine, task) = (self.machine, Task::start("restart the kubelet"));
        let watcher = Watcher { machine, task: &task, patience: self.patience };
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
        let (old, restarted_at) = (standing().await, Cell::new(None::<Instant>));
        let restart = async {
            let outcome = machine.restart_kubelet().await;
            restarted_at.set(Some(Instant::now()));
            outcome
        };
        let make_way = async {
            while restarted_at.get().is_none_or(|at| at.elapsed() < DECISION) && !components.is_empty() {
                if standing().await.iter().any(|(_, new)| old.iter().all(|(_, known)| known.uid != new.uid)) {
                    return self.stop_in_order(&old).await;
                }
                sleep(POLL / 2).await;
            }
        };
        tokio::join!(restart, make_way).0?;
        for component in components {
            watcher.verify(*component).await?;
        }
        Ok(())
    }

    async fn stop_in_order(&self, pods: &[(Component, Sandbox)]) {
        let (under, above): (Vec<_>, Vec<_>) = pods.iter().partition(|(component, _)| *component == Component::Etcd);
        for group in [above, under] {
            // What fails to stop here, the kubelet kills.
            let containers = group.into_iter().filter_map(|(_, sandbox)| sandbox.running());
            join_all(containers.map(|container| self.machine.stop_container(&container.id, GRACE))).await;
        }
    }
}
