//! What the operator asked for: the flags laid over the `--config` file.

use std::path::PathBuf;
use std::time::Duration;

use crate::checks::Allowances;
use crate::kubeadm::config_file::ConfigFile;
use crate::kubeadm::merge::Policy;
use crate::kubeadm::patches::Patches;
use crate::model::Version;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Command {
    Plan,
    Diff,
    Capture,
    /// A roll asks one node what stands in its way.
    Check,
    #[default]
    Apply,
    Node,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub command: Command,
    pub version: Option<Version>,
    /// The first release on the way to `version`, if it is not the newest known patch of its minor.
    pub via: Option<Version>,
    pub dry_run: bool,
    pub print_config: bool,
    /// A capture to read in place of the cluster.
    pub capture: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    pub node_name: Option<String>,
    pub file: ConfigFile,
    pub reconfigure: bool,
    pub patch_folder: Option<PathBuf>,
    pub patches: Patches,
    pub policy: Policy,
    pub selection: Selection,
    pub allow: Allowances,
    pub ignored_checks: Vec<String>,
    pub certificate_renewal: bool,
    pub etcd_upgrade: bool,
    pub backup_folder: PathBuf,
    pub keep_backups: usize,
    pub api_drain: Option<Duration>,
}

impl Request {
    /// A plan shows no steps, so it spares the many reads of roles and bindings.
    pub fn plans_grants(&self) -> bool {
        !matches!(self.command, Command::Plan | Command::Check)
    }

    pub fn is_preview(&self) -> bool {
        self.dry_run || !matches!(self.command, Command::Apply | Command::Node)
    }
}

/// Which phases run. A part of one is named as in `addon/coredns`.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub only: Option<String>,
    pub skipped: Vec<String>,
}

impl Selection {
    pub fn runs(&self, name: &str) -> bool {
        let within = |inner: &str, outer: &str| {
            inner == outer || inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('/'))
        };
        self.only.as_deref().is_none_or(|only| within(name, only) || within(only, name))
            && !self.skipped.iter().any(|skipped| within(name, skipped))
    }

    /// The checks judge the planned result, so preflight alone plans every phase and carries none out.
    pub fn plans(&self, name: &str) -> bool {
        self.runs(name) || self.is_preflight_only()
    }

    pub fn is_preflight_only(&self) -> bool {
        self.only.as_deref() == Some("preflight")
    }
}
