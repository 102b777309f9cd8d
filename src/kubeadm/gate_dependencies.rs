//! From 1.35 a feature gate can need others, and a component exits if it is on while one of those is off.

use std::collections::{BTreeMap, BTreeSet};

use super::removals::{self, GateSpec, Setting};
use crate::model::Version;

/// Returns each gate that is on, with a gate that it needs and that is off. `set` is what the component is given.
pub fn broken(set: &BTreeMap<&str, bool>, version: &Version) -> Vec<(&'static str, &'static str)> {
    let Some(gates) = removals::gate_dependencies(version).filter(|_| !set.is_empty()) else { return Vec::new() };
    // A gate that has been removed is neither on nor off.
    let is_on = |name: &str| {
        let GateSpec { stage, default, .. } = gates.get(name).filter(|_| !Setting::Gate.is_rejected(name, version))?;
        let whole_stage = match stage.as_str() {
            "ALPHA" => set.get("AllAlpha"),
            "BETA" => set.get("AllBeta"),
            _ => None,
        };
        Some(removals::locked_gate(name, version).unwrap_or(*set.get(name).or(whole_stage).unwrap_or(default)))
    };
    let pairs = gates.iter().flat_map(|(name, gate)| gate.needs.iter().map(move |needed| (&**name, &**needed)));
    pairs.filter(|(name, needed)| is_on(name) == Some(true) && is_on(needed) == Some(false)).collect()
}

/// The settings that can cause a broken dependency, from the most likely.
pub fn causes<'a>(dependent: &'a str, needed: &'a str) -> [&'a str; 4] {
    [needed, dependent, "AllBeta", "AllAlpha"]
}

/// The gates that must be turned off along with this one.
pub fn dependents(needed: &str, version: &Version) -> BTreeSet<&'static str> {
    let gates = removals::gate_dependencies(version).into_iter().flatten();
    let direct = gates.filter(|(_, gate)| gate.needs.iter().any(|name| name == needed)).map(|(name, _)| name.as_str());
    let direct = direct.filter(|name| !Setting::Gate.is_rejected(name, version));
    direct.flat_map(|name| dependents(name, version).into_iter().chain([name])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The gates that kept a real binary of each minor from starting when they were turned off alone.
    #[test]
    fn a_gate_that_others_need_cannot_be_turned_off_alone() {
        let in_1_36 = "APIServerIdentity AtomicFIFO ContainerRestartRules DRAResourceClaimDeviceStatus \
            GracefulNodeShutdown MatchLabelKeysInPodTopologySpread NodeDeclaredFeatures PodLevelResources ResourceHealthStatus";
        for (minor, fatal) in
            [(35, "GracefulNodeShutdown MatchLabelKeysInPodTopologySpread UserNamespacesSupport"), (36, in_1_36)]
        {
            let version = Version::kubernetes(minor, 0);
            let names = removals::gate_dependencies(&version).unwrap().keys().map(String::as_str);
            let found: Vec<_> = names.filter(|name| !broken(&[(*name, false)].into(), &version).is_empty()).collect();
            assert_eq!(found.join(" "), fatal);
            for name in found {
                let set = dependents(name, &version).into_iter().chain([name]).map(|name| (name, false)).collect();
                assert_eq!(broken(&set, &version), [], "{name}");
            }
        }
        assert_eq!(broken(&[("GracefulNodeShutdown", false)].into(), &Version::kubernetes(34, 3)), []);
    }

    #[test]
    fn a_whole_stage_counts_for_the_gates_that_are_not_named() {
        let (version, dependent) = (Version::kubernetes(35, 6), "GracefulNodeShutdownBasedOnPodPriority");
        assert_eq!(broken(&[("AllBeta", false)].into(), &version), []);
        let set = [("AllBeta", false), (dependent, true)].into();
        assert_eq!(broken(&set, &version), [(dependent, "GracefulNodeShutdown")]);
    }
}
