//! Per-release facts, read from `releases.yaml`.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;
use serde_json::Value;

use super::generated::Generated;
use crate::error::{Error, Result};
use crate::model::Version;
use crate::yaml;

/// A change in kubeadm's behaviour. `releases.yaml` says in which release each one starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    TextLogOptions,
    AuthorizationConfigAlone,
    TimeoutForControlPlane,
    V1beta4,
    EtcdLivez,
    NarrowPkiMounts,
    SchedulerLivez,
    SortedEnv,
    CorednsCacheExclusions,
    CrashLoopBackOff,
    UpgradePhases,
    NamedProbePorts,
    NoCreationTimestamp,
    EtcdFeatureGates,
    NoPauseFlag,
    FailCgroupV1,
    RuntimeConfigCall,
    NoFlexVolume,
    ExtraArgsLast,
    ExplicitProxyMode,
    SelinuxMount,
    IpvsDeprecated,
    KubeletClientBinding,
    NoStaticPodReferences,
    CgroupV1MayBeRemoved,
}

pub const KUBELET_LOCAL_MODE: &str = "ControlPlaneKubeletLocalMode";
pub const NODE_LOCAL_CRI_SOCKET: &str = "NodeLocalCRISocket";

#[derive(Deserialize)]
struct Tables {
    minors: Vec<Minor>,
    changes: BTreeMap<Change, Since>,
    gates: BTreeMap<String, Gate>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Minor {
    minor: u64,
    newest_patch: u64,
    tried: bool,
    etcd: BTreeMap<u64, String>,
    coredns: BTreeMap<u64, String>,
    pause: String,
}

#[derive(Deserialize)]
struct Since {
    from: u64,
    #[serde(default)]
    backports: BTreeMap<u64, u64>,
}

#[derive(Deserialize)]
struct Gate {
    known: u64,
    default: u64,
    locked: u64,
}

static TABLES: LazyLock<Tables> = LazyLock::new(|| yaml::embedded(include_str!("releases.yaml")));

/// A Kubernetes version, and what the kubeadm of that version does.
#[derive(Clone, Debug)]
pub struct Release {
    pub version: Version,
    /// The tables of its minor, or of the closest one that is known.
    minor: &'static Minor,
    generated: Option<Arc<Generated>>,
}

impl Release {
    pub fn find(version: &Version) -> Option<Self> {
        Some(Self::nearest(version)).filter(Self::is_in_tables)
    }

    /// Returns this version with the tables of the closest known minor.
    pub fn nearest(version: &Version) -> Self {
        let closest = TABLES.minors.iter().min_by_key(|entry| entry.minor.abs_diff(version.minor()));
        Self { version: version.clone(), minor: closest.expect("the table is not empty"), generated: None }
    }

    /// Returns the release to upgrade to, or an error if it is too old. It may be newer than the tables.
    pub fn target(version: &Version) -> Result<Self> {
        if version.major() == 1 && version.minor() >= TABLES.minors[1].minor {
            return Ok(Self::nearest(version));
        }
        Err(unsupported(version).hint(match version.major() {
            1 => format!("upgrade to 1.{} with kubeadm, then continue with kubewinch", TABLES.minors[0].minor),
            _ => "check the version, or install a newer kubewinch".to_owned(),
        }))
    }

    /// Adds what this release's own kubeadm has generated, which then counts instead of the tables.
    pub fn with_generated(self, generated: Option<Arc<Generated>>) -> Self {
        Self { generated, ..self }
    }

    pub fn generated(&self) -> Option<&Generated> {
        self.generated.as_deref()
    }

    /// The RBAC objects of one phase, as this release's kubeadm generates them, or else as the tables have them.
    pub fn grants(&self, phase: &str, in_tables: Vec<Value>) -> Vec<Value> {
        self.generated().and_then(|generated| generated.grants(phase)).unwrap_or(in_tables)
    }

    /// Refuses a release that is not in the tables, unless its kubeadm has been asked.
    pub fn require_known(self) -> Result<Self> {
        if self.is_in_tables() || self.generated.is_some() {
            return Ok(self);
        }
        let hint = format!("install kubeadm {} or name it with --kubeadm; or else check the version", self.version);
        Err(unsupported(&self.version).hint(hint))
    }

    pub fn is_in_tables(&self) -> bool {
        self.version.series() == (1, self.minor.minor)
    }

    /// Says where the manifests, add-ons, images and defaults of this release come from.
    pub fn source(&self) -> String {
        let version = &self.version;
        match self.generated() {
            Some(Generated { kubeadm: Some(path), .. }) => format!("kubeadm {version} at {}", path.display()),
            Some(_) => format!("kubeadm {version}"),
            None if self.tried() => format!("the built-in tables for 1.{}", self.minor.minor),
            None => format!(
                "the built-in tables for 1.{}, which are untried; to plan from the release itself, install kubeadm {version}",
                self.minor.minor
            ),
        }
    }

    /// The newest known patch of every minor, oldest first.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        TABLES.minors.iter().map(|minor| Self::nearest(&Version::kubernetes(minor.minor, minor.newest_patch)))
    }

