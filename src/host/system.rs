//! Runs commands on this host, and queries systemd, the kernel and the kubelet process.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

use crate::error::{Context, Error, Result};

const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
const RESTART_TIMEOUT: Duration = Duration::from_secs(100);

pub async fn run(program: &str, arguments: &[&str], timeout: Duration) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments);
    output_of(command, &format!("{program} {}", arguments.join(" ")), timeout).await
}

/// Runs a command and returns its stdout. If it fails, the error holds its last lines of output.
pub async fn output_of(mut command: Command, name: &str, timeout: Duration) -> Result<String> {
    // It gets its own process group, so that Ctrl-C at the terminal does not reach it.
    command.stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    let timed_out = |_| Error::failed(format!("{name} did not end in {} s", timeout.as_secs()));
    let output = tokio::time::timeout(timeout, command.output()).await.map_err(timed_out)?.context(name)?;
    let [printed, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).trim().to_owned());
    if output.status.success() {
        return Ok(printed);
    }
    let lines: Vec<_> = if stderr.is_empty() { &printed } else { &stderr }.lines().collect();
    Err(Error::failed(
        format!("{name} failed ({}) {}", output.status, lines[lines.len().saturating_sub(5)..].join(" ")).trim(),
    ))
}

/// Whether a unit is running, starting or stopping.
pub async fn is_busy(unit: &str) -> bool {
    let state = run("systemctl", &["show", "--property=ActiveState", unit], QUERY_TIMEOUT).await;
    !matches!(state.as_deref(), Ok("ActiveState=inactive" | "ActiveState=failed"))
}

pub async fn is_active(unit: &str) -> bool {
    run("systemctl", &["is-active", "--quiet", unit], QUERY_TIMEOUT).await.is_ok()
}

pub async fn restart_kubelet() -> Result<()> {
    // Resets systemd's start rate limit and its restart counter.
    let _ = run("systemctl", &["reset-failed", "kubelet"], QUERY_TIMEOUT).await;
    let Err(error) = run("systemctl", &["restart", "kubelet"], RESTART_TIMEOUT).await else { return Ok(()) };
    Err(Error::failed(format!("{error}\nIts journal says:\n{}", kubelet_errors().await))
        .hint("see `journalctl -u kubelet`"))
}

/// Counts how often the kubelet has exited since it was last started explicitly, rather than by automatic restart.
pub async fn kubelet_restarts() -> u64 {
    let shown = run("systemctl", &["show", "--property=NRestarts,SubState", "kubelet"], QUERY_TIMEOUT)
        .await
        .unwrap_or_default();
    let counted = shown.lines().find_map(|line| line.strip_prefix("NRestarts=")?.parse().ok()).unwrap_or(0);
    counted + u64::from(shown.contains("SubState=auto-restart") || shown.contains("SubState=failed"))
}

pub async fn kubelet_log() -> String {
    let arguments = ["--unit=kubelet", "--lines=400", "--output=cat", "--no-pager"];
    run("journalctl", &arguments, QUERY_TIMEOUT).await.unwrap_or_default()
}

/// Returns the kubelet's last error lines from the systemd journal, or its last log lines if there are no errors.
pub async fn kubelet_errors() -> String {
    last_errors(&kubelet_log().await)
}

fn last_errors(log: &str) -> String {
    let all: Vec<_> = log.lines().collect();
    let is_start = |line: &&str| line.starts_with("Starting kubelet") || line.starts_with("Started kubelet");
    // Uses the newest start that has logged anything, since the very last one may not have yet.
    let this_start = all.rsplit(is_start).find(|lines| !lines.is_empty()).unwrap_or_default();
    let is_error = |line: &&&str| line.starts_with(['E', 'F']) && !line.starts_with("Flag");
    let errors: Vec<_> = this_start.iter().filter(is_error).copied().collect();
    let lines = if errors.is_empty() { this_start } else { &errors };
    lines[lines.len().saturating_sub(5)..].iter().map(|line| format!("  {line}")).collect::<Vec<_>>().join("\n")
}

