//! What the container runtime and etcd report.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Version;

/// A pod sandbox: one instance of a static pod in the container runtime.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub id: String,
    pub uid: String,
    pub ready: bool,
    pub created: Timestamp,
    /// The value of the `INTERIM_MARKER` annotation in the manifest that it was created from.
    pub marker: Option<String>,
    /// The instances of its main container, one for each restart, oldest first.
    pub containers: Vec<Container>,
}

#[derive(Clone, Debug)]
pub struct Container {
    pub id: String,
    pub state: ContainerState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContainerState {
    Starting,
    Running,
    Exited,
}

impl Sandbox {
    pub fn running(&self) -> Option<&Container> {
        self.containers.last().filter(|container| container.state == ContainerState::Running)
    }
}

/// The files for a mutual TLS connection. Empty paths mean plain HTTP.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TlsFiles {
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// The status that one etcd member reports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EtcdStatus {
    pub id: u64,
    pub leader: u64,
    pub version: Version,
    pub database_bytes: u64,
    pub applied_index: u64,
    pub alarms: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EtcdMember {
    /// The member's name, which kubeadm sets to the node name. For an external etcd it is the URL.
    pub name: String,
    pub url: String,
    pub learner: bool,
    /// The member's status, or the error from requesting it.
    pub status: Result<EtcdStatus, String>,
}

impl EtcdMember {
    /// How many Raft entries a member may be behind the most advanced one. This is etcd's own limit for a slow
    /// follower.
    const MAX_LAG_ENTRIES: u64 = 5000;

    /// Returns each member that cannot be counted on for quorum while another one restarts, with the reason.
    pub fn faults(members: &[Self]) -> Vec<(&Self, String)> {
        let newest = members.iter().filter_map(|member| Some(member.status.as_ref().ok()?.applied_index)).max();
        let fault = |member: &Self| {
            let fault = match &member.status {
                Err(reason) => format!("is down ({reason})"),
                Ok(status) if status.leader == 0 => "has no leader".to_owned(),
                Ok(status) if !status.alarms.is_empty() => format!("reports {}", status.alarms.join(", ").trim()),
                Ok(status) if newest? - status.applied_index > Self::MAX_LAG_ENTRIES => {
                    format!("is {} entries behind", newest? - status.applied_index)
                }
                Ok(_) => return None,
            };
            Some(format!("etcd member {} {fault}", member.name))
        };
        members.iter().filter_map(|member| Some((member, fault(member)?))).collect()
    }
}
