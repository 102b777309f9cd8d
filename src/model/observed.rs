//! What the container runtime and etcd report.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Version;

/// One incarnation of a static pod.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub id: String,
    pub uid: String,
    pub ready: bool,
    pub created: Timestamp,
    /// The interim marker of the manifest that it was made from.
    pub marker: Option<String>,
    /// The attempts at its main container, oldest first.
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

/// The files for a mutually authenticated connection. Empty paths mean plain HTTP.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TlsFiles {
    pub ca: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// What one etcd member says of itself.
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
    /// kubeadm names a member after its node. An external member goes by its URL.
    pub name: String,
    pub url: String,
    pub learner: bool,
    /// Its status, or why it gave none.
    pub status: Result<EtcdStatus, String>,
}

impl EtcdMember {
    /// How far a member may trail the most advanced one. It is etcd's own bound for a slow follower.
    const LARGEST_LAG: u64 = 5000;

    /// What is wrong with each member that could not be relied on while another restarts.
    pub fn faults(members: &[Self]) -> Vec<(&Self, String)> {
        let newest = members.iter().filter_map(|member| Some(member.status.as_ref().ok()?.applied_index)).max();
        let fault = |member: &Self| {
            let fault = match &member.status {
                Err(reason) => format!("is down ({reason})"),
                Ok(status) if status.leader == 0 => "has no leader".to_owned(),
                Ok(status) if !status.alarms.is_empty() => format!("reports {}", status.alarms.join(", ").trim()),
                Ok(status) if newest? - status.applied_index > Self::LARGEST_LAG => {
                    format!("is {} entries behind", newest? - status.applied_index)
                }
                Ok(_) => return None,
            };
            Some(format!("etcd member {} {fault}", member.name))
        };
        members.iter().filter_map(|member| Some((member, fault(member)?))).collect()
    }
}