    pub fn newest() -> Self {
        Self::all().next_back().expect("the table is not empty")
    }

    /// Whether kubewinch's output for this minor has been compared with the real kubeadm's.
    pub fn tried(&self) -> bool {
        self.minor.tried && self.is_in_tables()
    }

    pub fn has(&self, change: Change) -> bool {
        let since = &TABLES.changes[&change];
        let backported = since.backports.get(&self.minor.minor).is_some_and(|first| self.patch() >= *first);
        self.minor.minor >= since.from || backported
    }

    /// Whether one of kubeadm's own feature gates is enabled; `None` if this release does not have the gate yet.
    pub fn gate(&self, name: &str, configured: &BTreeMap<String, bool>) -> Option<bool> {
        let (gate, minor) = (&TABLES.gates[name], self.minor.minor);
        let wanted = configured.get(name).copied().unwrap_or(minor >= gate.default);
        (minor >= gate.known).then_some(wanted || minor >= gate.locked)
    }

    /// The oldest release whose own etcd is of this minor or a later one.
    pub fn first_with_etcd(series: (u64, u64)) -> Option<Self> {
        Self::all().find(|release| release.etcd_series() >= Some(series))
    }

    pub fn etcd_series(&self) -> Option<(u64, u64)> {
        Some(Version::from_tag(self.etcd_tag())?.series())
    }

    pub fn etcd_tag(&self) -> &str {
        self.generated_tag("etcd").unwrap_or_else(|| self.for_patch(&self.minor.etcd))
    }

    pub fn coredns_tag(&self) -> &str {
        self.generated_tag("coredns").unwrap_or_else(|| self.for_patch(&self.minor.coredns))
    }

    pub fn pause_tag(&self) -> &str {
        self.generated_tag("pause").unwrap_or(&self.minor.pause)
    }

    fn generated_tag(&self, image: &str) -> Option<&str> {
        self.generated()?.tag(image)
    }

    /// The patch number to look up. A later minor has what the last patch of the last known minor has.
    fn patch(&self) -> u64 {
        if self.version.minor() > self.minor.minor { u64::MAX } else { self.version.patch() }
    }

    fn for_patch(&self, tags: &'static BTreeMap<u64, String>) -> &'static str {
        tags.range(..=self.patch()).next_back().expect("every map starts at patch 0").1
    }
}

fn unsupported(version: &Version) -> Error {
    let (first, last) = (TABLES.minors[1].minor, Release::newest().version.minor());
    Error::refused(format!(
        "{version} is not a release that this kubewinch can install: it knows 1.{first} to 1.{last}"
    ))
}

impl std::fmt::Display for Release {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}{}", self.version, if self.tried() { "" } else { " (untried)" })
    }
}

#[cfg(test)]
pub fn release(version: &str) -> Release {
    Release::find(&version.parse().unwrap()).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_minor_has_tags_from_its_first_patch() {
        for known in Release::all() {
            let first = release(&format!("1.{}.0", known.version.minor()));
            assert!(Version::from_tag(first.etcd_tag()).is_some() && Version::from_tag(first.coredns_tag()).is_some());
        }
    }

    #[test]
    fn a_later_patch_works_and_an_unknown_minor_is_refused_without_its_kubeadm() {
        assert_eq!(Release::target(&"1.34.99".parse().unwrap()).unwrap().etcd_tag(), "3.6.5-0");
        for version in ["1.29.4", "1.39.0", "2.34.0"] {
            let error = Release::target(&version.parse().unwrap()).and_then(Release::require_known).unwrap_err();
            assert!(error.cause.contains("1.30 to 1.38"), "{error}");
        }
    }

    #[test]
    fn an_unknown_minor_has_the_images_that_its_kubeadm_lists() {
        let generated = Generated { images: vec!["r:5000/etcd:3.9.1-0".into()], ..Generated::default() };
        let release = Release::target(&Version::kubernetes(60, 0)).unwrap().with_generated(Some(generated.into()));
        assert!(!release.tried());
        assert_eq!(release.require_known().unwrap().etcd_tag(), "3.9.1-0");
    }

    #[test]
    fn backports_start_at_their_patch() {
        let has = |version| release(version).has(Change::KubeletClientBinding);
        assert_eq!(["1.32.13", "1.34.7", "1.34.8", "1.37.0"].map(has), [false, false, true, true]);
    }

    #[test]
    fn a_gate_can_be_set_until_it_is_locked() {
        let off = BTreeMap::from([(NODE_LOCAL_CRI_SOCKET.to_owned(), false)]);
        let gate = |version, gates| release(version).gate(NODE_LOCAL_CRI_SOCKET, gates);
        let unset = BTreeMap::new();
        assert_eq!(
            [gate("1.31.0", &unset), gate("1.33.0", &unset), gate("1.34.0", &unset)],
            [None, Some(false), Some(true)]
        );
        assert_eq!([gate("1.35.0", &off), gate("1.36.0", &off)], [Some(false), Some(true)]);
    }
}
