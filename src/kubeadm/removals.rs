//! What a release no longer accepts: API versions, flags, feature gates and admission plugins.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{LazyLock, OnceLock};

use serde::Deserialize;

use crate::model::Version;
use crate::yaml;

#[derive(Deserialize)]
struct Removals {
    flags: BTreeMap<u64, BTreeMap<String, BTreeSet<String>>>,
    gates: BTreeMap<u64, BTreeSet<String>>,
    #[serde(rename = "lockedGates")]
    locked_gates: BTreeMap<u64, BTreeMap<String, bool>>,
    #[serde(rename = "unregisteredApis")]
    unregistered_apis: BTreeMap<u64, BTreeSet<String>>,
    apis: Vec<RemovedApi>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RemovedApi {
    pub minor: u64,
    pub api_version: String,
    pub successor: Option<String>,
    pub kinds: BTreeMap<String, String>,
}

/// What the real binaries of one release accept, as recorded by `scripts/record-settings`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Accepted {
    version: Version,
    flags: BTreeMap<String, BTreeSet<String>>,
    gates: BTreeSet<String>,
    locked_gates: BTreeMap<String, bool>,
    /// Each gate that needs another, or that another needs.
    #[serde(default)]
    gate_dependencies: BTreeMap<String, GateSpec>,
    admission_plugins: BTreeSet<String>,
    kubelet_fields: BTreeSet<String>,
    /// The group versions of earlier releases that `--runtime-config` may not name.
    unregistered_apis: BTreeSet<String>,
}

#[derive(Deserialize)]
pub struct GateSpec {
    pub stage: String,
    pub default: bool,
    #[serde(default)]
    pub needs: Vec<String>,
}

const RECORDED: [(u64, &str); 7] = [
    (30, include_str!("accepted/v1.30.yaml")),
    (31, include_str!("accepted/v1.31.yaml")),
    (32, include_str!("accepted/v1.32.yaml")),
    (33, include_str!("accepted/v1.33.yaml")),
    (34, include_str!("accepted/v1.34.yaml")),
    (35, include_str!("accepted/v1.35.yaml")),
    (36, include_str!("accepted/v1.36.yaml")),
];

static REMOVALS: LazyLock<Removals> = LazyLock::new(|| yaml::embedded(include_str!("removals.yaml")));

fn recorded(minor: u64) -> Option<&'static Accepted> {
    static PARSED: [OnceLock<Accepted>; RECORDED.len()] = [const { OnceLock::new() }; RECORDED.len()];
    let index = RECORDED.iter().position(|(known, _)| *known == minor)?;
    Some(PARSED[index].get_or_init(|| yaml::embedded(RECORDED[index].1)))
}

pub fn apis() -> impl Iterator<Item = &'static RemovedApi> {
    REMOVALS.apis.iter()
}

#[derive(Clone, Copy)]
pub enum Setting<'a> {
    Flag { component: &'a str },
    Gate,
    AdmissionPlugin,
    KubeletField,
}

impl Setting<'_> {
    fn names(self, list: &'static Accepted) -> Box<dyn Iterator<Item = &'static String>> {
        match self {
            Self::Flag { component } => Box::new(list.flags.get(component).into_iter().flatten()),
            Self::Gate => Box::new(list.gates.iter().chain(list.locked_gates.keys())),
            Self::AdmissionPlugin => Box::new(list.admission_plugins.iter()),
            Self::KubeletField => Box::new(list.kubelet_fields.iter()),
        }
    }

    /// Whether `version` rejects a setting of this name. Without a recorded list, only known removals count.
    pub fn is_rejected(self, name: &str, version: &Version) -> bool {
        let listed = |minor| recorded(minor).is_some_and(|list| self.names(list).any(|known| known == name));
        let minor = version.minor();
        if let Some(list) = recorded(minor) {
            // A patch newer than the recorded one may have a setting backported from the next minor.
            return !(listed(minor) || (version.patch() > list.version.patch() && listed(minor + 1)));
        }
        let announced = match self {
            Self::Flag { component } => REMOVALS
                .flags
                .range(..=minor)
                .any(|(_, gone)| gone.get(component).is_some_and(|gone| gone.contains(name))),
            Self::Gate => REMOVALS.gates.range(..=minor).any(|(_, gone)| gone.contains(name)),
            _ => false,
        };
        let [earlier @ .., (newest, _)] = RECORDED;
        announced || (minor > newest && !listed(newest) && earlier.iter().any(|(minor, _)| listed(*minor)))
    }

    /// The accepted name that this one is most likely a misspelling of.
    pub fn nearest(self, name: &str, version: &Version) -> Option<&'static str> {
        super::decode::nearest(name, self.names(recorded(version.minor())?).map(String::as_str))
    }
}

