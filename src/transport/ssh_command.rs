//! Runs a script through the system's `ssh`, so that the operator's SSH config, jump hosts and host-key policy apply.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::sync::OnceCell;
use tokio::time::timeout;

use super::ssh_masters::{CONNECTION_FAILED, LoginFailure, Masters};
use super::ssh_options;
use crate::error::{Context, Error, Result};
use crate::model::paths;
use crate::node::protocol::OUTPUT_PREFIX;
use crate::redact::OutputMasker;

/// A shell's exit status for a file that it may not execute.
const CANNOT_EXECUTE: i32 = 126;
/// The `echo` ends any line that a login script has left open.
const AS_ROOT: &str = r#"echo; [ "$(id -u)" = 0 ] && exec sh -c "$1"; exec sudo -n sh -c "$1""#;

pub struct SshCommand {
    config: Option<PathBuf>,
    user: Option<String>,
    /// The `-o` arguments, which depend on the client's version.
    overrides: OnceCell<Vec<&'static str>>,
    masters: Masters,
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Text(&'a str),
    File(&'a Path),
}

pub enum Fault {
    /// The connection failed, so the script may or may not have run.
    Connection(Error),
    Script(Error),
}

impl SshCommand {
    pub fn new(config: Option<PathBuf>, user: Option<String>) -> Self {
        Self { config, user, overrides: OnceCell::new(), masters: Masters::default() }
    }

    /// Runs a script as root, and calls `on_line` with each line of its output as it arrives. Scripts must hold only
    /// constants and checksums; all other data goes through stdin.
    pub async fn run(
        &self,
        destination: &str,
        script: &str,
        input: Input<'_>,
        limit: Duration,
        on_line: &dyn Fn(&str),
    ) -> Result<String, Fault> {
        let timed_out = |_| Err(Fault::Script(Error::failed(format!("ssh did not end in {} s", limit.as_secs()))));
        // This future is large, and every caller's would hold a copy of it.
        timeout(limit, Box::pin(self.run_script(destination, script, input, on_line))).await.unwrap_or_else(timed_out)
    }

    /// An `ssh` command with the options that every connection has.
    fn ssh(&self, overrides: &[&str]) -> Command {
        let mut command = Command::new("ssh");
        command.args(overrides);
        command.args(self.config.iter().flat_map(|file| ["-F".as_ref(), file.as_os_str()]));
        command.args(self.user.iter().flat_map(|user| ["-l", user]));
        // Removes S3 credentials from the environment, so that a `SendEnv *` cannot send them to a node.
        for (name, _) in std::env::vars_os()
            .filter(|(name, _)| ["AWS_", "S3_"].iter().any(|start| name.to_string_lossy().starts_with(start)))
        {
            command.env_remove(name);
        }
        command.process_group(0).kill_on_drop(true);
        command
    }

    async fn run_script(
        &self,
        destination: &str,
        script: &str,
        input: Input<'_>,
        on_line: &dyn Fn(&str),
    ) -> Result<String, Fault> {
        let overrides =
            self.overrides.get_or_init(async || ssh_options::overrides(&|| Command::new("ssh")).await).await;
        let socket = self.masters.socket(&|| self.ssh(overrides), destination).await;
        let mut command = self.ssh(overrides);
        // If the master has just ended, or sshd refuses a second session, ssh makes a connection of its own.
        if let Some(socket) = socket.map_err(|LoginFailure(stderr)| connection_fault(destination, &stderr))? {
            command.args(["-o", "ControlMaster=no", "-S"]).arg(socket);
        }
        let remote = shlex::try_join(["sh", "-c", AS_ROOT, "sh", script]).context("a script").map_err(Fault::Script)?;
        command.args(["--", destination, &remote]);
        let (stdin, text) = match input {
            Input::Text(text) => (Stdio::piped(), text),
            Input::File(path) => (std::fs::File::open(path).context(path.display()).map_err(Fault::Script)?.into(), ""),
        };
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .context("cannot start ssh")
            .map_err(|error| Fault::Script(error.hint("install OpenSSH's client")))?;
        let stdin = child.stdin.take();
        let write_stdin = async move {
            if let Some(mut stdin) = stdin {
                let _ = stdin.write_all(text.as_bytes()).await;
            }
        };
        let (stdout, mut printed) = (child.stdout.take(), String::new());
        let read_stdout = async {
            let Some(mut lines) = stdout.map(|stdout| BufReader::new(stdout).split(b'\n')) else { return };
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = String::from_utf8_lossy(&line);
                on_line(&line);
                printed.extend([&line, "\n"]);
            }
        };
        let (.., output) = tokio::join!(write_stdin, read_stdout, child.wait_with_output());
        let output = output.context("ssh").map_err(Fault::Script)?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        match output.status.code() {
            Some(0) => Ok(printed),
            Some(CONNECTION_FAILED) | None => {
                Err(connection_fault(destination, &(self.masters.stderr(destination).await + &stderr)))
            }
            Some(status) => Err(Fault::Script(script_error(status, &last_lines(&stderr), &printed))),
        }
    }
}

fn connection_fault(destination: &str, stderr: &str) -> Fault {
    let error = Error::failed(format!("the connection to {destination} failed: {}", last_lines(stderr)));
    Fault::Connection(
        error.hint("check that `ssh` reaches it with no prompt; see --ssh-config, --ssh-user and --node-addresses"),
    )
}

pub fn last_lines(output: &str) -> String {
    // An output line may be a part of an etcd snapshot, which masking would not recognise. From OpenSSH 10.1, three
    // `**` lines warn of a key exchange that is not post-quantum. A jump host's ssh keeps its own log level.
    let is_noise = |line: &str| {
        ["Warning: Permanently added", "mux_client_", "** ", "debug1: ", "debug2: ", "debug3: ", OUTPUT_PREFIX]
            .iter()
            .any(|start| line.starts_with(start))
    };
    let mut masker = OutputMasker::default();
    let lines = output.lines().filter(|line| !line.is_empty() && !is_noise(line));
    let lines: Vec<_> = lines.map(|line| masker.line(line)).collect();
    lines[lines.len().saturating_sub(4)..].join(" ")
}

/// Names the cause of a failed script. A login that is refused by a shell or a forced command says why on stdout.
fn script_error(status: i32, stderr: &str, stdout: &str) -> Error {
    let said = if stderr.is_empty() { last_lines(stdout) } else { stderr.to_owned() };
    let error = Error::failed(format!("{} (status {status})", if said.is_empty() { "the login ended" } else { &said }));
    match status {
        _ if said.contains("must have a tty") => {
            error.hint("turn off sudo's `requiretty` for the SSH user, or log in as root")
        }
        _ if said.contains("sudo") => error.hint("let the SSH user run sudo with no password, or log in as root"),
        CANNOT_EXECUTE => {
            let hint =
                format!("mount {} without `noexec`, or link it to a file system that has no such option", paths::STATE);
            error.within("the agent cannot be executed there").hint(hint)
        }
        _ => error,
    }
}

#[cfg(test)]
#[test]
fn opensshs_warnings_do_not_crowd_out_the_cause() {
    let warning = "** WARNING: connection is not using a post-quantum key exchange algorithm.\r\n\
                   ** This session may be vulnerable to \"store now, decrypt later\" attacks.\r\n\
                   ** The server may need to be upgraded. See https://openssh.com/pq.html\r\n";
    let denied = "me@w1: Permission denied (publickey).";
    assert_eq!(last_lines(&format!("{warning}{denied}\r\n{warning}{warning}")), denied);
    let refused = script_error(142, &last_lines(warning), "Please login as the user \"ubuntu\".\n");
    assert_eq!(refused.cause, "Please login as the user \"ubuntu\". (status 142)");
}
