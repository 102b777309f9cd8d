//! The three-way merge that preserves local edits when a file or object is generated for a new release.

use std::collections::HashMap;

use serde_json::Value;

use super::meaning::{Place, is_among, same_at};
use super::probe_ports;
use super::shape::{Parts, Shape};

/// What to do when a local edit and the new configuration both change the same field (`--on-conflict`).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// Report a conflict, so that the run stops.
    #[default]
    Stop,
    KeepLocal,
    UseConfig,
    /// Drop every local edit, as kubeadm does.
    Reset,
}

/// The inputs of a merge, for a whole document or for one field of it. Null means that the field is absent.
#[derive(Clone, Debug, Default)]
pub struct Sides {
    /// The merge base: what was generated before. If `local` and `target` both differ from it, they conflict.
    pub base: Value,
    /// Other forms that an unedited document can have. A local value that matches one of them is not a local edit.
    pub stock: Vec<Value>,
    /// What is on the node or in the cluster now.
    pub local: Value,
    /// What is generated for the new release, with this run's patches applied.
    pub target: Value,
    /// `target` without this run's patches. A field that a patch changed overrides any local edit.
    pub unpatched: Value,
}

impl Sides {
    /// Creates merge inputs that hold only a target, with no patches.
    pub fn toward(target: Value) -> Self {
        Self { unpatched: target.clone(), target, ..Self::default() }
    }
}

/// A field in which the local document differs from what was generated.
#[derive(Clone, Debug, PartialEq)]
pub struct Edit {
    pub path: String,
    pub base: Value,
    pub local: Value,
    pub target: Value,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Kept,
    Dropped,
    Conflict,
}

pub struct Merged {
    pub document: Value,
    pub edits: Vec<Edit>,
}

pub fn merge(mut sides: Sides, policy: Policy) -> Merged {
    let renamed = probe_ports::named_as_in(&sides.base, &sides.unpatched);
    if renamed != sides.base {
        sides.stock.push(std::mem::replace(&mut sides.base, renamed));
    }
    let mut merger = Merger { policy, edits: Vec::new() };
    let document = merger.merge("", Place::default(), sides);
    Merged { document, edits: merger.edits }
}

/// Returns the candidate that differs from `local` in the fewest fields, which is its most likely merge base.
pub fn closest(candidates: &[Value], local: &Value) -> Value {
    let distance = |base: &&Value| {
        let sides = Sides { base: (*base).clone(), local: local.clone(), ..Sides::toward((*base).clone()) };
        merge(sides, Policy::Stop).edits.len()
    };
    candidates.iter().min_by_key(distance).cloned().unwrap_or_default()
}

struct Merger {
    policy: Policy,
    edits: Vec<Edit>,
}

impl Merger {
    fn merge(&mut self, path: &str, place: Place, sides: Sides) -> Value {
        let same = |a, b| same_at(place, a, b);
        let Sides { base, stock, local, target, unpatched } = &sides;
        if is_among(place, local, [target, base].into_iter().chain(stock)) {
            return sides.target;
        }
        if let Some(shape) = common_shape(place, &sides) {
            return self.merge_parts(path, place, shape, &sides);
        }
        let outcome = match self.policy {
            _ if !same(target, unpatched) => Outcome::Dropped,
            Policy::Reset => Outcome::Dropped,
            _ if same(target, base) => Outcome::Kept,
            // A probe has one handler. If the operator chose another, changes to the HTTP one do not concern it.
            _ if place.parent.ends_with("Probe") && place.field == "httpGet" && local.is_null() => Outcome::Kept,
            Policy::KeepLocal => Outcome::Kept,
            Policy::UseConfig => Outcome::Dropped,
            Policy::Stop => Outcome::Conflict,
        };
        let chosen = if outcome == Outcome::Dropped { target } else { local }.clone();
        let Sides { base, local, target, .. } = sides;
        self.edits.push(Edit { path: path.to_owned(), base, local, target, outcome });
        chosen
    }

    fn merge_parts(&mut self, path: &str, place: Place, shape: Shape, sides: &Sides) -> Value {
        let split = |value: &Value| if value.is_null() { Parts::new() } else { shape.split(value) };
        let by_name = |value: &Value| HashMap::<_, _>::from_iter(split(value));
        let [base, local, target, unpatched] =
            [&sides.base, &sides.local, &sides.target, &sides.unpatched].map(by_name);
        let stock: Vec<_> = sides.stock.iter().map(by_name).collect();
        let local_only = split(&sides.local).into_iter().filter(|(name, _)| !target.contains_key(name));
        let mut merged = Parts::new();
        for (name, _) in &split(&sides.target).into_iter().chain(local_only).collect::<Parts>() {
            let pick = |parts: &HashMap<String, Value>| parts.get(name).cloned().unwrap_or_default();
            let part = Sides {
                base: pick(&base),
                stock: stock.iter().map(pick).collect(),
                local: pick(&local),
                target: pick(&target),
                unpatched: pick(&unpatched),
            };
            let path = match shape {
                Shape::Keyed(_) => format!("{path}[{name}]"),
                Shape::Flags => format!("{path} {name}"),
                _ if path.is_empty() => name.clone(),
                _ => format!("{path}.{name}"),
            };
            match self.merge(&path, place.child(shape, name), part) {
                Value::Null => {}
                value => merged.push((name.clone(), value)),
            }
        }
        match shape.join(merged) {
            empty if same_at(place, &empty, &Value::Null) && sides.target.is_null() => Value::Null,
            joined => joined,
        }
    }
}

