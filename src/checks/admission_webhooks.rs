//! Predicts which webhooks and policies stand before the planned writes. A real run also tries each write.

use serde_json::Value;

use super::{CheckContext, Findings, Severity};
use crate::facts::AdmissionHook;
use crate::model::json::JsonExt;
use crate::model::{ObjectRef, Step, selector};
use crate::report::some_of;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(admission_hooks) = context.cluster().and_then(|cluster| findings.given(&cluster.admission)) else {
        return;
    };
    for gatekeeper in admission_hooks {
        let objects: Vec<_> = context.steps.iter().filter_map(|step| judged(context, gatekeeper, step)).collect();
        let (name, is_certain) = (&gatekeeper.name, gatekeeper.scope.items("/matchConditions").is_empty());
        match &gatekeeper.dead_service {
            _ if objects.is_empty() => {}
            Some(service) if is_certain => findings.block(
                format!("{name} would refuse {}: its Service {service} has no ready pod", some_of(objects)),
                "bring the webhook back, or exempt kube-system from it",
            ),
            _ if context.is_preview => findings.add(
                Severity::Unchecked,
                format!("{name} will judge {}", some_of(objects)),
                "none: a real run tries each write before its first change",
            ),
            _ => {}
        }
    }
}

fn judged<'a>(context: &CheckContext, gatekeeper: &AdmissionHook, step: &'a Step) -> Option<&'a ObjectRef> {
    let Step::PutObject { object, before, after } = step else { return None };
    let group = object.api_version.split_once('/').map_or("", |(group, _)| group);
    let (resource, operation) =
        (format!("{}s", object.kind.to_lowercase()), if before.is_some() { "UPDATE" } else { "CREATE" });
    let covers = |rule: &Value| {
        let lists = |list: &str, wanted: &str| {
            rule[list].items("").iter().any(|item| [wanted, "*", "*/*"].contains(&item.text("")))
        };
        lists("apiGroups", group) && lists("resources", &resource) && lists("operations", operation)
    };
    let namespace = context.facts.object(&ObjectRef::namespace(&object.namespace));
    let scope = &gatekeeper.scope;
    let is_judged = scope.items("/rules").iter().any(covers)
        && selector::matches(&scope["objectSelector"], &after["metadata"]["labels"])
        && namespace
            .is_none_or(|namespace| selector::matches(&scope["namespaceSelector"], &namespace["metadata"]["labels"]));
    is_judged.then_some(object)
}
