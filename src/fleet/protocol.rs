//! What the coordinator and its copy on a node say to each other. Both are the same release, so this is no promise.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::checks::Finding;
use crate::model::Version;

/// It opens the line that holds a reply, and marks a binary as a kubewinch of this release.
pub const MARK: &str = concat!("kubewinch-agent-", env!("CARGO_PKG_VERSION"), ":");

pub const FOLDER: &str = "/var/lib/kubewinch/roll";
/// The unit names the agent by this path, which is where it was copied to.
pub const AGENT: &str = "/var/lib/kubewinch/roll/kubewinch";
/// Release files, by their checksums.
pub const FILES: &str = "/var/lib/kubewinch/roll/files";
/// The operator's `--config` and `--patches`.
pub const INPUTS: &str = "/var/lib/kubewinch/roll/inputs";

/// What the running job is waiting for.
pub const STATUS: &str = "/var/lib/kubewinch/roll/status";
/// It opens a line that passes that status on, ahead of the reply.
pub const STATUS_MARK: &str = "kubewinch-status:";

/// Sent on stdin, so that none of it passes through a shell.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "call", rename_all = "kebab-case")]
pub enum Call {
    /// Stores the inputs and runs the checks. It gives a [`Description`].
    Describe { target: Version, hops: Vec<Version>, inputs: BTreeMap<PathBuf, String>, arguments: Vec<String> },
    /// Pulls images, downloads packages and tries the new kubelet. It gives findings.
    Stage { images: Vec<String>, releases: Vec<Release> },
    /// Runs a job in a systemd unit, or goes on waiting for it. It gives an [`Outcome`].
    Run { id: String, job: Job },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "job", rename_all = "kebab-case")]
pub enum Job {
    /// A kubewinch command line.
    Command {
        arguments: Vec<String>,
    },
    /// Runs the command that updates the kubelet's files, then replaces and restarts the kubelet.
    Kubelet {
        arguments: Vec<String>,
        release: Release,
    },
    RestoreKubelet,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Release {
    pub version: Version,
    /// The checksum of each program that no package owns.
    pub files: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Description {
    pub findings: Vec<Finding>,
    /// The programs that are plain files, and so must be sent.
    pub unpackaged: Vec<String>,
    pub kept_edits: Vec<String>,
    pub changes_addons: bool,
    pub control_plane: Option<ControlPlane>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ControlPlane {
    pub version: Version,
    /// The target of a run that was interrupted, or that failed after its API server was up.
    pub unfinished: Option<Version>,
    pub images: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub id: String,
    pub error: Option<String>,
    pub hint: Option<String>,
    /// After a failure: the node runs what it ran before.
    pub intact: bool,
}
