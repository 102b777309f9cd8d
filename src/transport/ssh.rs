//! The transport over SSH. A node needs only sshd, a shell, coreutils and systemd.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::agent_binary::architecture_of;
use super::compression::CompressedFiles;
use super::ssh_command::{Fault, Input, SshCommand, last_lines};
use super::{Boot, Host, Probe, Status, Transport};
use crate::assets::Asset;
use crate::checks::Finding;
use crate::error::{Context, Error, Result};
use crate::host::reboot::BOOT_ID;
use crate::kubeadm::short_digest;
use crate::model::{Version, paths};
use crate::node::protocol::{
    AnyJob, Call, InspectRequest, Job, JobResult, Maintenance, MaintenanceJob, NodeReport, OUTPUT_PREFIX, REPLY_PREFIX,
    STATUS_PREFIX, StageRequest,
};
use crate::node::unit::UNIT;
use crate::report;

const TOOLS: &str = "cat chmod env mkdir mv rm rmdir sha256sum uname systemctl systemd-run";
const SHORT_TIMEOUT: Duration = Duration::from_secs(60);
/// Longer than all the timeouts within any one job together.
pub(super) const LONG_TIMEOUT: Duration = Duration::from_secs(90 * 60);
pub(super) const RECONNECTIONS: usize = 3;

pub struct Ssh {
    command: SshCommand,
    /// Destinations by node name, for nodes that are not reached at their InternalIP.
    addresses: BTreeMap<String, String>,
    agents: BTreeMap<&'static str, Asset>,
    /// The directory on each node that holds the agent.
    folder: String,
    compressed: CompressedFiles,
}

impl Ssh {
    pub fn new(
        config: Option<PathBuf>,
        user: Option<String>,
        addresses: BTreeMap<String, String>,
        agents: BTreeMap<&'static str, Asset>,
    ) -> Self {
        let (folder, compressed) = (paths::ROLL.to_owned(), CompressedFiles::default());
        Self { command: SshCommand::new(config, user), addresses, agents, folder, compressed }
    }

    /// Uses a directory of its own on each node, so that a dry run cannot touch the files of a running roll.
    pub fn for_dry_run(self) -> Self {
        let unique = short_digest(format!("{} {}", std::process::id(), jiff::Timestamp::now()));
        Self { folder: format!("{}{unique}", paths::PREVIEW_PREFIX), ..self }
    }

    /// Runs a script, and runs it again if the connection drops. Every script here is safe to repeat.
    pub(super) async fn run(
        &self,
        host: &Host,
        script: &str,
        input: Input<'_>,
        limits: (Duration, usize),
        on_line: Status<'_>,
    ) -> Result<String> {
        let (destination, (timeout, mut reconnections)) = (self.destination(host)?, limits);
        loop {
            match self.command.run(&destination, script, input, timeout, on_line).await {
                Ok(output) => return Ok(output),
                Err(Fault::Connection(error)) if reconnections > 0 => report::detail(error),
                Err(Fault::Connection(error) | Fault::Script(error)) => return Err(error),
            }
            reconnections -= 1;
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Sends `source` to the shell command `write`, which must write `NAME.part`. That file gets its final name only
    /// if the command succeeds.
    pub(super) async fn copy(&self, host: &Host, source: &Path, folder: &str, name: &str, write: &str) -> Result<()> {
        let script = format!(
            "set -e; umask 077; mkdir -p {folder}; cd {folder}; {write}; chmod 700 {name}.part; mv {name}.part {name}"
        );
        self.run(host, &script, Input::File(source), (LONG_TIMEOUT, RECONNECTIONS), &|_| {}).await.map(drop)
    }

    pub(super) fn uploads_folder(&self) -> String {
        format!("{}/{}", self.folder, paths::UPLOADS_NAME)
    }

    pub(super) async fn call<T: DeserializeOwned>(&self, host: &Host, call: Call, status: Status<'_>) -> Result<T> {
        self.call_with(host, call, (LONG_TIMEOUT, RECONNECTIONS), status, &|_| {}).await
    }

    pub(super) async fn call_with<T: DeserializeOwned>(
        &self,
        host: &Host,
        call: Call,
        limits: (Duration, usize),
        status: Status<'_>,
        output: &dyn Fn(&str),
    ) -> Result<T> {
        let shown = Cell::new(0);
        let on_line = |line: &str| {
            line.strip_prefix(STATUS_PREFIX).into_iter().for_each(status);
            if let Some((number, text)) = line.strip_prefix(OUTPUT_PREFIX).and_then(|rest| rest.split_once(':'))
                && number.parse() == Ok(shown.get() + 1)
            {
                shown.update(|count: usize| count + 1);
                output(text);
            }
        };
        let (script, request) = (format!("exec {}/agent agent serve", self.folder), serde_json::to_string(&call));
        let output = self.run(host, &script, Input::Text(&request.context("a call")?), limits, &on_line).await?;
        // The reply is searched for, because a login script may have printed something first.
        let reply = output.lines().rev().find_map(|line| Some(line.split_once(REPLY_PREFIX)?.1)).unwrap_or_default();
        serde_json::from_str(reply).context("the node's reply")?
    }
}

#[async_trait(?Send)]
impl Transport for Ssh {
    fn destination(&self, host: &Host) -> Result<String> {
        let destination = self.addresses.get(&host.name).cloned().or(host.internal_ip.map(|ip| ip.to_string()));
        destination.ok_or_else(|| Error::failed("it has no InternalIP").hint("give its address in --node-addresses"))
    }

    async fn probe(&self, host: &Host) -> Result<Probe> {
        let (folder, agent, uploads) = (&self.folder, format!("{}/agent", self.folder), self.uploads_folder());
        let script = format!(
            "for tool in {TOOLS}; do command -v $tool >/dev/null || echo missing $tool; done; \
             echo machine $(uname -m); [ -d {folder} ] && echo leftovers; sha256sum {agent} {uploads}/* 2>/dev/null; true"
        );
        let (mut probe, mut missing) = (Probe::default(), Vec::new());
        let output = self.run(host, &script, Input::Text(""), (SHORT_TIMEOUT, 0), &|_| {}).await?;
        for line in output.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["missing", tool] => missing.push(tool),
                ["machine", machine] => probe.architecture = architecture_of(machine).to_owned(),
                ["leftovers"] => probe.has_leftovers = true,
                [sum, path] if path == agent => probe.agent = Some(sum.to_owned()),
                [sum, path] if path.ends_with(sum) => _ = probe.uploads.insert(sum.to_owned()),
                _ => {}
            }
        }
        if probe.architecture.is_empty() {
            return Err(Error::failed(format!("its login does not run commands, and says: {}", last_lines(&output)))
                .hint("choose another user with --ssh-user"));
        }
        if !missing.is_empty() {
            let cause = format!("it lacks {}", missing.join(", "));
            return Err(Error::failed(cause).hint("install coreutils and systemd there"));
        }
        Ok(probe)
    }

