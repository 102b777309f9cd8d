//! Shows what a step would change as a unified diff. YAML is parsed first, so that formatting changes do not show.

use console::style;
use serde_json::Value;
use similar::TextDiff;

use crate::kubeadm::meaning;
use crate::model::json::JsonExt;
use crate::model::{INTERIM_MARKER, Step};
use crate::{redact, yaml};

/// One file or object, before and after, with secrets masked.
pub struct Change {
    pub subject: String,
    before: String,
    after: String,
}

impl Change {
    pub fn of_documents(subject: impl ToString, before: &Value, after: &Value) -> Self {
        Self { subject: subject.to_string(), before: document(before), after: document(after) }
    }

    pub fn of_files(path: &std::path::Path, before: &str, after: &str) -> Self {
        let form = |text: &str| match yaml::parse(text, "") {
            Ok(parsed) if path.extension().is_some_and(|extension| extension == "yaml") => document(&parsed),
            _ => redact::text(text),
        };
        Self { subject: path.display().to_string(), before: form(before), after: form(after) }
    }

    pub fn all_in(step: &Step) -> Vec<Self> {
        match step {
            Step::SwapPods { pods, .. } => {
                let changed = pods.iter().filter(|pod| pod.before != pod.after);
                changed.map(|pod| Self::of_files(&pod.component.manifest(), &pod.before, &pod.after)).collect()
            }
            Step::WriteFile { path, before, after } if step.is_change() => {
                vec![Self::of_files(path, before.as_deref().unwrap_or(""), after.as_deref().unwrap_or(""))]
            }
            Step::SetServer { path, before, after } => {
                vec![Self::of_files(path, &format!("server: {before}\n"), &format!("server: {after}\n"))]
            }
            Step::PutObject { object, before, after } => {
                vec![Self::of_documents(object, before.as_ref().unwrap_or(&Value::Null), after)]
            }
            _ => Vec::new(),
        }
    }

    /// Returns the diff with headers and line numbers, as `diff -u` writes it.
    pub fn unified(&self, context: usize) -> String {
        let header = style(format!("--- {0}\n+++ {0}", self.subject)).bold().to_string();
        std::iter::once(header)
            .chain(self.lines(context).iter().map(|line| coloured(line)))
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// Returns the lines of the diff, without headers or line numbers.
    pub fn excerpt(&self, context: usize) -> Vec<String> {
        self.lines(context).into_iter().filter(|line| !line.starts_with('@')).collect()
    }

    /// Returns the diff with line numbers, and without headers or colour.
    pub fn hunks(&self, context: usize) -> String {
        self.lines(context).join("\n")
    }

    /// Returns only the added and removed lines. An environment file holds all its flags on one line, including the
    /// node's name and address, so it is compared flag by flag.
    pub fn changed_lines(&self) -> Vec<String> {
        if !self.subject.ends_with(".env") {
            return self.excerpt(0);
        }
        let by_flag = |text: &str| {
            text.split([' ', '"', '\n']).filter(|word| !word.is_empty()).flat_map(|word| [word, "\n"]).collect()
        };
        Self { subject: String::new(), before: by_flag(&self.before), after: by_flag(&self.after) }.excerpt(0)
    }

    fn lines(&self, context: usize) -> Vec<String> {
        let diff = TextDiff::from_lines(&self.before, &self.after);
        let text = diff.unified_diff().context_radius(context).missing_newline_hint(false).to_string();
        if text.is_empty() {
            vec!["  (a masked value changes)".into()]
        } else {
            text.lines().map(super::printable).collect()
        }
    }
}

pub fn coloured(line: &str) -> String {
    match line.chars().next() {
        Some('+') => style(line).green(),
        Some('-') => style(line).red(),
        Some('@') => style(line).cyan(),
        _ => style(line),
    }
    .to_string()
}

fn document(value: &Value) -> String {
    if value.is_null() {
        return String::new();
    }
    let mut value = value.clone();
    value.drop_key("/metadata/annotations", INTERIM_MARKER);
    let mut value = meaning::tidy(&value);
    redact::document(&mut value);
    value.sort_all_objects();
    yaml::to_string(&value)
}
