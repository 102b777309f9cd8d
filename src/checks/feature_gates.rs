//! Checks for feature gates that are removed, or locked to the opposite value. Either makes a component exit at
//! startup.

use super::{CheckContext, Findings, settings};
use crate::kubeadm::kubelet_command::parse_bool;
use crate::kubeadm::removals::{self, Setting};

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let version = &context.destination.version;
    for source in settings::sources(context) {
        for entry in source.entries("feature-gates") {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            let name = name.trim().trim_start_matches("kube:");
            let is_on = parse_bool(value) == Some(true);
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
    }
}
