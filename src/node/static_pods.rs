//! Stops all of a node's control plane, and waits for it to be healthy again: around a reboot, a hook or a restore.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::api::kubeconfig::KubeconfigRef;
use crate::engine::machine::Machine;
use crate::error::{Error, Result};
use crate::facts::{self, probe};
use crate::host::{Disk, system};
use crate::model::{Component, EtcdMember, Sandbox, paths};
use crate::report::{Task, some_of};

/// The order in which static pods stop, each with its grace period in seconds. If etcd stopped under a
/// running API server, as it can in a plain shutdown, that server's requests would hang instead of going to another.
const STOP_ORDER: [(Component, u64); 4] =
    [(Component::ControllerManager, 2), (Component::Scheduler, 2), (Component::ApiServer, 2), (Component::Etcd, 10)];

/// Stops the kubelet, which would start the containers again, and then the containers.
pub async fn stop(machine: &dyn Machine) -> Result<()> {
    machine.stop_kubelet().await?;
    for (component, seconds) in STOP_ORDER {
        for container in machine.sandboxes(component).await?.iter().filter_map(Sandbox::running) {
            machine.stop_container(&container.id, Duration::from_secs(seconds)).await?;
        }
    }
    Ok(())
}

/// Fails unless every endpoint of an external etcd is healthy. Which of them runs on this node is not known.
pub async fn require_external_etcd() -> Result<()> {
    let api_server = probe::manifest(&Disk::system(), Component::ApiServer)?;
    let members = facts::node::external_etcd(&api_server).await.members.map_err(Error::failed)?;
    match some_of(EtcdMember::faults(&members).into_iter().map(|(_, fault)| fault)) {
        none if none.is_empty() => Ok(()),
        faults => Err(Error::failed(format!("not every etcd endpoint is healthy: {faults}"))
            .hint("bring that member back, and run the same command")),
    }
}

/// Waits until each control plane component on this node says that it is healthy. It restarts nothing.
pub async fn await_static_pods(timeout: Duration) -> Result<()> {
    let (began, task, disk) = (Instant::now(), Task::start("wait for the static pods"), Disk::system());
    let check = async || {
        for component in Component::ALL.into_iter().filter(|component| disk.exists(component.manifest())) {
            let health =
                probe::health(&probe::manifest(&disk, component)?, &KubeconfigRef::at(paths::ADMIN_CONF)).await;
            health.map_err(|error| error.within(format!("{component} is not healthy")))?;
        }
        let has_external_etcd =
            disk.exists(Component::ApiServer.manifest()) && !disk.exists(Component::Etcd.manifest());
        if has_external_etcd && system::runs_process("etcd") { require_external_etcd().await } else { Ok(()) }
    };
    while let Err(error) = check().await {
        if began.elapsed() > timeout {
            return Err(Error::failed(format!("after {} s {error}", timeout.as_secs()))
                .hint("see `journalctl -u kubelet`, and its log under /var/log/pods"));
        }
        task.status(&error.cause);
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}
