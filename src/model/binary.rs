//! The kubelet, kubeadm and kubectl binaries on a node. They are stored in the journal, so their fields are stable.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub const BINARIES: [&str; 3] = ["kubelet", "kubeadm", "kubectl"];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binary {
    pub name: String,
    pub path: PathBuf,
    /// The package that owns the file. It is upgraded instead of the file.
    pub package: Option<Package>,
    /// The checksum of the uploaded replacement, if no package owns the file.
    #[serde(default)]
    pub sha256: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Package {
    pub manager: PackageManager,
    pub name: String,
    /// The version that was installed before the upgrade.
    pub version: String,
    pub held: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PackageManager {
    Apt,
    Dnf,
    Zypper,
}
