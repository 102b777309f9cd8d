//! Reads a document into a struct, with errors that name the field and never quote its value.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use crate::error::{Error, Result};
use crate::model::json::JsonExt;

/// A document's name and text, so that a message can point into it.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

pub struct UnknownField {
    pub message: String,
    /// Whether the name is so close to a known field that it must be a typo.
    pub misspelt: bool,
}

impl Source<'_> {
    /// Returns "FILE, line N" for the field at this path of keys, or only the file's name if the line is not found.
    fn locate(&self, keys: &[&str]) -> String {
        let mut offset = 0;
        for key in keys {
            let is_key = |(at, _): &(usize, &str)| {
                let (before, after) = (&self.text[..offset + at], &self.text[offset + at + key.len()..]);
                !before.ends_with(char::is_alphanumeric) && after.trim_start_matches(['"', '\'', ' ']).starts_with(':')
            };
            match self.text[offset..].match_indices(key).find(is_key) {
                Some((at, _)) => offset += at,
                None => return self.name.to_owned(),
            }
        }
        format!("{}, line {}", self.name, self.text[..offset].matches('\n').count() + 1)
    }
}

/// Deserialises a document. Unknown fields are skipped and returned in a list, because kubeadm only warns about them.
pub fn decode<T: DeserializeOwned>(document: &Value, source: Source) -> Result<(T, Vec<UnknownField>)> {
    const MAX_UNKNOWN_FIELDS: usize = 100;
    let mut document = document.clone();
    document.drop_nulls();
    let mut unknown = Vec::new();
    loop {
        let error = match serde_path_to_error::deserialize(&document) {
            Ok(decoded) => return Ok((decoded, unknown)),
            Err(error) => error,
        };
        let (mut keys, mut pointers) = (Vec::new(), Vec::new());
        for segment in error.path() {
            if let Segment::Map { key } = segment {
                keys.push(key.as_str());
            }
            pointers.push(format!("/{}", segment.to_string().trim_matches(['[', ']'])));
        }
        let (place, path, message) = (source.locate(&keys), error.path(), error.inner().to_string());
        let expected = message.split_once(", expected ").map(|(_, expected)| expected);
        let field = keys.last().copied().unwrap_or_default();
        pointers.pop();
        if message.starts_with("unknown field")
            && unknown.len() < MAX_UNKNOWN_FIELDS
            && document.drop_key(&pointers.concat(), field).is_some()
        {
            let nearest = nearest(field, expected.unwrap_or_default().split('`').skip(1).step_by(2));
            let advice = nearest.map(|name| format!(" (did you mean {name}?)")).unwrap_or_default();
            let message = format!("{place}: unknown field {path}{advice}");
            unknown.push(UnknownField { message, misspelt: nearest.is_some() });
            continue;
        }
        let fault = match expected {
            Some(expected) => format!("should be {}", describe_type(expected)),
            None if message.starts_with("missing field") => format!("has a {}", message.replace('`', "")),
            None => "has a value that cannot be used".to_owned(),
        };
        return Err(Error::invalid(format!("{place}: {path} {fault}"))
            .hint("correct that field; quote a number or a boolean where a string is expected"));
    }
}

/// Rewords serde's name for an expected type in YAML terms.
fn describe_type(expected: &str) -> &str {
    match expected {
        "a sequence" => "a list",
        "i32" | "i64" | "u16" | "u64" | "usize" => "a whole number",
        _ if expected == "a map" || expected.starts_with("struct ") => "a mapping",
        _ => expected,
    }
}

/// The candidate that `name` is most likely a misspelling of.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let distance = |candidate: &str| strsim::damerau_levenshtein(&name.to_lowercase(), &candidate.to_lowercase());
    let best = candidates.into_iter().min_by_key(|candidate| distance(candidate))?;
    (distance(best) <= (name.len() / 4).clamp(1, 3)).then_some(best)
}
