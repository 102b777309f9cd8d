//! The system's `ssh`, so that the operator's configuration, jump hosts and host-key policy apply.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use crate::error::{Context, Error, Kind, Result};
use crate::host::Disk;
use crate::yaml;

/// ssh's own status, as opposed to the remote command's.
const CONNECTION_FAILED: i32 = 255;
/// Nobody is there to answer a prompt, and a dead connection must be noticed.
const OPTIONS: [&str; 6] = [
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
    "RequestTTY=no",
    "ClearAllForwardings=yes",
];
const AS_ROOT: &str = r#"[ "$(id -u)" = 0 ] && exec sh -c "$1"; exec sudo -n sh -c "$1""#;

#[derive(Default)]
pub struct Ssh {
    pub config: Option<PathBuf>,
    pub user: Option<String>,
    /// Destinations by node name, for nodes that are not reached at their InternalIP.
    pub addresses: BTreeMap<String, String>,
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Text(&'a str),
    File(&'a Path),
}

pub enum Fault {
    /// The script may or may not have run.
    Connection(Error),
    Script(Error),
}

impl Ssh {
    /// Runs a script as root, and gives `hear` each line of its output as it comes.
    /// Scripts hold only constants and checksums; all else goes through stdin.
    pub async fn run(
        &self,
        destination: &str,
        script: &str,
        input: Input<'_>,
        limit: Duration,
        hear: &dyn Fn(&str),
    ) -> Result<String, Fault> {
        let mut command = Command::new("ssh");
        command.args(OPTIONS.iter().flat_map(|option| ["-o", option]));
        command.args(self.config.iter().flat_map(|file| ["-F".as_ref(), file.as_os_str()]));
        command.args(self.user.iter().flat_map(|user| ["-l", user]));
        let remote = shlex::try_join(["sh", "-c", AS_ROOT, "sh", script]).context("a script").map_err(Fault::Script)?;
        command.args(["--", destination, &remote]);
        // A `SendEnv *` must not carry the store's credentials to a node.
        for (name, _) in std::env::vars_os()
            .filter(|(name, _)| ["AWS_", "S3_"].iter().any(|start| name.to_string_lossy().starts_with(start)))
        {
            command.env_remove(name);
        }
        let (stdin, text) = match input {
            Input::Text(text) => (Stdio::piped(), text),
            Input::File(path) => (std::fs::File::open(path).context(path.display()).map_err(Fault::Script)?.into(), ""),
        };
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).kill_on_drop(true);
        let mut child = command
            .spawn()
            .context("cannot start ssh")
            .map_err(|error| Fault::Script(error.hint("install OpenSSH's client")))?;
        let stdin = child.stdin.take();
        let feed = async move {
            if let Some(mut stdin) = stdin {
                let _ = stdin.write_all(text.as_bytes()).await;
            }
        };
        let (stdout, mut printed) = (child.stdout.take(), String::new());
        let listen = async {
            let Some(mut lines) = stdout.map(|stdout| BufReader::new(stdout).split(b'\n')) else { return };
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = String::from_utf8_lossy(&line);
                hear(&line);
                printed.extend([&line, "\n"]);
            }
        };
        let finished =
            tokio::time::timeout(limit, async { tokio::join!(feed, listen, child.wait_with_output()).2 }).await;
        let late = |_| Fault::Script(Error::failed(format!("no end after {} s", limit.as_secs())));
        let output = finished.map_err(late)?.context("ssh").map_err(Fault::Script)?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let said: Vec<_> =
            stderr.lines().filter(|line| !line.is_empty() && !line.starts_with("Warning: Permanently added")).collect();
        let said = said[said.len().saturating_sub(4)..].join(" ");
        match output.status.code() {
            Some(0) => Ok(printed),
            Some(CONNECTION_FAILED) | None => {
                Err(Fault::Connection(Error::failed(format!("the connection to {destination} failed: {said}")).hint(
                    "check that `ssh` reaches it with no prompt; see --ssh-config, --ssh-user and --node-addresses",
                )))
            }
            Some(status) => Err(Fault::Script(Error::failed(format!("{said} (status {status})")))),
        }
    }
}

/// A YAML mapping, or lines of a name and an address.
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
        // ssh takes a port only in a URL.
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
