//! Masks what another program has printed: a hook, a command or a component's log.
//!
//! Such output is relayed a line at a time or cut to its tail, so it is masked as it is read, while the earlier lines are
//! still known. It may also hold `password: value`, a form that in our own messages is a subject and its error.

use super::{MASK, is_name_char, is_secret, should_mask, text};

/// An RSA key of 16,384 bits has about 200 lines. The limit ends a key whose last line never comes.
const MAX_KEY_LINES: usize = 256;
/// PEM wraps at 64 characters.
const MIN_KEY_LINE_CHARS: usize = 60;

/// Masks the whole output of a program.
pub fn output(printed: &str) -> String {
    let mut masker = OutputMasker::default();
    printed.lines().map(|line| masker.line(line)).collect::<Vec<_>>().join("\n")
}

/// Masks one stream, a line at a time.
#[derive(Default)]
pub struct OutputMasker {
    /// How many more lines may belong to a private key whose `BEGIN` line was seen.
    key_lines_left: usize,
    /// The last line looked like the body of a key, so this one may be its short last line.
    follows_key_line: bool,
    /// The column of a secret field's name. Its value goes on in lines that are indented further.
    field_column: Option<usize>,
    /// The last line was a secret's name alone, as in `Password:`.
    awaits_value: bool,
    /// The last line was like `name: DB_PASSWORD`, so a `value` field is secret.
    follows_secret_name: bool,
}

impl OutputMasker {
    pub fn line(&mut self, line: &str) -> String {
        let line = self.without_private_key(&console::strip_ansi_codes(line));
        let content = line.trim_start();
        if content.is_empty() {
            return line;
        }
        let indent = line.len() - content.len();
        let is_bare_word = !content.trim_end().contains([' ', ':']);
        let is_awaited = std::mem::take(&mut self.awaits_value) && (is_bare_word || content.starts_with("- "));
        if self.field_column.is_some_and(|column| indent > column) || is_awaited {
            return format!("{}{MASK}", &line[..indent]);
        }
        self.field_column = None;
        self.without_fields(&text(&line))
    }

    /// A key's body is also recognised without its `BEGIN` line, which the tail of a log may lack.
    fn without_private_key(&mut self, line: &str) -> String {
        let is_base64 = |c: char| c.is_ascii_alphanumeric() || matches!(c, '+' | '/');
        let (mut masked, is_in_key) = (line.to_owned(), self.key_lines_left > 0);
        line.split(|c| !is_base64(c)).filter(|run| is_random(run)).for_each(|run| masked = masked.replace(run, MASK));
        let has_key_line = masked != line;
        let follows_key_line = std::mem::replace(&mut self.follows_key_line, has_key_line);

        self.key_lines_left = match line.rsplit_once("PRIVATE KEY") {
            Some((before, _)) if before.rfind("-----BEGIN") > before.rfind("-----END") => MAX_KEY_LINES,
            Some((before, _)) if before.contains("-----END") => 0,
            _ => self.key_lines_left.saturating_sub(1),
        };
        // A prefix such as a timestamp stays, and so does an error message that comes between a key's lines.
        let content = masked.trim_end().trim_end_matches(['"', '\'', ',']);
        let prefix = content.trim_end_matches(|c| is_base64(c) || c == '=');
        let (length, is_alone) = (content.len() - prefix.len(), prefix.trim().is_empty());
        let is_body =
            if is_alone { is_in_key || follows_key_line } else { is_in_key && (length % 4 == 0 || length > 16) };
        if is_body && length > 0 { format!("{prefix}{MASK}{}", &masked[content.len()..]) } else { masked }
    }

    /// Masks the values in `name: value` and `name = value`.
    fn without_fields(&mut self, line: &str) -> String {
        let follows_secret_name = std::mem::take(&mut self.follows_secret_name);
        let first_word = line.find(|c: char| c.is_ascii_alphanumeric());
        let (mut masked, mut copied) = (String::new(), 0);
        for field in fields(line) {
            let (name, value) = (field.name, &line[field.value.clone()]);
            self.follows_secret_name |= name == "name" && is_secret(value);
            let starts_line = first_word.is_some_and(|first| first >= field.start);
            let is_named = is_secret(name) || follows_secret_name && name == "value";
            if field.start < copied || !is_named || !field.is_quoted && is_message(name, value, starts_line) {
                continue;
            }
            if value.is_empty() && !field.is_quoted {
                self.awaits_value = true;
            } else if should_mask("secret", value) {
                masked.extend([&line[copied..field.value.start], MASK]);
                copied = field.value.end;
            }
            if starts_line {
                self.field_column = Some(field.start);
            }
        }
        masked + &line[copied..]
    }
}

/// Whether a run of base64 characters is long and mixed enough to be a key's, and not a digest or a path.
fn is_random(run: &str) -> bool {
    let has_many = |is_of_kind: fn(&u8) -> bool| run.bytes().filter(is_of_kind).count() >= 8;
    run.len() >= MIN_KEY_LINE_CHARS && has_many(u8::is_ascii_uppercase) && has_many(u8::is_ascii_lowercase)
}

/// Whether this reads as an error and its cause, as in `cannot get token: connection refused` or `apt-key: not found`.
fn is_message(name: &str, value: &str, starts_line: bool) -> bool {
    let name = name.to_lowercase();
    let ends_in = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    let may_be_a_subject =
        if starts_line { ends_in(&["key", "pass"]) } else { !ends_in(&["password", "passphrase", "authorization"]) };
    let is_plain = |word: &str| word.len() < 16 && word.chars().all(|c| c.is_ascii_alphabetic() || ":,'".contains(c));
    may_be_a_subject && value.split_once(' ').is_some_and(|(first, _)| is_plain(first))
}

