//! Reading and editing JSON values without panicking on an unexpected shape.

use serde_json::{Map, Value};

pub trait JsonExt {
    /// The string at a JSON pointer, or "" if there is none.
    fn text(&self, pointer: &str) -> &str;
    /// The list at a JSON pointer, or an empty one.
    fn items(&self, pointer: &str) -> &[Value];
    /// The mapping at this path of keys. Missing levels are created, and values that are not mappings are replaced.
    fn mapping(&mut self, keys: &[&str]) -> &mut Map<String, Value>;
    /// Removes a key from the mapping at a JSON pointer, keeping the order of the rest.
    fn drop_key(&mut self, pointer: &str, key: &str) -> Option<Value>;
    /// Adds what `defaults` has and this value lacks, at every depth.
    fn fill_from(&mut self, defaults: &Value);
    /// Removes the null members of every mapping: Kubernetes reads them as absent.
    fn drop_nulls(&mut self);
}

impl JsonExt for Value {
    fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    fn mapping(&mut self, keys: &[&str]) -> &mut Map<String, Value> {
        if !self.is_object() {
            *self = Value::Object(Map::new());
        }
        let Value::Object(members) = self else { unreachable!("made a mapping above") };
        match keys.split_first() {
            None => members,
            Some((key, rest)) => members.entry(*key).or_insert(Value::Null).mapping(rest),
        }
    }

    fn drop_key(&mut self, pointer: &str, key: &str) -> Option<Value> {
        self.pointer_mut(pointer)?.as_object_mut()?.shift_remove(key)
    }

    fn fill_from(&mut self, defaults: &Value) {
        match (self, defaults) {
            (Value::Object(members), Value::Object(defaults)) => {
                for (key, default) in defaults {
                    members.entry(key).or_insert(Value::Null).fill_from(default);
                }
            }
            (unset @ Value::Null, default) => *unset = default.clone(),
            (Value::String(unset), Value::String(default)) if unset.is_empty() => unset.clone_from(default),
            _ => {}
        }
    }

    fn drop_nulls(&mut self) {
        match self {
            Value::Object(members) => {
                members.retain(|_, member| !member.is_null());
                members.values_mut().for_each(Value::drop_nulls);
            }
            Value::Array(items) => items.iter_mut().for_each(Value::drop_nulls),
            _ => {}
        }
    }
}

/// The RFC 7386 patch that turns `before` into `after`.
pub fn merge_patch(before: &Value, after: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (before, after) else { return after.clone() };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new
        .iter()
        .filter(|(key, value)| &before[key] != *value)
        .map(|(key, value)| (key.clone(), merge_patch(&before[key], value)));
    Value::Object(removed.chain(changed).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_merge_patch_holds_only_the_difference() {
        let before = json!({"a": {"same": 1, "gone": 2}, "list": [1]});
        let after = json!({"a": {"same": 1, "new": 3}, "list": [1, 2]});
        assert_eq!(merge_patch(&before, &after), json!({"a": {"gone": null, "new": 3}, "list": [1, 2]}));
    }

    #[test]
    fn defaults_fill_only_what_is_unset() {
        let mut value = json!({"a": "", "b": false, "c": {"d": null}});
        value.fill_from(&json!({"a": "x", "b": true, "c": {"d": 1, "e": 2}}));
        assert_eq!(value, json!({"a": "x", "b": false, "c": {"d": 1, "e": 2}}));
    }
}
