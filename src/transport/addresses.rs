//! Parses the `--node-addresses` file.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::{Error, Kind, Result};
use crate::host::Disk;
use crate::yaml;

/// Reads SSH destinations by node name, from a YAML mapping or from lines of a name and an address.
pub fn read_addresses(path: &Path) -> Result<BTreeMap<String, String>> {
    let (text, name) =
        (Disk::system().require(path).map_err(|error| error.of_kind(Kind::Invalid))?, path.to_string_lossy());
    let invalid = |place: String| {
        Error::invalid(format!("{name}{place} is not a node and its address"))
            .hint("write lines such as `worker-1: 192.0.2.7`")
    };
    let lines = text.trim_start_matches('\u{feff}').lines().map(|line| line.split('#').next().unwrap_or_default());
    let lines: Vec<Vec<_>> = lines.map(|line| line.split_whitespace().collect()).collect();
    let pairs: Vec<(String, String)> = if lines.iter().all(|words| {
        words.is_empty() || (words.len() == 2 && !words[0].ends_with(':') && !words[0].starts_with(['{', '-']))
    }) {
        lines.iter().filter(|words| !words.is_empty()).map(|words| (words[0].to_owned(), words[1].to_owned())).collect()
    } else {
        serde_json::from_value::<BTreeMap<_, _>>(yaml::parse(&text, &name)?)
            .map_err(|_| invalid(": an entry".into()))?
            .into_iter()
            .collect()
    };
    let convert = |(node, address): (String, String)| match address.matches(':').count() {
        _ if address.is_empty() || address.starts_with('-') || address.contains(char::is_whitespace) => {
            Err(invalid(format!(": {node}")))
        }
        // Turns `host:port` into an ssh:// URL, because ssh accepts a port in the destination only in that form.
        colons if (colons == 1 || address.contains("]:")) && !address.contains("://") => {
            Ok((node, format!("ssh://{address}")))
        }
        _ => Ok((node, address)),
    };
    pairs.into_iter().map(convert).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<String>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Ok(read_addresses(file.path())?.into_values().collect())
    }

    #[test]
    fn addresses_are_read_in_either_form() {
        for text in [
            "a: me@h:22\r\nb: fd00::1 # note\r\n",
            "\u{feff}a me@h:22\n\nb\tfd00::1\n",
            r#"{"a": "me@h:22", "b": "fd00::1"}"#,
        ] {
            assert_eq!(read(text).unwrap(), ["ssh://me@h:22", "fd00::1"], "{text}");
        }
        assert!(read("a: -oProxyCommand=x").is_err() && read("a: [b]").is_err());
    }
}