/// Returns the shape by which all sides can be split and merged part by part, or `None` to merge the value as a whole.
/// An absent list counts as empty. A mapping that one side lacks is not split, because it was added or removed as a
/// whole and a part of it may not be valid.
fn common_shape(place: Place, sides: &Sides) -> Option<Shape> {
    let present = [&sides.local, &sides.target, &sides.base].into_iter().filter(|side| !side.is_null());
    let mut shapes = present.map(|side| Shape::of(place.field, side));
    let shape = shapes.next()??;
    let is_collection =
        matches!(shape, Shape::Keyed(_) | Shape::Flags) || matches!(place.field, "labels" | "annotations");
    let both_have_it = !sides.local.is_null() && !sides.target.is_null();
    (shapes.all(|other| other == Some(shape)) && (is_collection || both_have_it)).then_some(shape)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn flags(base: &str, local: &str, target: &str, policy: Policy) -> (String, Vec<(String, Outcome)>) {
        let pod = |line: &str| json!({"command": line.split(' ').collect::<Vec<_>>()});
        let sides =
            Sides { base: pod(base), local: pod(local), target: pod(target), unpatched: pod(target), stock: vec![] };
        let merged = merge(sides, policy);
        let words: Vec<String> = serde_json::from_value(merged.document["command"].clone()).unwrap();
        (words.join(" "), merged.edits.into_iter().map(|edit| (edit.path, edit.outcome)).collect())
    }

    #[test]
    fn additions_changes_and_removals_are_carried_over() {
        let (line, edits) =
            flags("x --a=1 --b=1 --c=1", "x --mine on --a=2 --c=1", "x --a=1 --b=1 --d=1", Policy::Stop);
        assert_eq!(line, "x --a=2 --d=1 --mine on");
        assert_eq!(edits, ["command --a", "command --b", "command --mine"].map(|path| (path.into(), Outcome::Kept)));
    }

    #[test]
    fn the_policy_decides_a_conflict() {
        for (policy, expected, outcome) in [
            (Policy::Stop, "x --a=local --mine", Outcome::Conflict),
            (Policy::KeepLocal, "x --a=local --mine", Outcome::Kept),
            (Policy::UseConfig, "x --a=config --mine", Outcome::Dropped),
            (Policy::Reset, "x --a=config", Outcome::Dropped),
        ] {
            let (line, edits) = flags("x", "x --a=local --mine", "x --a=config", policy);
            assert_eq!((line.as_str(), edits[0].1), (expected, outcome));
        }
    }

    #[test]
    fn a_patch_wins_where_it_changed_the_target() {
        let sides = Sides {
            base: json!({"a": 1, "b": 1}),
            local: json!({"a": 2, "b": 2}),
            unpatched: json!({"a": 1, "b": 1}),
            target: json!({"a": 3, "b": 1}),
            stock: vec![],
        };
        assert_eq!(merge(sides, Policy::Stop).document, json!({"a": 3, "b": 2}));
    }

    #[test]
    fn a_locally_edited_image_repository_gets_the_new_tag() {
        let image = |image: &str| json!({"image": image});
        let target = image("k8s/a:v2");
        let sides = Sides {
            base: image("k8s/a:v1"),
            local: image("mine:5000/a:v1"),
            unpatched: target.clone(),
            target,
            stock: vec![],
        };
        assert_eq!(merge(sides, Policy::Stop).document, image("mine:5000/a:v2"));
    }

    #[test]
    fn an_edited_probe_is_kept_when_the_release_names_its_port_or_changes_its_path() {
        let pod = |probe: &Value| json!({"spec": {"containers": [{"name": "a", "livenessProbe": probe}]}});
        let http = |port: Value, path: &str| json!({"httpGet": {"port": port, "path": path}});
        let mut target = pod(&http("probe-port".into(), "/livez"));
        target["spec"]["containers"][0]["ports"] = json!([{"name": "probe-port", "containerPort": 10259}]);
        let (base, tcp) = (http(10259.into(), "/healthz"), json!({"tcpSocket": {"port": 10259}}));
        for (local, expected) in [
            (base.clone(), http("probe-port".into(), "/livez")),
            (tcp.clone(), tcp),
            (http(9000.into(), "/healthz"), http(9000.into(), "/livez")),
        ] {
            let merged =
                merge(Sides { base: pod(&base), local: pod(&local), ..Sides::toward(target.clone()) }, Policy::Stop);
            assert_eq!(merged.document["spec"]["containers"][0]["livenessProbe"], expected);
            assert!(merged.edits.iter().all(|edit| edit.outcome == Outcome::Kept), "{local}");
        }
    }

    #[test]
    fn fuzz_a_merge_takes_an_unedited_document_to_the_target_and_never_drops_an_edit_unasked() {
        let sample = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{
            "name": "a", "image": "r/a:v1", "command": ["a", "--b=1", "--c", "2"], "env": [{"name": "A", "value": "1"}],
            "ports": [{"name": "p", "containerPort": 1}], "livenessProbe": {"httpGet": {"port": "p"}},
            "resources": {"limits": {"cpu": "1"}},
        }]}});
        crate::fuzz::documents(&[sample], |[base, local, target]| {
            let of = |local: &Value| {
                merge(Sides { base: base.clone(), local: local.clone(), ..Sides::toward(target.clone()) }, Policy::Stop)
            };
            assert_eq!(of(base).document, *target);
            assert!(of(local).edits.iter().all(|edit| edit.outcome != Outcome::Dropped));
        });
    }
}
