//! The kubelet's flags in an environment file such as `kubeadm-flags.env`.

use std::ops::Range;

use super::shape::{flag_name, flag_values};

pub const PAUSE_IMAGE: &str = "pod-infra-container-image";
pub const RUNTIME_ENDPOINT: &str = "container-runtime-endpoint";

/// Returns each variable's name, and the byte range of each word in its value. With ranges, one flag can be removed
/// without reformatting the rest of the file.
fn assignments(text: &str) -> Vec<(&str, Vec<Range<usize>>)> {
    let mut found: Vec<(&str, Vec<_>)> = Vec::new();
    let mut offset = 0;
    let mut continued = false;
    // The quote that encloses the whole value, and the one that encloses a word within it.
    let (mut outer, mut inner) = (None, None);
    for line in text.split_inclusive('\n') {
        let start = offset;
        offset += line.len();
        let mut from = 0;
        if !continued && outer.is_none() {
            let is_comment = line.trim_start_matches(['\u{feff}', ' ', '\t']).starts_with(['#', ';']);
            let Some(equals) = line.find('=').filter(|_| !is_comment) else { continue };
            found.push((line[..equals].trim_matches(['\u{feff}', ' ', '\t']), Vec::new()));
            from = line.len() - line[equals + 1..].trim_start_matches([' ', '\t']).len();
            outer = line[from..].chars().next().filter(|c| matches!(c, '"' | '\''));
            from += usize::from(outer.is_some());
        }
        let body = line[from..].trim_end_matches(['\r', '\n']);
        continued = body.ends_with('\\');
        let body = body.strip_suffix('\\').unwrap_or(body);
        let (mut word, mut escaped) = (None, false);
        for (at, c) in body.char_indices().chain([(body.len(), '\n')]) {
            let closes = !escaped && Some(c) == outer;
            if closes {
                outer = None;
            } else if matches!(c, '"' | '\'') && inner.is_none_or(|open| open == c) {
                inner = if inner.is_some() { None } else { Some(c) };
            }
            if closes || c == '\n' || (c.is_whitespace() && inner.is_none()) {
                if let Some((first, (_, words))) = word.take().zip(found.last_mut()) {
                    words.push(start + from + first..start + from + at);
                }
                inner = None;
            } else {
                word.get_or_insert(at);
            }
            escaped = c == '\\' && !escaped;
        }
    }
    found
}

fn words(text: &str) -> Vec<Range<usize>> {
    assignments(text).into_iter().flat_map(|(_, words)| words).collect()
}

/// Returns each variable with the words of its value, unquoted.
pub fn variables(text: &str) -> impl Iterator<Item = (&str, Vec<String>)> {
    let unquoted = |word: Range<usize>| text[word].replace("\\\"", "").replace(['"', '\''], "");
    assignments(text).into_iter().map(move |(name, words)| (name, words.into_iter().map(unquoted).collect()))
}

pub fn parse(text: &str) -> Vec<(String, String)> {
    let words: Vec<_> = variables(text).flat_map(|(_, words)| words).collect();
    flag_values(words.iter().map(String::as_str))
}

/// Removes every occurrence of a flag and its value. The flag must be one that takes a value.
pub fn without(text: &str, name: &str) -> String {
    let mut text = text.to_owned();
    loop {
        let words = words(&text);
        let is_flag = |word: &Range<usize>| flag_name(&text[word.clone()]);
        let Some(index) = words.iter().position(|word| is_flag(word).as_deref() == Some(name)) else { return text };
        let value =
            words.get(index + 1).filter(|next| !text[words[index].clone()].contains('=') && is_flag(next).is_none());
        let (mut start, mut end) = (words[index].start, value.unwrap_or(&words[index]).end);
        if text[end..].starts_with(' ') {
            end += 1;
        } else if text[..start].ends_with(' ') {
            start -= 1;
        }
        text.replace_range(start..end, "");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removing_a_flag_keeps_the_formatting_of_the_rest() {
        for (before, after) in [
            ("ARGS=\"--gone=x --a=1\"\n", "ARGS=\"--a=1\"\n"),
            ("ARGS=\"--a=1 --gone=x\"", "ARGS=\"--a=1\""),
            ("ARGS=\"--gone=x\"\r\n", "ARGS=\"\"\r\n"),
            ("\u{feff}# --gone=x\nARGS='--bare --gone x --b='\n", "\u{feff}# --gone=x\nARGS='--bare --b='\n"),
            ("ARGS=--gone=x --a=1\n", "ARGS=--a=1\n"),
            ("ARGS=\"--a='x --gone=y' --gone-too=1\"\n", "ARGS=\"--a='x --gone=y' --gone-too=1\"\n"),
            ("ARGS=\"--a=1 \\\n  --gone=x \\\n  --b=2\"\n", "ARGS=\"--a=1 \\\n  \\\n  --b=2\"\n"),
        ] {
            assert_eq!(without(before, "gone"), after);
        }
    }

    #[test]
    fn fuzz_environment_files() {
        let sample = "# a\nA=\"--gone=x --a='b c' \\\n --gone y\"\r\nB='--b=\\\"é\\\" --gone=z'\n";
        crate::fuzz::texts(&[sample], |text| {
            let once = without(text, "gone");
            assert!(parse(&once).len() <= text.len() && once.len() <= text.len());
            assert_eq!(without(&once, "gone"), once);
        });
    }

    #[test]
    fn removing_a_flag_changes_no_other() {
        let pieces = ["--gone=x", "--gone y", "--a=1", "--bare", "--b=", "--c='d e'", "--é=ü", "--f=\\\"g h\\\""];
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let gap = [" ", "  ", " \\\n ", "\t"][random.usize(..4)];
            let chosen: Vec<_> = (0..random.usize(..6)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let text = format!("ARGS=\"{}\"\n", chosen.join(gap));
            let mut expected = parse(&text);
            assert_eq!(expected.len(), chosen.len(), "{text}");
            expected.retain(|(name, _)| name != "gone");
            assert_eq!(parse(&without(&text, "gone")), expected, "{text}");
        }
    }
}
