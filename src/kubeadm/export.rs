//! Exports local edits as a patch that kubeadm can apply.

use serde_json::{Value, json};

use super::meaning;
use crate::model::json::JsonExt;

/// Returns the JSON patch that turns `generated` into `edited`. A strategic merge patch is not used because it would
/// have to repeat every flag.
pub fn json_patch(generated: &Value, edited: &Value) -> Value {
    let (mut document, mut edited) = (generated.clone(), edited.clone());
    document.drop_nulls();
    edited.drop_nulls();
    let mut operations = Vec::new();
    diff(String::new(), &document, &edited, &mut operations);
    operations.into()
}

fn diff(path: String, old: &Value, new: &Value, operations: &mut Vec<Value>) {
    match (old, new) {
        _ if old == new => {}
        (Value::Object(before), Value::Object(after)) => {
            let child = |key: &str| format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"));
            let removed =
                before.iter().filter(|(key, value)| !after.contains_key(*key) && meaning::tidy(value) != json!({}));
            operations.extend(removed.map(|(key, _)| json!({"op": "remove", "path": child(key)})));
            for (key, value) in after {
                match before.get(key) {
                    Some(earlier) => diff(child(key), earlier, value, operations),
                    None => operations.push(json!({"op": "add", "path": child(key), "value": value})),
                }
            }
        }
        (Value::Array(before), Value::Array(after)) => diff_list(&path, before, after, operations),
        _ => operations.push(json!({"op": "replace", "path": path, "value": new})),
    }
}

/// Diffs two lists, with a `test` operation before each use of an index. If another release orders the list
/// differently, the patch fails instead of changing the wrong item.
fn diff_list(path: &str, before: &[Value], after: &[Value], operations: &mut Vec<Value>) {
    let name = |item: &Value| match item {
        Value::String(word) => word.split('=').next().unwrap_or_default().to_owned(),
        _ => item.get("name").unwrap_or(item).to_string(),
    };
    let (mut index, mut rest) = (0, after);
    for item in before {
        let place = format!("{path}/{index}");
        let guard = match item.get("name") {
            Some(name) => json!({"op": "test", "path": format!("{place}/name"), "value": name}),
            None => json!({"op": "test", "path": place, "value": item}),
        };
        match rest.split_first().filter(|(next, _)| name(next) == name(item)) {
            Some((next, later)) => {
                operations.extend((next != item).then_some(guard));
                diff(place, item, next, operations);
                (index, rest) = (index + 1, later);
            }
            None => operations.extend([guard, json!({"op": "remove", "path": place})]),
        }
    }
    operations.extend(rest.iter().map(|item| json!({"op": "add", "path": format!("{path}/-"), "value": item})));
}
