//! Semantic comparison of documents: absent, null, empty and defaulted values are equal wherever Kubernetes treats them
//! so.

use serde_json::{Value, json};

use super::shape::{Shape, flag_values};
use super::{go_duration, quantity};
use crate::model::json::JsonExt;

/// A value's position in a document: its field name and its parent's. List items have the position of their list.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place<'a> {
    pub parent: &'a str,
    pub field: &'a str,
}

impl<'a> Place<'a> {
    pub fn child(self, shape: Shape, name: &'a str) -> Self {
        match shape {
            Shape::Keyed(_) => self,
            _ => Self { parent: self.field, field: name },
        }
    }

    /// Whether this is an entry of a map with user-defined keys, such as labels. There, an empty value counts as set
    /// and no key has a special meaning.
    fn is_free_form(self) -> bool {
        matches!(self.parent, "labels" | "annotations" | "matchLabels" | "nodeSelector" | "data")
    }

    /// Whether an empty value here differs from an absent one, as with `emptyDir: {}` or `namespaceSelector: {}`.
    fn keeps_empty(self) -> bool {
        self.is_free_form()
            || self.parent == "volumes" && self.field != "name"
            || matches!(
                self.field,
                "labelSelector" | "namespaceSelector" | "resolvConf" | "evictionHard" | "enforceNodeAllocatable"
            )
    }

    fn default_value(self) -> Option<Value> {
        let probe = self.parent.ends_with("Probe");
        Some(match (self.parent, self.field) {
            ("spec", "dnsPolicy") => json!("ClusterFirst"),
            ("spec", "schedulerName") => json!("default-scheduler"),
            ("spec", "restartPolicy") => json!("Always"),
            ("spec", "preemptionPolicy") => json!("PreemptLowerPriority"),
            ("spec", "terminationGracePeriodSeconds") => json!(30),
            ("spec", "revisionHistoryLimit") => json!(10),
            ("spec", "progressDeadlineSeconds") => json!(600),
            ("spec", "enableServiceLinks") => json!(true),
            ("containers" | "initContainers", "terminationMessagePath") => json!("/dev/termination-log"),
            ("containers" | "initContainers", "terminationMessagePolicy") => json!("File"),
            ("httpGet", "scheme") => json!("HTTP"),
            ("ports", "protocol") => json!("TCP"),
            ("volumeMounts", "mountPropagation") => json!("None"),
            ("configMap" | "secret" | "projected" | "downwardAPI", "defaultMode") => json!(0o644),
            ("fieldRef", "apiVersion") => json!("v1"),
            (_, "timeoutSeconds" | "successThreshold") if probe => json!(1),
            (_, "periodSeconds") if probe => json!(10),
            (_, "failureThreshold") if probe => json!(3),
            (_, "initialDelaySeconds") if probe => json!(0),
            ("spec", "minReadySeconds") | ("logging", "flushFrequency" | "verbosity") => json!(0),
            ("json" | "text", "infoBufferSize") => json!("0"),
            ("spec", "hostNetwork" | "hostPID" | "hostIPC" | "paused")
            | ("containers" | "initContainers", "stdin" | "tty")
            | ("volumeMounts" | "extraVolumes", "readOnly")
            | ("dns" | "proxy", "disabled") => json!(false),
            _ => return None,
        })
    }

    fn is_unset(self, value: &Value) -> bool {
        let empty = match value {
            Value::Null => return true,
            Value::String(text) => text.is_empty() || (text == "0s" && self.field != "value"),
            Value::Array(items) => items.is_empty(),
            Value::Object(members) => members.is_empty(),
            _ => false,
        };
        empty && !self.keeps_empty() || self.default_value().as_ref() == Some(value)
    }
}

/// Returns the document without null, empty and default values, wherever those are the same as an absent field.
pub fn tidy(document: &Value) -> Value {
    tidy_at(Place::default(), document)
}

fn tidy_at(place: Place, value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(|item| tidy_at(place, item)).collect(),
        Value::Object(members) => members
            .iter()
            .filter_map(|(name, member)| {
                let place = place.child(Shape::Mapping, name);
                let member = tidy_at(place, member);
                (!place.is_unset(&member)).then_some((name.as_str(), member))
            })
            .collect(),
        other => other.clone(),
    }
}

