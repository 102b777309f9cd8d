//! Masks what may be a secret in settings that operators wrote, before they are shown or captured.

use serde_json::Value;

use crate::model::json::JsonExt;
use crate::yaml;

const MASK: &str = "REDACTED";

/// Whether a flag, variable or field of this name contains a secret itself, and not just a reference to one.
fn is_secret(name: &str) -> bool {
    let name = name.to_lowercase().replace(['-', '_', '.'], "");
    let endings = [
        "token",
        "password",
        "passwd",
        "passphrase",
        "pass",
        "pwd",
        "secret",
        "credential",
        "credentials",
        "key",
        "keyid",
        "keydata",
        "authorization",
        "otlpheaders",
        "dsn",
    ];
    // A toleration's `key` and a `topologyKey` are label names.
    !matches!(name.as_str(), "key" | "topologykey") && endings.iter().any(|ending| name.ends_with(ending))
}

/// Whether to mask this value. File paths, booleans and empty values are never masked, whatever their name.
fn should_mask(name: &str, value: &str) -> bool {
    let is_path = ["/etc/", "/var/", "/run/", "/opt/", "/srv/", "/root/"].iter().any(|top| value.starts_with(top));
    is_secret(name) && !is_path && !matches!(value, "" | "true" | "false")
}

/// Masks `name=value` words, the word after a secret flag, private keys, and the credentials in URLs.
pub fn text(text: &str) -> String {
    if let Some(at) = text.find("PRIVATE KEY-----") {
        return format!("{}{MASK}", self::text(&text[..at]));
    }
    let mut previous = "";
    let mask = |word| {
        let masked = mask_word(previous, word);
        previous = word;
        masked
    };
    text.split_inclusive(char::is_whitespace).map(mask).collect()
}

fn mask_word(previous: &str, word: &str) -> String {
    let body = word.trim_end_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\''));
    let tail = &word[body.len()..];
    let follows_flag = previous.starts_with("--") && !previous.contains('=') && !previous.ends_with('\n');
    if follows_flag && !body.starts_with('-') && should_mask(previous.trim_end(), body) {
        return format!("{MASK}{tail}");
    }
    if let Some((at, _)) = body.match_indices('=').find(|(at, _)| should_mask(&body[..*at], &body[at + 1..])) {
        let quote = body[at + 1..].get(..1).filter(|first| ["\"", "'"].contains(first)).unwrap_or_default();
        return format!("{}={quote}{MASK}{tail}", &body[..at]);
    }
    let mask_user = |part: &str| match part.rsplit_once('@') {
        Some((user, host)) if !host.starts_with("sha256:") && !user.is_empty() => format!("{MASK}@{host}"),
        _ => part.to_owned(),
    };
    match word.split_once("://") {
        Some((scheme, rest)) => {
            format!("{scheme}://{}", rest.split("://").map(mask_user).collect::<Vec<_>>().join("://"))
        }
        None => word.to_owned(),
    }
}

/// Masks secrets at every depth, including in YAML or JSON documents that are embedded in strings.
pub fn document(value: &mut Value) {
    match value {
        Value::Object(members) => {
            let named = members.get("name").map_or("", |name| name.text("")).to_owned();
            for (key, member) in members {
                let name = if key == "value" { &named } else { key };
                match member {
                    Value::String(secret) if should_mask(name, secret) => *secret = MASK.into(),
                    // A proxy's address often lacks its scheme.
                    Value::String(proxy) if name.to_lowercase().ends_with("_proxy") && !proxy.contains("://") => {
                        *proxy = text(&format!("://{proxy}"))[3..].to_owned();
                    }
                    _ => document(member),
                }
            }
        }
        Value::Array(items) => {
            let mut previous = String::new();
            for item in items {
                document(item);
                if let Value::String(word) = item {
                    *word = if word.contains(char::is_whitespace) { word.clone() } else { mask_word(&previous, word) };
                    previous.clone_from(word);
                }
            }
        }
        Value::String(string) => *string = mask_embedded(string).unwrap_or_else(|| text(string)),
        _ => {}
    }
}

/// Masks a string that contains a YAML or JSON mapping. Returns `None` for any other string.
fn mask_embedded(string: &str) -> Option<String> {
    let is_json = string.starts_with('{');
    let parsed = yaml::parse(Some(string).filter(|string| is_json || string.contains('\n'))?, "").ok()?;
    let mut masked = parsed.clone();
    document(&mut masked);
    // A text with comments is serialised again without them, because a comment could contain a secret.
    let untouched = masked == parsed && !string.contains('#');
    Some(match (untouched, is_json) {
        (true, _) => string.to_owned(),
        (false, true) => masked.to_string(),
        (false, false) => yaml::to_string(&masked),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_are_masked_in_every_position() {
        let mut value = json!({
            "command": ["x", "--oidc-client-secret=s3cret", "--api-token", "s3cret", "--url=https://me:s3cret@host/a"],
            "env": [
                {"name": "AWS_SECRET_ACCESS_KEY", "value": "s3cret"},
                {"name": "https_proxy", "value": "me:s3cret@proxy:3128"},
                {"name": "PEM", "value": "-----BEGIN EC PRIVATE KEY-----\ns3cret\n"},
            ],
            "data": {"config": "a: 1 # s3cret\nextraArgs:\n  root-password: s3cret\n"},
            "applied": "{\"token\":\"s3cret\"}",
            "flags": "ARGS=\"--a=1 --storage-driver-password=s3cret\"\n",
        });
        document(&mut value);
        assert!(!value.to_string().contains("s3cret"), "{value}");
        assert_eq!(value["flags"], "ARGS=\"--a=1 --storage-driver-password=REDACTED\"\n");
    }

    #[test]
    fn ordinary_settings_are_not_masked() {
        let original = json!({
            "command": ["--kubelet-client-key=/etc/kubernetes/pki/a.key", "--use-service-account-credentials=true"],
            "tolerations": [{"key": "node-role.kubernetes.io/control-plane"}],
            "image": "docker://a/b@sha256:ab",
            "data": {"config": "a:   1\nb: 2\n"},
        });
        let mut value = original.clone();
        document(&mut value);
        assert_eq!(value, original);
    }
}