    async fn upload_agent(&self, host: &Host, probe: &Probe) -> Result<()> {
        let agent = self.agents.get(probe.architecture.as_str()).ok_or_else(|| {
            Error::failed(format!("there is no kubewinch for its architecture, {}", probe.architecture))
                .hint("name one with --node-binary")
        })?;
        if probe.agent.as_ref() != Some(&agent.sha256) {
            let write = format!(
                "cat >agent.part; set -- $(sha256sum agent.part); \
                 [ $1 = {} ] || {{ rm agent.part; echo the copy does not match its checksum >&2; exit 1; }}",
                agent.sha256
            );
            self.copy(host, &agent.path, &self.folder, "agent", &write).await?;
        }
        Ok(())
    }

    async fn inspect(&self, host: &Host, request: InspectRequest, status: Status<'_>) -> Result<NodeReport> {
        self.call(host, Call::Inspect(request), status).await
    }

    /// The agent verifies the file before any use, which is several times faster than sha256sum.
    async fn upload(&self, host: &Host, file: &Asset) -> Result<()> {
        let write = format!("{}/agent agent decompress >{}.part", self.folder, file.sha256);
        self.copy(host, &self.compressed.path_of(file).await?, &self.uploads_folder(), &file.sha256, &write).await
    }

    async fn stage(&self, host: &Host, request: StageRequest) -> Result<Vec<Finding>> {
        self.call(host, Call::Stage(request), &|_| {}).await
    }

    async fn submit(&self, host: &Host, job: Job, status: Status<'_>) -> Result<JobResult> {
        self.call(host, Call::Run { job: AnyJob::Upgrade(job.into()) }, status).await
    }

    async fn maintain(
        &self,
        host: &Host,
        job: MaintenanceJob,
        status: Status<'_>,
        output: &dyn for<'line> Fn(&'line str),
    ) -> Result<JobResult> {
        // A reboot is expected to end the connection.
        let limits = match job.work {
            Maintenance::Reboot { .. } => (job.timeout, 0),
            _ => (LONG_TIMEOUT + job.timeout, RECONNECTIONS),
        };
        self.call_with(host, Call::Run { job: AnyJob::Maintenance(job) }, limits, status, output).await
    }

    async fn boot(&self, host: &Host) -> Result<Boot> {
        let script = format!(
            "set -e; job=$(systemctl show --property=ActiveState {UNIT}); system=$(systemctl show --property=SystemState); \
             echo boot $(cat {BOOT_ID}) $job $system"
        );
        let output = self.run(host, &script, Input::Text(""), (SHORT_TIMEOUT, 0), &|_| {}).await?;
        match output.lines().last().unwrap_or_default().split(' ').collect::<Vec<_>>()[..] {
            ["boot", id, job, system] => {
                let is_idle = ["ActiveState=inactive", "ActiveState=failed"].contains(&job);
                Ok(Boot { id: id.to_owned(), is_busy: !is_idle || system == "SystemState=stopping" })
            }
            _ => Err(Error::failed(format!("its boot id cannot be read: {}", last_lines(&output)))),
        }
    }

    async fn reboot_reason(&self, host: &Host) -> Result<Option<String>> {
        self.call(host, Call::RebootReason, &|_| {}).await
    }

    async fn discard(&self, host: &Host, versions: BTreeSet<Version>) -> Result<()> {
        self.call(host, Call::Discard { versions }, &|_| {}).await
    }

    async fn clean(&self, host: &Host) -> Result<()> {
        let script = format!("rm -rf {}; rmdir {} 2>/dev/null; true", self.folder, paths::STATE);
        self.run(host, &script, Input::Text(""), (SHORT_TIMEOUT, 1), &|_| {}).await.map(drop)
    }
}
