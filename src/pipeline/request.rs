//! What the operator asked for: the flags laid over the `--config` file.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::checks::{Allowances, Scope};
use crate::kubeadm::config_file::{ConfigFile, PullPolicy, Section};
use crate::kubeadm::merge::Policy;
use crate::kubeadm::patches::Patches;
use crate::kubeadm::skew;
use crate::model::{Binary, Version, Versions, paths};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Command {
    Plan,
    Diff,
    Capture,
    /// A roll runs a node's checks.
    Check,
    #[default]
    Apply,
    Node,
}

impl Command {
    /// The name of the command's section in an UpgradeConfiguration.
    pub fn section_name(self) -> &'static str {
        match self {
            Self::Plan => "plan",
            Self::Diff | Self::Capture => "diff",
            Self::Apply | Self::Check => "apply",
            Self::Node => "node",
        }
    }
}

/// Which kubeadm is asked for the target's manifests, add-ons, images and defaults, in place of the built-in tables.
#[derive(Clone, Debug, Default)]
pub enum KubeadmChoice {
    /// The node's own, if it is of the target's version and the target is untried.
    #[default]
    Installed,
    /// The one in `--kubeadm`.
    Given(PathBuf),
    /// Those that a roll has uploaded: for each untried version, the paths of its kubeadm and perhaps its kubelet.
    Uploaded(BTreeMap<Version, BTreeMap<String, PathBuf>>),
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub command: Command,
    pub versions: Versions,
    pub version: Option<Version>,
    /// The releases on the way to `version`. A minor that has none here uses its newest known patch.
    pub via: Vec<Version>,
    pub scope: Scope,
    pub kubeadm: KubeadmChoice,
    pub dry_run: bool,
    pub print_config: bool,
    /// A capture to read in place of the cluster.
    pub capture: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub node_name: Option<String>,
    pub file: ConfigFile,
    pub reconfigure: bool,
    pub patch_folder: Option<PathBuf>,
    pub patches: Patches,
    pub policy: Policy,
    pub selection: Selection,
    pub allow: Allowances,
    pub ignored_checks: Vec<String>,
    pub accepted_unhealthy: Vec<String>,
    pub certificate_renewal: bool,
    /// Certificates are renewed whether or not they are due.
    pub renews_all_certificates: bool,
    pub etcd_upgrade: bool,
    pub backup_folder: PathBuf,
    pub keep_backups: usize,
    pub api_drain: Option<Duration>,
    /// `None` is the default: a stand-in where one can be used, at a tried minor, and no trials of the other components.
    pub stand_in: Option<bool>,
    pub pull_policy: PullPolicy,
    pub parallel_pulls: usize,
    /// Set by a roll that has drained the node: the run also installs these binaries and restarts the kubelet.
    pub kubelet_binaries: Option<Vec<Binary>>,
    /// The installed kubelet is known to be of another version, even if its Node does not say so yet.
    pub kubelet_was_replaced: bool,
    /// Set by a roll, which upgrades every API server before the add-ons and need not look at mirror pods for that.
    pub api_servers_are_upgraded: bool,
    /// Set for a roll's job that leaves out preflight only because it is not the node's first job.
    pub was_checked_earlier: bool,
}

impl Request {
    pub const DEFAULT_KEEP_BACKUPS: u16 = 3;

    /// Whether the operator has skipped preflight, so that what fails just before the changes is only a warning.
    pub fn waives_preflight(&self) -> bool {
        self.selection.skipped.contains(&"preflight".into()) && !self.was_checked_earlier
    }

    /// A request with the settings of the command's section in the `--config` file, and no flags yet.
    pub fn from_file(command: Command, file: ConfigFile) -> Self {
        let section = file.section(command.section_name());
        let ignored = [section.ignore_preflight_errors, file.init.node_registration.ignore_preflight_errors.clone()];
        Self {
            command,
            print_config: section.print_config.unwrap_or(false),
            allow: Allowances {
                force: command == Command::Apply && section.force_upgrade.unwrap_or(false),
                experimental: section.allow_experimental_upgrades.unwrap_or(false),
                release_candidates: section.allow_rc_upgrades.unwrap_or(false),
                pulling: section.image_pull_policy != Some(PullPolicy::Never),
            },
            ignored_checks: ignored.concat().iter().map(|name| name.trim().to_owned()).collect(),
            certificate_renewal: section.certificate_renewal.unwrap_or(true),
            etcd_upgrade: section.etcd_upgrade.unwrap_or(true),
            backup_folder: paths::BACKUPS.into(),
            keep_backups: Self::DEFAULT_KEEP_BACKUPS.into(),
            pull_policy: section.image_pull_policy.unwrap_or_default(),
            parallel_pulls: if section.image_pull_serial == Some(true) { 1 } else { 8 },
            file,
            ..Self::default()
        }
    }

    pub fn section(&self) -> Section {
        self.file.section(self.command.section_name())
    }

    /// The patches folder that the `--config` file names.
    pub fn configured_patch_folder(&self) -> Option<PathBuf> {
        let folders = [self.section().patches.directory, self.file.init.patches.directory.clone()];
        folders.into_iter().find(|folder| !folder.is_empty()).map(PathBuf::from)
    }

    /// Whether RBAC objects are planned. `upgrade plan` shows no steps, so it saves the many reads that they need.
    pub fn plans_grants(&self) -> bool {
        self.command != Command::Plan
    }

    /// The releases that a control plane goes through, of which the last is `destination`.
    pub fn hops(&self, running: &Version, destination: &Version) -> Vec<Version> {
        let chosen = |hop: Version| self.via.iter().find(|via| via.minor() == hop.minor()).cloned().unwrap_or(hop);
        skew::path(running, destination).into_iter().map(chosen).collect()
    }

    /// Whether the steps may include a stand-in API server. `upgrade plan` and `upgrade diff` show no steps.
    pub fn may_use_stand_in(&self) -> bool {
        self.stand_in != Some(false) && !matches!(self.command, Command::Plan | Command::Diff)
    }

    pub fn accepts(&self, signal: &str) -> bool {
        self.accepted_unhealthy.iter().any(|name| name.trim().eq_ignore_ascii_case(signal))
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

    /// Whether a phase is planned. `phase preflight` plans every phase and runs none, since the checks need the plan.
    pub fn plans(&self, name: &str) -> bool {
        self.runs(name) || self.is_preflight_only()
    }

    pub fn is_preflight_only(&self) -> bool {
        self.only.as_deref() == Some("preflight")
    }
}
