//! Formats local edits for display.

use serde_json::{Value, json};

use crate::kubeadm::meaning;
use crate::kubeadm::merge::Edit;
use crate::redact;

/// The heading for kept edits. It names both origins, because a file does not show how an edit was made.
pub const KEPT: &str = "Kept local edits, made by hand or by earlier patches";

/// Formats a value on one line, and masks it if the field's name suggests a secret.
pub fn value(edit: &Edit, value: &Value) -> String {
    let name =
        edit.path.trim_end_matches(".value").trim_end_matches(']').rsplit(['.', '[', ' ']).next().unwrap_or_default();
    let mut named = json!({name: value});
    redact::document(&mut named);
    match &named[name] {
        Value::Null => "(absent)".to_owned(),
        Value::String(text) => text.trim_start_matches(':').to_owned(),
        Value::Array(words) if words.iter().all(Value::is_string) => {
            words.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(" ")
        }
        other => console::truncate_str(&meaning::tidy(other).to_string(), 160, "…").into_owned(),
    }
}

/// Returns the edit's path without the common `spec.template.` and `spec.containers[NAME].` prefixes.
pub fn place(edit: &Edit) -> &str {
    let inner = edit.path.trim_start_matches("spec.template.");
    inner.strip_prefix("spec.containers[").and_then(|rest| Some(rest.split_once("].")?.1)).unwrap_or(inner)
}

pub fn summary(edit: &Edit) -> String {
    match (&edit.local, edit.path.contains(" --")) {
        (Value::Null, _) => format!("{}: removed", place(edit)),
        (local, true) => value(edit, local),
        (local, false) => format!("{}: {}", place(edit), value(edit, local)),
    }
}

pub fn conflict(subject: &str, edit: &Edit) -> String {
    let sides = [("base:  ", &edit.base), ("local: ", &edit.local), ("target:", &edit.target)];
    let lines: String = sides.iter().map(|(side, found)| format!("\n      {side} {}", value(edit, found))).collect();
    format!("{subject} and the configuration disagree on {}{lines}", place(edit))
}