struct Field<'a> {
    start: usize,
    name: &'a str,
    /// What is between its quotes, or else the rest of the line.
    value: std::ops::Range<usize>,
    is_quoted: bool,
}

/// Finds each name that a colon or a spaced `=` follows. The last part of a path or of `system:a:b` is not a name.
fn fields(line: &str) -> impl Iterator<Item = Field<'_>> {
    const QUOTES: [char; 2] = ['"', '\''];
    line.match_indices([':', '=']).filter_map(move |(at, separator)| {
        let named = line[..at].trim_end();
        let named = named.strip_suffix(QUOTES).unwrap_or(named);
        let start = named.trim_end_matches(is_name_char).len();
        let is_tight_assignment = separator == "=" && named.len() == at && !line[at + 1..].starts_with(' ');
        let is_part =
            named[..start].ends_with('/') || named[..start].ends_with(':') && !line[at + 1..].starts_with(' ');
        if start == named.len() || is_tight_assignment || is_part {
            return None;
        }
        let rest = line[at + 1..].trim_start();
        let quote = rest.chars().next().filter(|first| QUOTES.contains(first));
        let from = line.len() - rest.len() + usize::from(quote.is_some());
        let closing = quote.and_then(|quote| {
            line[from..].match_indices(quote).map(|(at, _)| from + at).find(|at| !line[..*at].ends_with('\\'))
        });
        let value = from..closing.unwrap_or(line.trim_end().len().max(from));
        Some(Field { start, name: &named[start..], value, is_quoted: quote.is_some() })
    })
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// A new private key from openssl, and the lines of its body.
    pub fn private_key() -> (String, Vec<String>) {
        let words = ["genpkey", "-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-521"];
        let pem =
            String::from_utf8(std::process::Command::new("openssl").args(words).output().unwrap().stdout).unwrap();
        let body: Vec<_> = pem.lines().filter(|line| !line.starts_with('-')).map(str::to_owned).collect();
        assert!(body.len() > 4, "{pem}");
        (pem, body)
    }

    #[test]
    fn a_private_key_is_masked_across_lines_and_what_follows_it_is_shown() {
        let (pem, body) = private_key();
        let with_prefix = |prefix: &str| pem.lines().map(|line| format!("{prefix}{line}\r\n")).collect::<String>();
        let forms = [
            pem.clone(),
            with_prefix("    "),
            with_prefix("12:00:01 [vault] "),
            pem.replace('\n', "\\n") + "\n",
            pem.replacen('\n', "\nwarning: from stderr\n", 2),
            pem.split_once('\n').unwrap().1.to_owned(),
            pem.lines().take(3).map(|line| format!("{line}\n")).collect(),
        ];
        for printed in forms {
            let shown = output(&format!("before\n{printed}error: the disk is too small"));
            assert!(body.iter().all(|line| !shown.contains(line)), "{shown}");
            assert!(shown.starts_with("before\n") && shown.ends_with("\nerror: the disk is too small"), "{shown}");
            assert_eq!(text(&shown), shown);
        }
    }

    #[test]
    fn a_secret_field_is_masked_also_where_its_value_is_on_later_lines() {
        for (printed, expected) in [
            ("password: two words\nuser: me", "password: REDACTED\nuser: me"),
            ("[db] the new password: two words", "[db] the new password: REDACTED"),
            ("\x1b[1mPassword\x1b[0m:s3cret", "Password:REDACTED"),
            ("token:      abc.def", "token:      REDACTED"),
            ("got token: s3cret", "got token: REDACTED"),
            ("  tls.key: czNjcmV0", "  tls.key: REDACTED"),
            ("> Authorization: Basic czNjcmV0", "> Authorization: REDACTED"),
            ("aws_secret_access_key = s3cret", "aws_secret_access_key = REDACTED"),
            ("{'password': 'a b', 'user': 'me'}", "{'password': 'REDACTED', 'user': 'me'}"),
            ("\"token\" : \"a\\\"b\",", "\"token\" : \"REDACTED\","),
            (
                "- password: |\n    one\n\n    two\n  user: me",
                "- password: REDACTED\n    REDACTED\n\n    REDACTED\n  user: me",
            ),
            ("Password:\ns3cret\ndone", "Password:\nREDACTED\ndone"),
            ("- name: DB_PASSWORD\n  value: s3cret", "- name: DB_PASSWORD\n  value: REDACTED"),
        ] {
            assert_eq!(output(printed), expected);
        }
    }

    #[test]
    fn error_messages_digests_and_references_to_secrets_are_not_masked() {
        for printed in [
            "open /etc/kubernetes/pki/ca.key: no such file or directory",
            "E0102 failed to get token: connection refused",
            "sign_and_send_pubkey: signing failed for RSA",
            "root@w1: Permission denied (publickey,password).",
            "client-key: /etc/kubernetes/pki/a.key\nautomountServiceAccountToken: false",
            "- key: node-role.kubernetes.io/control-plane\n  value: a",
            "containerID=e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855\ndone",
        ] {
            assert_eq!(output(printed), printed);
        }
    }

    #[test]
    fn fuzz_output_keeps_its_lines_and_never_shows_a_password_on_a_line_of_its_own() {
        let samples =
            ["-----BEGIN PRIVATE KEY-----\nQUJD\n- 'token' : \"é\\\"\"\n  é: |\nname: A_KEY\nvalue = b\nPassword:"];
        crate::fuzz::texts(&samples, |input| {
            let printed = format!("{input}\npassword: hunter2");
            let shown = output(&printed);
            assert!(!shown.contains("hunter2") && shown.lines().count() == printed.lines().count(), "{shown}");
        });
    }
}