/// The kubelet's systemd unit and its running process.
#[derive(Default)]
pub struct KubeletUnit {
    /// The command line of the running process; empty if none runs.
    pub running: Vec<String>,
    /// The binary that the running process was started from, unless it has been replaced since.
    pub executable: Option<PathBuf>,
    /// The unit's own `ExecStart` and `Environment` settings.
    pub settings: String,
    pub environment_files: Vec<PathBuf>,
}

/// Returns the path of the kubelet binary that a unit's settings name.
pub fn kubelet_binary(settings: &str) -> &str {
    let words: Vec<_> = settings.split_whitespace().collect();
    // Checks for a regular file, because a flag's value can also end in `/kubelet`, as in `--root-dir /data/kubelet`.
    words.into_iter().find(|word| word.ends_with("/kubelet") && Path::new(word).is_file()).unwrap_or("kubelet")
}

pub async fn kubelet_unit() -> KubeletUnit {
    let arguments = ["show", "--property=MainPID,ExecStart,Environment,EnvironmentFiles", "kubelet"];
    let mut unit = KubeletUnit::default();
    for line in run("systemctl", &arguments, QUERY_TIMEOUT).await.unwrap_or_default().lines() {
        match line.split_once('=').unwrap_or_default() {
            ("MainPID", id) => {
                let line = std::fs::read_to_string(format!("/proc/{id}/cmdline")).unwrap_or_default();
                unit.executable = std::fs::read_link(format!("/proc/{id}/exe")).ok().filter(|file| file.exists());
                unit.running = line.split_terminator('\0').map(str::to_owned).collect();
            }
            ("ExecStart", value) => unit.settings.extend(value.split(" ; ").filter_map(|f| f.strip_prefix("argv[]="))),
            ("Environment", value) => unit.settings += &format!(" {} ", value.replace('"', " ").replace("=--", "= --")),
            ("EnvironmentFiles", value) => unit.environment_files.extend(value.split(" (").next().map(PathBuf::from)),
            _ => {}
        }
    }
    unit
}

/// Returns the version of the installed kubelet binary, which may differ from the running one.
pub async fn installed_kubelet(binary: &str) -> Option<String> {
    Some(run(binary, &["--version"], QUERY_TIMEOUT).await.ok()?.rsplit(' ').next()?.to_owned())
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().to_lowercase()
}

pub fn machine_id() -> String {
    std::fs::read_to_string("/etc/machine-id").unwrap_or_default().trim().to_owned()
}

pub fn has_address(address: std::net::IpAddr) -> bool {
    std::net::UdpSocket::bind((address, 0)).is_ok()
}

/// Returns the UIDs of the pods that have a cgroup. It supports the systemd and cgroupfs drivers, and cgroup v1 and v2.
pub fn pods_with_cgroups() -> BTreeSet<String> {
    fn search(folder: &Path, depth: usize, found: &mut BTreeSet<String>) {
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            let name = entry.file_name().to_string_lossy().into_owned();
            match name.trim_end_matches(".slice").rsplit_once("pod") {
                Some((_, id)) if id.len() >= 32 => _ = found.insert(id.replace('_', "-")),
                _ if depth == 0
                    || depth < 4 && (name.contains("kube") || name.ends_with("burstable") || name == "besteffort") =>
                {
                    search(&entry.path(), depth + 1, found);
                }
                _ => {}
            }
        }
    }
    let mut found = BTreeSet::new();
    search(Path::new("/sys/fs/cgroup"), 0, &mut found);
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_those_of_the_last_start_that_logged() {
        let log =
            "E1225 old noise\nStarting kubelet.service...\nI1225 hello\nE1225 unknown flag\nStarted kubelet.service.";
        assert_eq!(last_errors(log), "  E1225 unknown flag");
    }
}
