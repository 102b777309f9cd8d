//! The only module that reads and writes YAML.
//!
//! Kubernetes uses YAML 1.1, where an unquoted `on` is a boolean and `0644` is an octal number, so its documents are
//! parsed with serde-saphyr. serde_yaml reads only kubewinch's own tables.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};

/// The size limit for a YAML text. It is far above any real file: the API server stores no object over 1.5 MiB.
pub const MAX_BYTES: usize = 4 << 20;

/// Reads every non-empty document of a stream. Errors never quote the text, which may contain private keys.
pub fn parse_all(text: &str, origin: &str) -> Result<Vec<Value>> {
    if text.len() > MAX_BYTES {
        return Err(Error::invalid(format!("{origin} is larger than {} MiB", MAX_BYTES >> 20))
            .hint("check that this is the file you meant"));
    }
    // Of two equal keys the last counts, as it does for the kubelet, kubectl and kubeadm.
    let duplicate_keys = serde_saphyr::DuplicateKeyPolicy::LastWins;
    let options =
        serde_saphyr::options! { with_snippet: false, legacy_octal_numbers: true, duplicate_keys: duplicate_keys };
    let text = text.trim_start_matches('\u{feff}');
    match serde_saphyr::from_str_multiple_with_options::<Value, Vec<_>>(text, options) {
        Ok(documents) => Ok(documents.into_iter().filter(|document| !document.is_null()).collect()),
        Err(error) => Err(syntax_error(&error, origin)),
    }
}

/// Reads a file that holds exactly one mapping.
pub fn parse(text: &str, origin: &str) -> Result<Value> {
    let fault = match <[Value; 1]>::try_from(parse_all(text, origin)?) {
        Ok([document]) if document.is_object() => return Ok(document),
        Ok(_) => "is not a YAML mapping".to_owned(),
        Err(documents) if documents.is_empty() => "is empty".to_owned(),
        Err(documents) => format!("contains {} YAML documents, but must contain one", documents.len()),
    };
    Err(Error::invalid(format!("{origin} {fault}")).hint("correct it, or restore it from a backup"))
}

fn syntax_error(error: &serde_saphyr::Error, origin: &str) -> Error {
    use serde_saphyr::Error as Fault;
    let place = error.location().map(|at| format!(", line {}", at.line())).unwrap_or_default();
    let fault = match error {
        Fault::UnknownAnchor { .. } => "an alias has no anchor",
        Fault::Budget { .. } | Fault::AliasError { .. } => {
            "the document is nested too deeply, or its aliases expand too far"
        }
        _ => "this is not valid YAML",
    };
    Error::invalid(format!("{origin}{place}: {fault}"))
        .hint("check the indentation, quotes and brackets on that line and just above it")
}

/// Writes a document as Kubernetes reads it. Long strings stay on one line, for grep and diff.
pub fn to_string(document: &impl Serialize) -> String {
    let options = serde_saphyr::ser_options! { min_fold_chars: usize::MAX, folded_wrap_chars: usize::MAX };
    serde_saphyr::to_string_with_options(document, options).expect("plain data with string keys always serialises")
}

/// Parses one of kubewinch's tables that is compiled into the binary.
pub fn embedded<T: DeserializeOwned>(text: &'static str) -> T {
    serde_yaml::from_str(text).expect("unit tests load every embedded table")
}

/// Parses a Kubernetes document that is compiled into the binary.
pub fn template(text: &'static str) -> Value {
    parse(text, "template").expect("unit tests load every embedded template")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn yaml_1_1_scalars_keep_their_meaning() {
        let document = parse("mode: 0644\nquoted: \"on\"\nbare: on\n", "test").unwrap();
        assert_eq!(document, json!({"mode": 420, "quoted": "on", "bare": true}));
        assert_eq!(parse(&to_string(&document), "test").unwrap(), document);
    }

    #[test]
    fn equivalent_yaml_and_json_forms_parse_the_same() {
        let expected = json!({"a": {"b": 1}, "c": {"b": 1}});
        for text in [
            "a:\n  b: 1\nc:\n  b: 1\n",
            "\u{feff}a:\r\n  b: 1\r\nc:\r\n  b: 1\r\n",
            "---\n# note\n---\na: &x {b: 1}\nc: *x\n---\n",
            "a: &x {b: 1}\nc:\n  <<: *x\n",
            "a: {d: 2}\nc: {b: 1}\na: {b: 1}\n",
            "{\n\t\"a\": {\"b\": 1},\n\t\"c\": {\"b\": 1}\n}",
        ] {
            assert_eq!(parse(text, "test").unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn errors_give_the_line_and_none_of_the_text() {
        for text in ["a: 1\ntoken: s3cret: [\n", "a: 1\ntoken: *s3cret\n"] {
            let error = parse(text, "file.yaml").unwrap_err();
            assert!(error.cause.starts_with("file.yaml, line 2"), "{error}");
            assert!(!error.cause.contains("s3cret"), "{error}");
        }
    }

    #[test]
    fn documents_past_the_limits_are_refused() {
        let laughs: String = (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
        for text in [format!("a0: &a0 x\n{laughs}"), format!("a: {}{}", "[".repeat(5000), "]".repeat(5000))] {
            assert_eq!(parse(&text, "test").unwrap_err().kind, crate::error::Kind::Invalid);
        }
        assert!(parse(&"#".repeat(MAX_BYTES + 1), "test").unwrap_err().cause.contains("larger"));
    }

    #[test]
    fn any_string_survives_a_round_trip() {
        let pieces = [
            "on", "y", "~", "null", "0644", "1_000", "1e3", "0x1F", ":", ": ", " #", "\n", "\t", "\r", " ", "-", "'",
            "\"", "\\", "é", "*", "&", "{", "[", "---", "<<", "=", "1:30", "\u{85}", "%", "a",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let text: String = (0..random.usize(0..5)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let document = json!({"key": text, "list": [text], "nested": {"key": [{"key": text}]}});
            assert_eq!(parse(&to_string(&document), "test").ok(), Some(document), "{text:?}");
        }
    }
}