/// Returns the value that a feature gate is locked to, or `None` if it is not locked.
pub fn locked_gate(name: &str, version: &Version) -> Option<bool> {
    let [.., (newest, _)] = RECORDED;
    let announced = REMOVALS.locked_gates.range(..=version.minor()).rev().find_map(|(_, gates)| gates.get(name));
    announced.or_else(|| recorded(version.minor().min(newest))?.locked_gates.get(name)).copied()
}

/// The dependencies between this release's feature gates, or between those of the newest recorded one.
pub fn gate_dependencies(version: &Version) -> Option<&'static BTreeMap<String, GateSpec>> {
    let [.., (newest, _)] = RECORDED;
    Some(&recorded(version.minor().min(newest))?.gate_dependencies)
}

/// Whether the API server exits if `--runtime-config` names this group version, to turn it on or off.
pub fn is_unregistered(group_version: &str, version: &Version) -> bool {
    let [.., (newest, _)] = RECORDED;
    recorded(version.minor().min(newest)).is_some_and(|list| list.unregistered_apis.contains(group_version))
        || REMOVALS.unregistered_apis.range(..=version.minor()).any(|(_, gone)| gone.contains(group_version))
}

/// Whether this release has no recorded list of accepted settings, so that only announced removals are known.
pub fn is_partial(version: &Version) -> bool {
    recorded(version.minor()).is_none()
}

/// Whether this etcd minor rejects the flag. Only the removals that etcd has announced are known.
pub fn etcd_rejects(flag: &str, series: (u64, u64)) -> bool {
    let gone_in_3_6 = ["enable-v2", "experimental-enable-v2v3"].contains(&flag) || flag.starts_with("proxy");
    let new_in_3_6 = ["feature-gates", "watch-progress-notify-interval"].contains(&flag);
    (if series >= (3, 6) { gone_in_3_6 } else { new_in_3_6 }) || (series >= (3, 7) && flag.starts_with("experimental-"))
}

/// The feature gate that replaces an experimental flag in etcd 3.6.
pub fn etcd_gate_for(flag: &str) -> Option<&'static str> {
    Some(match flag.strip_prefix("experimental-")? {
        "compact-hash-check-enabled" => "CompactHashCheck",
        "enable-lease-checkpoint" => "LeaseCheckpoint",
        "enable-lease-checkpoint-persist" => "LeaseCheckpointPersist",
        "initial-corrupt-check" => "InitialCorruptCheck",
        "stop-grpc-service-on-defrag" => "StopGRPCServiceOnDefrag",
        "txn-mode-write-with-shared-buffer" => "TxnModeWriteWithSharedBuffer",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_rejected_from_the_minor_that_removed_it() {
        for (setting, name, last) in [
            (Setting::Gate, "PodDisruptionConditions", 33),
            (Setting::Gate, "SizeMemoryBackedVolumes", 34),
            (Setting::Flag { component: "kube-apiserver" }, "cloud-provider", 32),
            (Setting::Flag { component: "kubelet" }, "pod-infra-container-image", 34),
            (Setting::AdmissionPlugin, "PersistentVolumeLabel", 30),
        ] {
            for minor in last..=37 {
                assert_eq!(
                    setting.is_rejected(name, &Version::kubernetes(minor, 0)),
                    minor > last,
                    "{name} in 1.{minor}"
                );
            }
        }
    }

    #[test]
    fn an_unknown_name_passes_only_where_the_list_is_partial() {
        assert!(Setting::Gate.is_rejected("Newfangled", &Version::kubernetes(34, 3)));
        assert!(!Setting::Gate.is_rejected("Newfangled", &Version::kubernetes(37, 0)));
    }
}
