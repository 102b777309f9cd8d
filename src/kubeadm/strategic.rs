//! Kubernetes' strategic merge patch, over JSON values.

use std::collections::{HashMap, HashSet};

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
        let kept: HashSet<_> = kept.iter().filter_map(Value::as_str).collect();
        members.retain(|key, _| kept.contains(key.as_str()));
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
            ("$deleteFromPrimitiveList", _) => {
                let deleted: HashSet<_> = listed.items("").iter().collect();
                items.retain(|item| !deleted.contains(item));
            }
            ("$setElementOrder", Some(key)) => *items = in_order(items.clone(), listed.items(""), items, key),
            _ => {}
        }
    }
    Ok(())
}

fn merge_list(original: &[Value], changes: &[Value], field: &str, key: &str) -> Result<Vec<Value>, String> {
    let replaces = |change: &Value| directive(change) == "replace";
    let original = if changes.iter().any(replaces) { &[] } else { original };
    let (mut items, mut positions) = (original.to_vec(), positions_by_key(original, key));
    // For each deleted key, how many items there were when it was deleted. Items that are added later stay.
    let mut deleted = HashMap::new();
    for change in changes.iter().filter(|change| !replaces(change)) {
        let (Value::Object(members), false) = (change, change[key].is_null()) else {
            return Err(format!("an item of {field} has no {key}"));
        };
        if directive(change) == "delete" {
            deleted.insert(&change[key], items.len());
            positions.remove(&change[key]);
            continue;
        }
        // Only items of the original list are matched, because a patch may add several items with one merge key, such
        // as port 53 for TCP and for UDP.
        let index = positions.get(&change[key]).copied().unwrap_or_else(|| {
            items.push(Value::Null);
            items.len() - 1
        });
        merge_mapping(items[index].mapping(&[]), members)?;
    }
    let stays = |(index, item): &(usize, Value)| deleted.get(&item[key]).is_none_or(|count| index >= count);
    let items = items.into_iter().enumerate().filter(stays).map(|(_, item)| item).collect();
    Ok(in_order(items, changes, original, key))
}

/// The index of the first item with each value of the merge key.
fn positions_by_key<'a>(list: &'a [Value], key: &str) -> HashMap<&'a Value, usize> {
    list.iter().enumerate().rev().map(|(index, item)| (&item[key], index)).collect()
}

/// Orders a merged list as Kubernetes does. Items that the patch names follow the patch's order. Any other item goes
/// before a named one only if it came before it in the original, so new items come first.
fn in_order(items: Vec<Value>, named: &[Value], original: &[Value], key: &str) -> Vec<Value> {
    let (named, original) = (&positions_by_key(named, key), &positions_by_key(original, key));
    let position = |list: &HashMap<&Value, usize>, item: &Value| list.get(&item[key]).copied();
    let (mut leading, others): (Vec<_>, Vec<_>) = items.into_iter().partition(|item| position(named, item).is_some());
    leading.sort_by_cached_key(|item| position(named, item));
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
