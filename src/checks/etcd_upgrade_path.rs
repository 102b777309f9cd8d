//! Checks etcd's own rules for a minor version upgrade, against the versions that the members report.

use super::{CheckContext, Findings};
use crate::model::{Component, Version};
use crate::report::some_of;

/// The oldest version that can safely be upgraded to 3.6. In older ones, a promoted learner can revert to a learner,
/// and etcd 3.6 then does not start.
const FIRST_SAFE_FOR_3_6: (u64, u64, u64) = (3, 5, 20);
/// The patch versions that etcd's upgrade guide recommends before the next minor. No kubeadm installs them by default.
const ADVISED: [(u64, u64, u64); 2] = [(3, 5, 32), (3, 6, 11)];

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node().filter(|_| context.swaps(Component::Etcd)) else { return };
    let next = context.manifest(Component::Etcd).and_then(|etcd| etcd.version());
    let members = node.etcd.iter().flat_map(|etcd| etcd.members.iter().flatten());
    let reported: Vec<(&str, &Version)> =
        members.filter_map(|one| Some((one.name.as_str(), &one.status.as_ref().ok()?.version))).collect();
    let Some(next) = next.filter(|_| !reported.is_empty()) else {
        return findings.unchecked("etcd's present or next version is unknown", "check that no etcd minor is skipped");
    };
    let Some(oldest) =
        reported.iter().map(|(_, version)| *version).min().filter(|oldest| oldest.series() < next.series())
    else {
        return;
    };
    let pin = |(major, minor, patch)| {
        format!(
            "first pin etcd.local.imageTag to {major}.{minor}.{patch}-0 or later and upgrade each control plane to it"
        )
    };
    let below: Vec<_> = reported.iter().filter(|(_, version)| version.numbers() < FIRST_SAFE_FOR_3_6).collect();
    if next.minor() > oldest.minor() + 1 {
        findings.block(
            format!("etcd cannot skip a minor version, from {oldest} to {next}"),
            pin((3, oldest.minor() + 1, 0)),
        );
    } else if next.series() == (3, 6) && reported.len() > 1 && !below.is_empty() {
        let members = some_of(below.iter().map(|(name, version)| format!("{name} ({version})")));
        findings
            .block(format!("etcd 3.6 may not start after a version below 3.5.20: {members}"), pin(FIRST_SAFE_FOR_3_6));
    } else if let Some(advised) =
        ADVISED.iter().find(|advised| advised.1 + 1 == next.minor() && oldest.numbers() < **advised)
    {
        let tagged = node.manifest(Component::Etcd).ok().and_then(|etcd| etcd.version());
        let tag = tagged
            .filter(|tag| tag.numbers() != oldest.numbers())
            .map(|tag| format!(" (its tag says {tag})"))
            .unwrap_or_default();
        let (major, minor, patch) = advised;
        findings.advise(
            format!(
                "etcd's guide advises v{major}.{minor}.{patch} or later before {major}.{}; it runs {oldest}{tag}",
                next.minor()
            ),
            format!("none is needed; to follow the guide, {}", pin(*advised)),
        );
    }
}