pub fn same(a: &Value, b: &Value) -> bool {
    same_at(Place::default(), a, b)
}

/// Whether two values at this position are semantically equal. Null stands for an absent value.
pub fn same_at(place: Place, a: &Value, b: &Value) -> bool {
    is_among(place, a, [b])
}

/// Whether a value is semantically equal to any of the others.
pub fn is_among<'a>(place: Place, value: &Value, others: impl IntoIterator<Item = &'a Value>) -> bool {
    let mut distinct = Vec::new();
    for other in others {
        if other == value {
            return true;
        }
        if !distinct.contains(&other) {
            distinct.push(other);
        }
    }
    let meaning = |value| match tidy_at(place, value) {
        unset if place.is_unset(&unset) => Value::Null,
        value => canonical_form(place, value),
    };
    let wanted = meaning(value);
    distinct.into_iter().any(|other| meaning(other) == wanted)
}

/// Converts a value to a canonical form for comparison. Flags and keyed lists become mappings, so that their order is
/// ignored, and quantities and durations are normalised.
fn canonical_form(place: Place, value: Value) -> Value {
    if place.is_free_form() {
        return value;
    }
    if let Some(shape) = Shape::of(place.field, &value) {
        let parts = match value {
            Value::Object(members) => members.into_iter().collect(),
            other => shape.split(&other),
        };
        let convert = |(name, part): (String, Value)| {
            let part = canonical_form(place.child(shape, &name), part);
            (name, part)
        };
        return parts.into_iter().map(convert).collect();
    }
    match value {
        Value::Array(words) if place.field.starts_with("--") => {
            flag_values(words.iter().map(|word| word.text(""))).into_iter().map(|(_, value)| value).collect()
        }
        Value::Array(items) => items.into_iter().map(|item| canonical_form(place, item)).collect(),
        _ if is_quantity(place) => {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            quantity::parse(&text).map_or(text, |(amount, _)| amount.to_string()).into()
        }
        Value::String(text) if place.field != "value" => {
            go_duration(&text).map_or(text, |span| span.to_string()).into()
        }
        _ => value,
    }
}

pub fn is_quantity(place: Place) -> bool {
    matches!(place.parent, "requests" | "limits") || place.field == "sizeLimit"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::yaml;

    fn compare(a: &str, b: &str) -> bool {
        same(&yaml::parse(a, "a").unwrap(), &yaml::parse(b, "b").unwrap())
    }

    #[test]
    fn equivalent_forms_of_a_pod_are_equal() {
        for (a, b) in [
            ("spec: {}", "spec: {dnsPolicy: ClusterFirst, securityContext: {}, tolerations: [], hostPID: false}"),
            ("metadata: {name: a}", "metadata: {name: a, creationTimestamp: null, labels: {}}\nstatus: {}"),
            ("requests: {cpu: 0.5, memory: 1Gi}", "requests: {cpu: 500m, memory: 1073741824}"),
            ("command: [x, --a=1, --b=true, --c_d=2]", "command: [x, --b, --c-d=2, --a, '1']"),
            ("env: [{name: a}, {name: b, value: x}]", "env: [{name: b, value: x}, {name: a, value: ''}]"),
            ("syncFrequency: 1m", "syncFrequency: 1m0s\nfileCheckFrequency: 0s"),
        ] {
            assert!(compare(a, b), "{a} and {b}");
        }
    }

    #[test]
    fn values_that_only_look_empty_differ() {
        for (a, b) in [
            ("volumes: [{name: a}]", "volumes: [{name: a, emptyDir: {}}]"),
            ("labels: {}", "labels: {role: ''}"),
            ("securityContext: {}", "securityContext: {runAsUser: 0}"),
            ("spec: {}", "spec: {automountServiceAccountToken: false}"),
            ("term: {}", "term: {namespaceSelector: {}}"),
            ("a: 1", "a: 1\nresolvConf: ''"),
            ("command: [x, --issuer=a, --issuer=b]", "command: [x, --issuer=b, --issuer=a]"),
            ("command: [x]", "command: [x, --prefix=]"),
            ("env: [{name: a, value: 1m}]", "env: [{name: a, value: 60s}]"),
            ("env: [{name: a, value: 0s}]", "env: [{name: a}]"),
        ] {
            assert!(!compare(a, b), "{a} and {b}");
        }
    }
}
