//! Checks for clients, Helm releases and objects that still use an API version that the target does not serve.

use std::collections::BTreeMap;

use super::{CheckContext, Findings};
use crate::facts::usage::Trace;
use crate::report::some_of;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(cluster) = context.cluster() else { return };
    let crossed = context.running.minor() + 1..=context.destination.version.minor();
    let mut places: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    for found in cluster.api_uses.iter().filter(|found| crossed.contains(&found.removed_in)) {
        places.entry((found.trace, &found.api, found.removed_in)).or_default().push(&found.place);
    }
    for ((trace, api, minor), places) in places {
        let (gone, places) = (format!("1.{minor} removes {api}"), some_of(places));
        match trace {
            Trace::Call => findings.block(
                format!("{gone}, which a client has called on {places}"),
                "find the client in the audit log (k8s.io/removed-release) and update it; \
                 the call is reported until that API server restarts",
            ),
            Trace::Helm => findings.block(
                format!("{gone}, which the Helm release {places} uses"),
                "upgrade that release first: Helm cannot upgrade it once the API is removed",
            ),
            Trace::Write => findings
                .warn(format!("{gone}, through which {places} was written"), "update its manifest and apply it again"),
        }
    }
    if !context.destination.is_in_tables() && !crossed.is_empty() {
        findings.unchecked(
            format!(
                "the APIs that {} removes are known only from the API servers' metrics",
                context.destination.version
            ),
            "compare your Helm releases and manifests with that release's notes",
        );
    }
    for reason in cluster.api_uses_unread.iter().filter(|_| !crossed.is_empty()) {
        findings.unchecked(reason, "run this on a control plane, with admin.conf");
    }
}
