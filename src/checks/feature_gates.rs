//! Checks for feature gates that are removed, locked to the opposite value, or on without a gate that they need. Each
//! makes a component exit at startup.

use super::settings::{self, Source};
use super::{CheckContext, Findings};
use crate::kubeadm::gate_dependencies;
use crate::kubeadm::rejections::{GATES, gate_setting};
use crate::kubeadm::removals::{self, Setting};
use crate::model::Version;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let (version, sources) = (&context.destination.version, settings::sources(context));
    for source in &sources {
        for (name, is_on) in source.entries(GATES).map(gate_setting) {
            if Setting::Gate.is_rejected(name, version) {
                let message = source.lacks(version, &format!("feature gate {name}"));
                findings.add(source.severity, message, source.fix(Setting::Gate, name, version));
            } else if removals::locked_gate(name, version) == Some(!is_on) {
                let message = source.locks(version, name, is_on);
                findings.add(
                    source.severity,
                    message,
                    "remove it there, once your workloads work with the locked value",
                );
            }
        }
        check_dependencies(source, &sources, version, findings);
    }
}

/// A broken dependency is blamed on the place that turns the needed gate off, or else on the one that sets the other.
fn check_dependencies(source: &Source, all: &[Source], version: &Version, findings: &mut Findings) {
    let together = all.iter().filter(|other| source.goes_with(other));
    let set = together.flat_map(|other| other.entries(GATES)).map(gate_setting).collect();
    for (dependent, needed) in gate_dependencies::broken(&set, version) {
        let culprit = gate_dependencies::causes(dependent, needed).into_iter().find(|name| set.contains_key(name));
        if source.entries(GATES).any(|entry| Some(gate_setting(entry).0) == culprit) {
            let message = source.breaks_dependency(version, dependent, needed);
            findings.add(source.severity, message, settings::dependency_fix(dependent, needed));
        }
    }
}
