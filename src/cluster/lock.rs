//! Lets one roll or restore at a time change a cluster: a lock on the workstation, and the Lease.
//!
//! The workstation's lock is an abstract socket, which the kernel releases when the process ends. It proves that an
//! earlier run from here has ended, so that run's Lease can be taken at once.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::time::Duration;

use crate::api::Api;
use crate::api::lease::LeaseLock;
use crate::error::{Error, Result};
use crate::host::{reboot, system};
use crate::kubeadm::short_digest;
use crate::model::ObjectRef;
use crate::model::json::JsonExt;
use crate::report::Task;

/// The socket outlives a run for a moment: while the process exits, or in a child between its fork and its exec.
const BIND_ATTEMPTS: usize = 100;
const BIND_PAUSE: Duration = Duration::from_millis(20);

pub struct ClusterLock {
    sockets: Vec<UnixListener>,
    pub lease: LeaseLock,
}

/// Returns the UID of kube-system, which is the same whatever a kubeconfig calls the cluster.
pub async fn cluster_uid(api: &Api) -> Result<String> {
    Ok(api.require(&ObjectRef::namespace("kube-system")).await?.text("/metadata/uid").to_owned())
}

/// Whether the Lease's holder is a roll, and not a restore or a command on a node.
pub fn is_roll(holder: &str) -> bool {
    holder.starts_with("a roll from ")
}

impl ClusterLock {
    /// Locks the cluster by the kubeconfig's server and CA, which are known while the API is down too.
    pub fn on_workstation(api: &Api, command: &str) -> Result<Self> {
        // A socket is visible only within one boot and one network namespace, so the holder's name includes both.
        let scope = (std::fs::read(reboot::BOOT_ID).ok(), std::fs::read_link("/proc/self/ns/net").ok());
        let holder = format!("a {command} from {} ({})", system::host_name(), &short_digest(format!("{scope:?}"))[..8]);
        let mut lock = Self { sockets: Vec::new(), lease: LeaseLock::new(holder) };
        lock.add_name(&format!("{} {}", api.server(), api.authorities())).map(|()| lock)
    }

    /// Locks the cluster by another name too. Its UID excludes a run whose kubeconfig names another server.
    pub fn add_name(&mut self, name: &str) -> Result<()> {
        let address = SocketAddr::from_abstract_name(format!("kubewinch {}", short_digest(name)));
        for _ in 0..BIND_ATTEMPTS {
            if let Some(socket) = address.as_ref().ok().and_then(|address| UnixListener::bind_addr(address).ok()) {
                self.sockets.push(socket);
                return Ok(());
            }
            std::thread::sleep(BIND_PAUSE);
        }
        Err(Error::refused(format!("another roll or restore of this cluster is running on {}", system::host_name()))
            .hint("wait for it to end"))
    }

    pub async fn take_lease(&self, api: &Api, control_plane_is_healthy: bool) -> Result<()> {
        let task = Task::start("wait for the Lease");
        self.lease.wait_until_free(api, control_plane_is_healthy, &|status| task.status(status)).await?;
        self.lease.acquire(api).await
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_lock_whose_holder_is_about_to_end_is_taken_and_one_that_stays_held_is_refused() {
    let api = crate::api::fake::FakeServer::default().api().trusting("");
    let held = ClusterLock::on_workstation(&api, "roll").unwrap().sockets;
    assert!(ClusterLock::on_workstation(&api, "roll").is_err());
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(50));
        drop(held);
    });
    assert!(ClusterLock::on_workstation(&api, "roll").is_ok());
}
