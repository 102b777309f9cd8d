//! Named checks, one in each file. Each is a pure function of the facts and of the steps that are planned.

mod addon_pods;
mod admission_plugins;
mod admission_webhooks;
mod advertise_address;
pub mod api_access;
mod api_server_probes;
mod certificate_expiry;
pub mod certificate_mounts;
mod clock;
mod component_files;
mod component_flags;
mod container_runtime;
mod context;
mod control_plane_health;
mod control_plane_nodes;
mod custom_images;
mod disk_space;
mod disruption_budgets;
pub mod etcd_data;
mod etcd_flags;
mod etcd_health;
mod etcd_upgrade_path;
mod feature_gates;
mod git_repo_volumes;
mod helm_charts;
mod host_ports;
pub mod image_pull;
mod kubelet_configuration;
mod kubelet_credential;
mod kubelet_skew;
mod machine_manager;
mod mirror_pods;
mod removed_apis;
pub mod settings;
mod static_pod_manifest;
mod static_pod_references;
mod system_verification;
pub mod unrollable_change;
mod version_skew;

use std::collections::HashSet;

use console::style;
use serde::{Deserialize, Serialize};

pub use self::context::{Allowances, CheckContext, Scope};
use crate::error::{Error, Result};
use crate::report;

pub const ADDON_PODS: &str = "AddonPods";
pub const ADMISSION_WEBHOOKS: &str = "AdmissionWebhooks";
const ADMISSION_PLUGINS: &str = "AdmissionPlugins";
const COMPONENT_FILES: &str = "ComponentFiles";
const ETCD_UPGRADE_PATH: &str = "EtcdUpgradePath";
const HOST_PORTS: &str = "HostPorts";
const KUBELET_CONFIGURATION: &str = "KubeletConfiguration";
pub const CERTIFICATE_EXPIRY: &str = "CertificateExpiry";
pub const COMPONENT_FLAGS: &str = "ComponentFlags";
pub const DISK_SPACE: &str = "DiskSpace";
pub const DISRUPTION_BUDGETS: &str = "DisruptionBudgets";
pub const FEATURE_GATES: &str = "FeatureGates";
pub const IMAGE_PULL: &str = "ImagePull";
pub const PRIVILEGED_USER: &str = "IsPrivilegedUser";
pub const TRIAL_START: &str = "TrialStart";
pub const LOCAL_EDITS: &str = "LocalEdits";

/// The checks of flags and feature gates, which the release's own binaries can judge too.
pub const SETTINGS: [&str; 2] = [COMPONENT_FLAGS, FEATURE_GATES];
/// The checks of whether a release starts with its settings and files.
pub const STARTUP: [&str; 5] =
    [COMPONENT_FLAGS, FEATURE_GATES, ADMISSION_PLUGINS, COMPONENT_FILES, KUBELET_CONFIGURATION];
/// The checks whose result for a later hop follows from the files that the hops before it will have written.
pub const PREDICTABLE: [&str; 8] = [
    COMPONENT_FLAGS,
    FEATURE_GATES,
    ADMISSION_PLUGINS,
    COMPONENT_FILES,
    ETCD_UPGRADE_PATH,
    HOST_PORTS,
    LOCAL_EDITS,
    crate::kubeadm::etcd_data::CHECK,
];

type Check = fn(&CheckContext, &mut Findings);

const CHECKS: &[(&str, Check)] = &[
    ("VersionSkew", version_skew::check),
    ("KubeletVersionSkew", kubelet_skew::check),
    ("ControlPlaneNodesReady", control_plane_nodes::check),
    ("ControlPlaneHealth", control_plane_health::check),
    ("StaticPodManifest", static_pod_manifest::check),
    ("StaticPodReferences", static_pod_references::check),
    ("EtcdHealth", etcd_health::check),
    (ETCD_UPGRADE_PATH, etcd_upgrade_path::check),
    (COMPONENT_FLAGS, component_flags::check),
    (COMPONENT_FILES, component_files::check),
    ("ApiServerProbes", api_server_probes::check),
    (HOST_PORTS, host_ports::check),
    (unrollable_change::CHECK, unrollable_change::check),
    ("CustomImages", custom_images::check),
    ("MachineManager", machine_manager::check),
    (FEATURE_GATES, feature_gates::check),
    (ADMISSION_PLUGINS, admission_plugins::check),
    ("RemovedAPIs", removed_apis::check),
    ("GitRepoVolumes", git_repo_volumes::check),
    ("HelmCharts", helm_charts::check),
    (ADMISSION_WEBHOOKS, admission_webhooks::check),
    (DISRUPTION_BUDGETS, disruption_budgets::check),
    (ADDON_PODS, addon_pods::check),
    ("MirrorPods", mirror_pods::check),
    ("SystemVerification", system_verification::check),
    ("ContainerRuntimeVersion", container_runtime::check),
    (IMAGE_PULL, image_pull::check),
    ("AdvertiseAddress", advertise_address::check),
    (DISK_SPACE, disk_space::check),
    ("Clock", clock::check),
    (CERTIFICATE_EXPIRY, certificate_expiry::check),
    ("CertificateMounts", certificate_mounts::check),
    ("KubeletCredential", kubelet_credential::check),
    (KUBELET_CONFIGURATION, kubelet_configuration::check),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Blocker,
    Warning,
    /// Worth knowing, though a stock cluster gets it too.
    Advice,
    /// The check could not be made from this place, or with these rights.
    Unchecked,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
}

impl Finding {
    pub fn blocker(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self { check: check.into(), severity: Severity::Blocker, message: message.to_string(), fix: fix.to_string() }
    }

