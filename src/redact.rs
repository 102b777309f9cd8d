//! Masks secrets. All output passes through here on its way out: text and JSON in `report`, and captures, plans and
//! records where they are written.
//!
//! A secret is recognised by the name of its flag, variable or field, or by its place in a URL. Those found in the
//! inputs are also remembered, and are then masked wherever they appear, as in a component's log.

mod output;

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;

#[cfg(test)]
pub use self::output::tests::private_key;
pub use self::output::{OutputMasker, output};
use crate::model::json::JsonExt;
use crate::yaml;

const MASK: &str = "REDACTED";
/// Each remembered value costs one search of every output.
const MAX_REMEMBERED: usize = 1000;
/// The last word of a name that holds a secret.
const ENDINGS: &str = "token password passwd passphrase pass pwd secret credential credentials key keyid keydata \
                       authorization otlpheaders dsn";

fn remembered() -> MutexGuard<'static, BTreeSet<String>> {
    static VALUES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    VALUES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

/// Whether a flag, variable or field of this name contains a secret itself, and not just a reference to one.
fn is_secret(name: &str) -> bool {
    let joined = name.to_lowercase().replace(['-', '_', '.'], "");
    let is_secret_variable = name.split('_').any(|word| ["SECRET", "PASSWORD", "TOKEN"].contains(&word));
    // A toleration's `key` and a `topologyKey` are label names.
    !matches!(name, "key" | "topologyKey")
        && (is_secret_variable || ENDINGS.split(' ').any(|ending| joined.ends_with(ending)))
}

/// Whether to mask this value. File paths, booleans and empty values are never masked, whatever their name.
fn should_mask(name: &str, value: &str) -> bool {
    let is_path = ["/etc/", "/var/", "/run/", "/opt/", "/srv/", "/root/"].iter().any(|top| value.starts_with(top));
    !is_path && !matches!(value, "" | "true" | "false") && is_secret(name)
}

/// Remembers the secrets in an input.
pub fn remember(input: &Value) {
    Masker { remembers: true }.document(&mut input.clone());
}

pub fn remember_text(input: &str) {
    Masker { remembers: true }.string(input);
}

pub fn remember_secret(value: &str) {
    // A short or plain word, such as "kubernetes", would be masked in many places that have nothing to do with it.
    let is_distinctive = value.len() >= 6 && value.contains(|c: char| c.is_ascii_digit() || " !#$%&*+=?@".contains(c));
    let mut values = remembered();
    if is_distinctive && !value.contains(MASK) && value.parse::<f64>().is_err() && values.len() < MAX_REMEMBERED {
        values.insert(value.to_owned());
    }
}

/// Masks free text.
pub fn text(text: &str) -> String {
    Masker { remembers: false }.text(text)
}

/// Masks each string of a document that kubewinch composed.
pub fn strings(value: &mut Value) {
    match value {
        Value::Object(members) => members.values_mut().for_each(strings),
        Value::Array(items) => items.iter_mut().for_each(strings),
        Value::String(string) => *string = text(string),
        _ => {}
    }
}

/// Masks a document that operators wrote, by its structure too, including YAML or JSON that is embedded in strings.
pub fn document(value: &mut Value) {
    Masker { remembers: false }.document(value);
}

struct Masker {
    remembers: bool,
}

