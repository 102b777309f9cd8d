use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A static pod of the control plane. The variants are in startup order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Component {
    #[serde(rename = "etcd")]
    Etcd,
    #[serde(rename = "kube-apiserver")]
    ApiServer,
    #[serde(rename = "kube-controller-manager")]
    ControllerManager,
    #[serde(rename = "kube-scheduler")]
    Scheduler,
    /// A second API server, which exists only during a swap. It is in none of the lists below.
    #[serde(rename = "kube-apiserver-stand-in")]
    StandIn,
}

impl Component {
    pub const ALL: [Self; 4] = [Self::Etcd, Self::ApiServer, Self::ControllerManager, Self::Scheduler];
    /// The components whose image tag is the Kubernetes version: all but etcd.
    pub const KUBERNETES: [Self; 3] = [Self::ApiServer, Self::ControllerManager, Self::Scheduler];
    /// The components of which only the holder of a Lease works.
    pub const ELECTED: [Self; 2] = [Self::ControllerManager, Self::Scheduler];

    pub fn name(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
            Self::StandIn => "kube-apiserver-stand-in",
        }
    }

    pub fn manifest(self) -> PathBuf {
        Path::new(super::paths::MANIFESTS).join(format!("{self}.yaml"))
    }
}

impl Display for Component {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(self.name())
    }
}
