//! The host ports that a Pod declares. The kubelet admits no pod that declares one which another pod has.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::json::JsonExt;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostPort {
    pub number: u64,
    pub protocol: String,
    /// `None` stands for every address.
    pub address: Option<IpAddr>,
}

impl HostPort {
    /// In the host's network a container's port is a host port too.
    pub fn all_of(pod: &Value) -> Vec<Self> {
        let sidecars = pod.items("/spec/initContainers").iter().filter(|one| one["restartPolicy"] == "Always");
        let declared = |port: &Value| {
            let implied = port["containerPort"].as_u64().filter(|_| pod["spec"]["hostNetwork"] == true);
            Some(Self {
                number: port["hostPort"].as_u64().filter(|number| *number > 0).or(implied)?,
                protocol: port["protocol"].as_str().unwrap_or("TCP").to_owned(),
                address: port.text("/hostIP").parse().ok().filter(|address| *address != IpAddr::from([0; 4])),
            })
        };
        let containers = pod.items("/spec/containers").iter().chain(sidecars);
        containers.flat_map(|container| container.items("/ports")).filter_map(declared).collect()
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.number, &self.protocol) == (other.number, &other.protocol)
            && self.address.zip(other.address).is_none_or(|(own, other)| own == other)
    }
}