impl Masker {
    fn mask(&self, secret: &str) -> &'static str {
        if self.remembers {
            remember_secret(secret);
        }
        MASK
    }

    fn text(&self, text: &str) -> String {
        let mut text = match text.split_once("PRIVATE KEY-----") {
            Some((before, _)) => format!("{before}{MASK}"),
            None => text.to_owned(),
        };
        // Longer values go first, since one secret may contain another.
        let mut known: Vec<_> = remembered().iter().filter(|secret| text.contains(*secret)).cloned().collect();
        known.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        for secret in known.iter().filter(|_| !self.remembers) {
            text = text.replace(secret, MASK);
        }
        text.split_inclusive('\n').map(|line| self.url_logins(&self.named_values(line))).collect()
    }

    /// Masks the values in `name=value`, `--name value`, `"name":"value"` and `Bearer value`.
    fn named_values(&self, line: &str) -> String {
        let (mut masked, mut rest) = (String::new(), line);
        while let Some(start) = rest.find(is_name_char) {
            let end = rest[start..].find(|c| !is_name_char(c)).map_or(rest.len(), |length| start + length);
            let (name, after) = (&rest[start..end], &rest[end..]);
            let separator = ["=", "\":\"", "\": \"", "\\\":\\\""].into_iter().find(|form| after.starts_with(form));
            let takes_next_word = (name.starts_with("--") || name == "Bearer") && !after.starts_with(" -");
            let separator = separator.or((takes_next_word && after.starts_with(' ')).then_some(" "));
            masked += &rest[..end];
            rest = after;
            let Some(separator) = separator.filter(|_| name == "Bearer" || is_secret(name)) else { continue };
            let before = &masked[..masked.len() - name.len()];
            let is_assignment = before.is_empty() && separator == "=" && !name.starts_with('-');
            let value = value_range(after, separator, is_assignment || before.ends_with(['"', '\'']));
            if should_mask("secret", &after[value.clone()]) {
                masked += &after[..value.start];
                masked += self.mask(&after[value.clone()]);
                rest = &after[value.end..];
            }
        }
        masked + rest
    }

    fn url_logins(&self, line: &str) -> String {
        let mask = |part: &str| {
            let url = part.split(char::is_whitespace).next().unwrap_or_default();
            match url.rsplit_once('@') {
                Some((login, host)) if !host.starts_with("sha256:") && !login.is_empty() => {
                    let secret = login.split_once(':').map_or(login, |(_, password)| password);
                    format!("{}{}", self.mask(secret), &part[login.len()..])
                }
                _ => part.to_owned(),
            }
        };
        let mut parts = line.split("://");
        let first = parts.next().unwrap_or_default().to_owned();
        std::iter::once(first).chain(parts.map(mask)).collect::<Vec<_>>().join("://")
    }

    fn document(&self, value: &mut Value) {
        match value {
            Value::Object(members) => {
                let named = members.get("name").map_or("", |name| name.text("")).to_owned();
                for (key, member) in members {
                    let name = if key == "value" { &named } else { key };
                    match member {
                        Value::String(secret) if should_mask(name, secret) => *secret = self.mask(secret).into(),
                        // A proxy's address often lacks its scheme.
                        Value::String(proxy) if name.to_lowercase().ends_with("_proxy") && !proxy.contains("://") => {
                            *proxy = self.text(&format!("://{proxy}")).trim_start_matches("://").to_owned();
                        }
                        _ => self.document(member),
                    }
                }
            }
            Value::Array(items) => {
                let mut previous = String::new();
                for item in items {
                    let Value::String(word) = item else {
                        self.document(item);
                        continue;
                    };
                    let follows_flag = previous.starts_with('-') && !previous.contains('=') && !word.starts_with('-');
                    let is_value = follows_flag && should_mask(&previous, word);
                    *word = if is_value { self.mask(word).into() } else { self.string(word) };
                    previous.clone_from(word);
                }
            }
            Value::String(string) => *string = self.string(string),
            _ => {}
        }
    }

    /// Masks one string of a document. If it is one argument, the flag's value is all the rest, spaces included.
    fn string(&self, string: &str) -> String {
        match string.split_once('=').filter(|(name, _)| name.starts_with('-') && !name.contains(char::is_whitespace)) {
            Some((name, value)) if should_mask(name, value) => format!("{name}={}", self.mask(value)),
            _ => self.embedded(string).unwrap_or_else(|| self.text(string)),
        }
    }

    /// Masks a string that contains a YAML or JSON mapping. Returns `None` for any other string.
    fn embedded(&self, string: &str) -> Option<String> {
        let is_json = string.starts_with('{');
        let parsed = yaml::parse(Some(string).filter(|string| is_json || string.contains('\n'))?, "").ok()?;
        let mut masked = parsed.clone();
        self.document(&mut masked);
        // A text with comments is serialised again without them, because a comment could contain a secret.
        let untouched = self.remembers || (masked == parsed && !string.contains('#'));
        Some(match (untouched, is_json) {
            (true, _) => string.to_owned(),
            (false, true) => masked.to_string(),
            (false, false) => yaml::to_string(&masked),
        })
    }
}

/// Finds the value in the text that follows a name. A quoted value ends at its quote. One that may have spaces, as in
/// `"--token=a b"` or a line `TOKEN=a b`, ends at a quote or at the next flag. Any other value is one word.
fn value_range(text: &str, separator: &str, may_have_spaces: bool) -> std::ops::Range<usize> {
    let quote = ["\"", "'", "\\\""].into_iter().find(|quote| text[separator.len()..].starts_with(quote));
    let start = separator.len() + quote.filter(|_| !separator.ends_with('"')).map_or(0, str::len);
    let rest = &text[start..];
    let ends = |at: usize, c: char| match quote.or(separator.ends_with('"').then_some("\"")) {
        Some(quote) => rest[at..].starts_with(quote) && !rest[..at].ends_with('\\'),
        None if may_have_spaces => matches!(c, '"' | '\'') || rest[at..].starts_with(" -"),
        None => c.is_whitespace() || matches!(c, '"' | '\''),
    };
    let end = rest.char_indices().find(|(at, c)| c.is_control() || ends(*at, *c));
    start..start + end.map_or(rest.len(), |(at, _)| at)
}

#[cfg(test)]
mod tests;
