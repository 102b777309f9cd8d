//! Checks for flags, and pairs of them, on which the new etcd exits. Each may also be written as an `ETCD_` variable.

use std::collections::BTreeMap;

use super::{CheckContext, Findings};
use crate::kubeadm::removals;
use crate::model::Component;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(etcd) = context.manifest(Component::Etcd).filter(|_| context.swaps(Component::Etcd)) else { return };
    let Some(version) = etcd.version() else {
        return findings.unchecked(
            format!("etcd's flags: {} has no version in its tag", etcd.image()),
            "compare them with its own",
        );
    };
    let remove = "remove it from etcd's manifest and from etcd.local in the ClusterConfiguration";
    let mut flags = BTreeMap::from_iter(etcd.flags());
    // etcd only warns of a variable that it does not know.
    for name in flags.keys().filter(|name| removals::etcd_rejects(name, version.series())) {
        let fix = format!("{remove}; from 3.6, most --experimental-* flags just drop the prefix");
        findings.block(format!("etcd {version} has no flag --{name}"), fix);
    }
    for (name, value) in etcd.variable_flags() {
        if flags.insert(name.clone(), value).is_some() {
            findings.block(format!("etcd {version} exits if --{name} is set both as a flag and as a variable"), remove);
        }
    }
    let gates = flags.get("feature-gates").map_or("", String::as_str);
    for name in flags.keys().filter(|_| version.series() == (3, 6)) {
        let Some(successor) = name.strip_prefix("experimental-") else { continue };
        let other = match removals::etcd_gate_for(name) {
            Some(gate) if gates.split(',').any(|entry| entry.split('=').next().map(str::trim) == Some(gate)) => {
                format!("the feature gate {gate}")
            }
            _ if flags.contains_key(successor) => format!("--{successor}"),
            _ => continue,
        };
        findings
            .block(format!("etcd {version} exits if --{name} is set together with {other}, which replaces it"), remove);
    }
}
