//! Preserves an operator's YAML comments when a file is regenerated.

use serde_json::Value;

use crate::error::{Error, Result};
use crate::yaml;

/// The limit on the number of comments times the file's size. Each candidate comment costs one parse of the whole file.
const MAX_PARSED_BYTES: usize = 64 << 20;

struct Comment<'a> {
    text: &'a str,
    /// The index of the line that the comment belongs to: its own if it is trailing, otherwise the next line of YAML.
    line: usize,
    is_trailing: bool,
}

/// The offsets of the `#` characters in a line that could start a comment.
fn candidates(line: &str) -> impl Iterator<Item = usize> {
    line.match_indices('#').map(|(at, _)| at).filter(|at| *at == 0 || line[..*at].ends_with([' ', '\t']))
}

/// Refuses a file with too many comments for [`rewrite`] to place in reasonable time.
pub fn require_within_limit(text: &str, origin: impl std::fmt::Display) -> Result<()> {
    let count = text.lines().flat_map(candidates).count();
    if count * text.len() <= MAX_PARSED_BYTES {
        return Ok(());
    }
    Err(Error::invalid(format!("{origin} has {count} comments, which is too many to keep in a file of its size"))
        .hint("move long comments to another file"))
}

/// Serialises `document`, and puts each comment of `old` beside the same setting. A comment whose setting no longer
/// exists goes to the top of the file.
pub fn rewrite(old: &str, document: &Value) -> String {
    let plain = yaml::to_string(document);
    let (code, comments) = split_comments(old.trim_start_matches('\u{feff}'));
    if comments.is_empty() {
        return plain;
    }
    let new: Vec<_> = plain.lines().collect();
    let beside: Vec<_> = comments.iter().map(|comment| matching_line(&code, comment.line, &new)).collect();
    // If a comment would land inside a multi-line string and change its value, all comments go to the top instead.
    [beside, vec![None; comments.len()]]
        .iter()
        .map(|places| insert_comments(&new, &comments, places))
        .find(|text| yaml::parse(text, "").as_ref() == Ok(document))
        .unwrap_or(plain)
}

/// Splits a text into its lines without comments, and the comments. A `#` starts a comment only if the document parses
/// the same without the rest of that line.
fn split_comments(text: &str) -> (Vec<&str>, Vec<Comment<'_>>) {
    let (mut code, mut found): (Vec<_>, _) = (text.lines().collect(), Vec::new());
    if !text.contains('#') {
        return (code, found);
    }
    let meaning = |lines: &[&str]| yaml::parse(&(lines.join("\n") + "\n"), "").ok();
    let original = meaning(&code);
    for (index, line) in text.lines().enumerate() {
        for at in candidates(line) {
            code[index] = line[..at].trim_end();
            if meaning(&code) == original {
                found.push(Comment { text: line[at..].trim_end(), line: index, is_trailing: !code[index].is_empty() });
                break;
            }
            code[index] = line;
        }
    }
    for comment in &mut found {
        comment.line += code[comment.line..].iter().take_while(|line| line.trim().is_empty()).count();
    }
    (code, found)
}

/// Finds the line of `new` that matches `old[index]`: one with the same content, or else the only one that sets the
/// same flag or key.
fn matching_line(old: &[&str], index: usize, new: &[&str]) -> Option<usize> {
    let bare = |line: &str| line.trim().trim_start_matches("- ").replace(['"', '\''], "");
    let name = |line: &str| bare(line).split(['=', ':']).next().unwrap_or_default().to_owned();
    let line = old.get(index)?;
    let rank = old[..index].iter().filter(|earlier| bare(earlier) == bare(line)).count();
    let alike = |of: &dyn Fn(&str) -> String| (0..new.len()).filter(|at| of(new[*at]) == of(line)).collect::<Vec<_>>();
    alike(&bare).get(rank).copied().or_else(|| <[usize; 1]>::try_from(alike(&name)).ok().map(|[only]| only))
}

/// Joins the lines, with each comment at the line that `places` gives for it, or at the top for `None`.
fn insert_comments(lines: &[&str], comments: &[Comment], places: &[Option<usize>]) -> String {
    let at = |place| comments.iter().zip(places).filter(move |(_, known)| **known == place).map(|(comment, _)| comment);
    let mut text: String = at(None).map(|comment| format!("{}\n", comment.text)).collect();
    for (index, line) in lines.iter().enumerate() {
        let indentation = &line[..line.len() - line.trim_start().len()];
        let (trailing, above): (Vec<_>, Vec<_>) = at(Some(index)).partition(|comment| comment.is_trailing);
        text.extend(above.iter().map(|comment| format!("{indentation}{}\n", comment.text)));
        text += line;
        text.extend(trailing.iter().map(|comment| format!(" {}", comment.text)));
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn comments_follow_their_settings() {
        let old = "command:\r\n  # OPS-456\r\n\r\n  - \"--ttl=3h\"\r\n  - --gone # why\r\nimage: a:1 # pinned\r\nnote: 'a # b'\r\n";
        let document = json!({"command": ["--new", "--ttl=3h"], "image": "a:2", "note": "c"});
        let expected = "# why\ncommand:\n- --new\n# OPS-456\n- --ttl=3h\nimage: a:2 # pinned\nnote: c\n";
        assert_eq!(rewrite(old, &document), expected);
    }

    #[test]
    fn a_file_with_too_many_comments_to_keep_is_refused() {
        let file = |comments| format!("{}a: 1\n", "######## a comment\n".repeat(comments));
        assert_eq!(require_within_limit(&file(1000), "a.yaml"), Ok(()));
        assert!(require_within_limit(&file(2000), "a.yaml").unwrap_err().cause.starts_with("a.yaml has 2000 comments"));
    }

    #[test]
    fn fuzz_comments_never_change_the_meaning() {
        let document = json!({"a": ["--b=1"], "c": "x\n# y\n"});
        crate::fuzz::texts(&["# top\na:\n  # why\n  - --b=1 # trailing\nc: |\n  x\n  # y\n"], |old| {
            assert_eq!(yaml::parse(&rewrite(old, &document), "").unwrap(), document);
        });
    }

    #[test]
    fn no_comment_is_lost_and_none_changes_the_meaning() {
        let mut random = fastrand::Rng::with_seed(7);
        let values = ["x", "a # b", "#!/bin/sh\n# inside\nk0: x\n", "k1: x", ""];
        for _ in 0..300 {
            let mut draw = || (0..4).map(|key| (format!("k{key}"), values[random.usize(..values.len())])).collect();
            let (before, after): (Value, Value) = (draw(), draw());
            let (mut old, mut notes) = (String::new(), Vec::new());
            for line in yaml::to_string(&before).lines() {
                if line.starts_with('k') && random.bool() {
                    notes.push(format!("# note {}.", notes.len()));
                    old += &format!("{}\n", notes[notes.len() - 1]);
                }
                old += &format!("{line}\n");
            }
            let new = rewrite(&old, &after);
            assert_eq!(yaml::parse(&new, "").unwrap(), after, "{old}");
            assert!(notes.iter().all(|note| new.matches(note).count() == 1), "{old}\n{new}");
            assert_eq!(rewrite(&new, &after), new);
        }
    }
}
