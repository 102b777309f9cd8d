//! Checks for flags that the target does not have. A component exits at startup on an unknown flag.

use super::{CheckContext, Findings, Severity, settings};
use crate::kubeadm::removals::{self, Setting};
use crate::model::Component;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let version = &context.destination.version;
    for source in settings::sources(context) {
        let setting = Setting::Flag { component: source.component };
        for (name, _) in source.flags.iter().filter(|(name, _)| setting.is_rejected(name, version)) {
            let message =
                format!("{} {version} has no flag --{name}, which is set in {}", source.component, source.place);
            findings.add(source.severity, message, source.fix(setting, name, version));
        }
    }
    if let Some(etcd) = context.manifest(Component::Etcd).filter(|_| context.swaps(Component::Etcd))
        && let Some(version) = etcd.version()
    {
        for (name, _) in etcd.flags().iter().filter(|(name, _)| removals::etcd_rejects(name, version.series())) {
            let fix = "remove it from etcd's manifest and extraArgs; most --experimental-* flags just drop the prefix";
            findings.block(format!("etcd {version} has no flag --{name}"), fix);
        }
    }
    if removals::is_partial(version) {
        let message = format!("the list of flags, gates and plugins that {version} rejects is partial");
        findings.add(Severity::Unchecked, message, "compare your settings with that release's notes");
    }
}
