//! Splits a value into named parts that can be compared and merged one by one.

use std::collections::HashMap;

use serde_json::Value;

use crate::model::Image;
use crate::model::json::JsonExt;

/// Returns the strategic merge key of a list field in a Pod, Deployment or DaemonSet.
pub fn merge_key(field: &str) -> Option<&'static str> {
    Some(match field {
        "containers"
        | "initContainers"
        | "ephemeralContainers"
        | "env"
        | "volumes"
        | "imagePullSecrets"
        | "schedulingGates"
        | "resourceClaims" => "name",
        "volumeMounts" => "mountPath",
        "volumeDevices" => "devicePath",
        "ports" => "containerPort",
        "hostAliases" => "ip",
        "topologySpreadConstraints" => "topologyKey",
        _ => return None,
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Mapping,
    /// A list whose items are identified by this merge key.
    Keyed(&'static str),
    /// A command line. Each part holds every occurrence of one flag, in order.
    Flags,
    /// An image, as its repository and its tag.
    Image,
}

pub type Parts = Vec<(String, Value)>;

/// The name of the part of a command line that comes before the first flag.
pub const PROGRAM: &str = "program";

impl Shape {
    /// Returns how a field's value is split, or `None` if it must be compared and merged as a whole.
    pub fn of(field: &str, value: &Value) -> Option<Self> {
        match value {
            Value::Object(_) => Some(Self::Mapping),
            Value::String(_) if field == "image" => Some(Self::Image),
            Value::Array(words) if matches!(field, "command" | "args") => {
                // After `--`, and in a shell's script, order matters and words are not flags.
                let is_plain = |word: &Value| word.as_str().is_some_and(|word| !matches!(word, "--" | "-c"));
                words.iter().all(is_plain).then_some(Self::Flags)
            }
            // Init containers are not split, because their order matters.
            Value::Array(items) if field != "initContainers" => {
                let key = merge_key(field)?;
                let mut names: Vec<_> = items.iter().map(|item| item_name(item, key)).collect();
                names.sort();
                names.dedup();
                (names.len() == items.len() && !names.contains(&String::new())).then_some(Self::Keyed(key))
            }
            _ => None,
        }
    }

    pub fn split(self, value: &Value) -> Parts {
        match self {
            Self::Mapping => value.as_object().into_iter().flatten().map(|(k, v)| (k.clone(), v.clone())).collect(),
            Self::Keyed(key) => value.items("").iter().map(|item| (item_name(item, key), item.clone())).collect(),
            Self::Image => {
                let image = Image::parse(value.text(""));
                vec![("repository".into(), image.repository.into()), ("tag".into(), image.suffix.into())]
            }
            Self::Flags => {
                let mut parts: Vec<(String, Vec<Value>)> = Vec::new();
                let (mut name, mut positions) = (PROGRAM.to_owned(), HashMap::new());
                for word in value.items("") {
                    if let Some(flag) = flag_name(word.text("")) {
                        name = format!("--{flag}");
                    }
                    let position = *positions.entry(name.clone()).or_insert_with(|| {
                        parts.push((name.clone(), Vec::new()));
                        parts.len() - 1
                    });
                    parts[position].1.push(word.clone());
                }
                parts.into_iter().map(|(name, words)| (name, words.into())).collect()
            }
        }
    }

    pub fn join(self, mut parts: Parts) -> Value {
        match self {
            Self::Mapping => parts.into_iter().collect(),
            Self::Keyed(_) => parts.into_iter().map(|(_, item)| item).collect(),
            Self::Image => parts.iter().map(|(_, part)| part.text("")).collect::<String>().into(),
            Self::Flags => {
                parts.sort_by_key(|(name, _)| name != PROGRAM);
                parts.iter().flat_map(|(_, words)| words.items("")).cloned().collect()
            }
        }
    }
}

fn item_name(item: &Value, key: &str) -> String {
    match (&item[key], item.text("/protocol")) {
        (Value::String(name), _) => name.clone(),
        (Value::Number(port), "" | "TCP") => port.to_string(),
        (Value::Number(port), protocol) => format!("{port}/{protocol}"),
        _ => String::new(),
    }
}

/// The name in `--name=value`, `--name` or `-n`. Kubernetes reads `_` in a name as `-`.
pub fn flag_name(word: &str) -> Option<String> {
    let name = word.strip_prefix('-')?.trim_start_matches('-').split('=').next()?;
    name.starts_with(char::is_alphabetic).then(|| name.replace('_', "-"))
}

/// Each flag of a command line with its value, whether written `--a=b`, `--a b` or `--a`.
pub fn flag_values<'a>(words: impl IntoIterator<Item = &'a str>) -> Vec<(String, String)> {
    let mut flags = Vec::new();
    let mut words = words.into_iter().peekable();
    while let Some(word) = words.next() {
        let Some(name) = flag_name(word) else { continue };
        let value = match word.split_once('=') {
            Some((_, value)) => value,
            None => words.next_if(|next| flag_name(next).is_none()).unwrap_or("true"),
        };
        flags.push((name, value.to_owned()));
    }
    flags
}
