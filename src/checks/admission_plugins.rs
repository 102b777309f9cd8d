//! Checks for admission plugins that the target does not have. The API server exits at startup on an unknown plugin.

use super::{CheckContext, Findings, settings};
use crate::kubeadm::removals::Setting;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let version = &context.destination.version;
    for source in settings::sources(context) {
        let flags = ["enable-admission-plugins", "disable-admission-plugins", "admission-control"];
        let named = flags.into_iter().flat_map(|flag| source.entries(flag));
        for name in named.filter(|name| Setting::AdmissionPlugin.is_rejected(name, version)) {
            let message =
                format!("kube-apiserver {version} has no admission plugin {name}, which is named in {}", source.place);
            findings.add(source.severity, message, source.fix(Setting::AdmissionPlugin, name, version));
        }
    }
}