    pub fn warning(check: &str, message: impl ToString, fix: impl ToString) -> Self {
        Self::blocker(check, message, fix).with_severity(Severity::Warning)
    }

    pub fn with_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    /// Makes a blocker a warning if its check is named. `all` does not count, since it may be left over from an
    /// upgrade's arguments.
    pub fn unless_ignored_by_name(self, ignored: &[String]) -> Self {
        let is_named = ignored.iter().any(|name| name.eq_ignore_ascii_case(&self.check));
        Self { severity: if is_named { self.severity.max(Severity::Warning) } else { self.severity }, ..self }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "[{}] {}", self.check, self.message)
    }
}

/// What one check has found.
pub struct Findings {
    check: &'static str,
    found: Vec<Finding>,
    messages: HashSet<String>,
}

impl Findings {
    fn add(&mut self, severity: Severity, message: impl ToString, fix: impl ToString) {
        let finding = Finding::blocker(self.check, message, fix).with_severity(severity);
        if self.messages.insert(finding.message.clone()) {
            self.found.push(finding);
        }
    }

    fn block(&mut self, message: impl ToString, fix: impl ToString) {
        self.add(Severity::Blocker, message, fix);
    }

    fn warn(&mut self, message: impl ToString, fix: impl ToString) {
        self.add(Severity::Warning, message, fix);
    }

    fn advise(&mut self, message: impl ToString, fix: impl ToString) {
        self.add(Severity::Advice, message, fix);
    }

    /// Says that the check could not be made. That is never the same as finding nothing.
    fn unchecked(&mut self, message: impl ToString, fix: impl ToString) {
        self.add(Severity::Unchecked, message, fix);
    }

    /// Returns the fact. If it could not be read, adds an `unchecked` finding and returns `None`.
    fn given<'a, T>(&mut self, fact: &'a crate::facts::Known<T>) -> Option<&'a T> {
        fact.as_ref()
            .inspect_err(|reason| self.unchecked(reason, "fix that, or use a kubeconfig with more rights"))
            .ok()
    }

    /// Returns what a scan of `subject` has found, and adds an `unchecked` finding for whatever it has not read.
    fn scanned<'a, T>(&mut self, scan: &'a Option<crate::facts::scan::Scan<T>>, subject: &str) -> &'a [T] {
        let Some(scan) = scan else {
            self.unchecked(format!("the {subject} were not read"), "plan on the cluster itself, or make a new capture");
            return &[];
        };
        for reason in &scan.unread {
            self.unchecked(reason, "fix that, or use a kubeconfig with more rights");
        }
        &scan.found
    }
}

pub fn names() -> impl Iterator<Item = &'static str> {
    CHECKS.iter().map(|(name, _)| *name).chain([PRIVILEGED_USER, TRIAL_START])
}

pub fn is_ignored(check: &str, ignored: &[String]) -> bool {
    ignored.iter().any(|name| name.eq_ignore_ascii_case(check) || name.eq_ignore_ascii_case("all"))
}

/// Every finding, blockers first. An ignored check's blockers become warnings.
pub fn run(context: &CheckContext, ignored: &[String]) -> Vec<Finding> {
    run_only(&Vec::from_iter(names()), context, ignored)
}

pub fn run_only(chosen: &[&str], context: &CheckContext, ignored: &[String]) -> Vec<Finding> {
    let mut all = Vec::new();
    for &(name, check) in CHECKS.iter().filter(|(name, _)| chosen.contains(name)) {
        let mut findings = Findings { check: name, found: Vec::new(), messages: HashSet::new() };
        check(context, &mut findings);
        for mut finding in findings.found {
            if is_ignored(name, ignored) {
                finding.severity = finding.severity.max(Severity::Warning);
            }
            all.push(finding);
        }
    }
    all.sort_by_key(|finding| finding.severity);
    all
}

/// Prints a finding that does not stop the run.
pub fn mention(finding: &Finding) {
    match finding.severity {
        Severity::Blocker => {}
        Severity::Warning => report::warn(format!("{finding}\n  fix: {}", finding.fix)),
        Severity::Advice => report::tell(style("note:"), format!("{finding}\n  fix: {}", finding.fix)),
        Severity::Unchecked => report::tell(style("not checked:"), finding),
    }
}

/// Prints the findings that do not stop the run, and refuses over those that do.
pub fn mention_and_enforce(findings: &[Finding]) -> Result<()> {
    findings.iter().for_each(mention);
    enforce(findings)
}

/// Refuses with every blocker and its fix.
pub fn enforce(findings: &[Finding]) -> Result<()> {
    let blockers: Vec<_> = findings.iter().filter(|finding| finding.severity == Severity::Blocker).collect();
    if blockers.is_empty() {
        return Ok(());
    }
    let lines: String = blockers.iter().map(|blocker| format!("\n  {blocker}\n    fix: {}", blocker.fix)).collect();
    let mut ignorable: Vec<_> = blockers
        .iter()
        .map(|blocker| blocker.check.as_str())
        .filter(|name| names().any(|known| known == *name))
        .collect();
    ignorable.dedup();
    let or_ignore = if ignorable.is_empty() {
        String::new()
    } else {
        format!(", or accept the risk with --ignore-preflight-errors={}", ignorable.join(","))
    };
    Err(Error::refused(format!("{} in the way; nothing was changed{lines}", report::count(blockers.len(), "blocker")))
        .hint(format!("apply the fixes above{or_ignore}")))
}

#[cfg(test)]
#[test]
fn every_check_is_in_the_manual() {
    let manual = include_str!("../../docs/checks.md");
    for name in names().chain([LOCAL_EDITS, crate::kubeadm::etcd_data::CHECK]) {
        assert!(manual.contains(&format!("| `{name}` |")), "{name}");
    }
}
