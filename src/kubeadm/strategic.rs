//! Kubernetes' strategic merge patch, over JSON values.

use serde_json::{Map, Value};

use super::shape::merge_key;
use crate::model::json::JsonExt;

pub fn apply(document: &mut Value, patch: &Value) -> Result<(), String> {
    let patch = patch.as_object().ok_or("a strategic patch must be a mapping")?;
    merge_mapping(document.mapping(&[]), patch)
}

fn directive(patch: &Value) -> &str {
    patch.text("/$patch")
}

fn merge_mapping(members: &mut Map<String, Value>, patch: &Map<String, Value>) -> Result<(), String> {
    match patch.get("$patch").map(|directive| directive.text("")) {
        None | Some("merge") => {}
        Some("replace") => members.clear(),
        Some("delete") => {
            members.clear();
            return Ok(());
        }
        Some(_) => return Err("$patch must be merge, replace or delete".into()),
    }
    if let Some(Value::Array(kept)) = patch.get("$retainKeys") {
        members.retain(|key, _| kept.iter().any(|name| name == key));
    }
    for (field, change) in patch.iter().filter(|(field, _)| !field.starts_with('$')) {
        if change.is_null() {
            members.shift_remove(field);
            continue;
        }
        let member = members.entry(field).or_insert(Value::Null);
        match (change, merge_key(field)) {
            (Value::Object(change), _) => merge_mapping(member.mapping(&[]), change)?,
            (Value::Array(changes), Some(key)) => *member = merge_list(member.items(""), changes, field, key)?.into(),
            _ => *member = change.clone(),
        }
    }
    for (name, listed) in patch {
        let Some((directive, field)) = name.split_once('/') else { continue };
        let Some(Value::Array(items)) = members.get_mut(field) else { continue };
        match (directive, merge_key(field)) {
            ("$deleteFromPrimitiveList", _) => items.retain(|item| !listed.items("").contains(item)),
            ("$setElementOrder", Some(key)) => *items = in_order(items.clone(), listed.items(""), items, key),
            _ => {}
        }
    }
    Ok(())
}

fn merge_list(original: &[Value], changes: &[Value], field: &str, key: &str) -> Result<Vec<Value>, String> {
    let replaces = |change: &Value| directive(change) == "replace";
    let original = if changes.iter().any(replaces) { &[] } else { original };
    let mut items = original.to_vec();
    for change in changes.iter().filter(|change| !replaces(change)) {
        let (Value::Object(members), false) = (change, change[key].is_null()) else {
            return Err(format!("an item of {field} has no {key}"));
        };
        if directive(change) == "delete" {
            items.retain(|item| item[key] != change[key]);
            continue;
        }
        // Only items of the original list are matched, because a patch may add several items with one merge key, such
        // as port 53 for TCP and for UDP.
        let known = original.iter().any(|item| item[key] == change[key]);
        let index = items.iter().position(|item| known && item[key] == change[key]).unwrap_or_else(|| {
            items.push(Value::Null);
            items.len() - 1
        });
        merge_mapping(items[index].mapping(&[]), members)?;
    }
    Ok(in_order(items, changes, original, key))
}

/// Orders a merged list as Kubernetes does. Items that the patch names follow the patch's order. Any other item goes
/// before a named one only if it came before it in the original, so new items come first.
fn in_order(items: Vec<Value>, named: &[Value], original: &[Value], key: &str) -> Vec<Value> {
    let position = |list: &[Value], item: &Value| list.iter().position(|other| other[key] == item[key]);
    let (mut leading, others): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| position(named, item).is_some());
    leading.sort_by_key(|item| position(named, item));
    let mut others = others.into_iter().peekable();
    let mut ordered = Vec::new();
    for item in leading {
        let stood_before = |other: &Value| position(original, other) < position(original, &item);
        ordered.extend(std::iter::from_fn(|| others.next_if(stood_before)));
        ordered.push(item);
    }
    ordered.extend(others);
    ordered
}
