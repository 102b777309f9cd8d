//! One node, over SSH. It needs only a shell, coreutils and systemd.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::protocol::{AGENT, Call, FILES, FOLDER, Job, MARK, Outcome, STATUS_MARK};
use super::ssh::{Fault, Input, Ssh};
use crate::assets::Asset;
use crate::error::{Context, Error, Result};
use crate::model::paths;
use crate::report;

const TOOLS: &str = "cat chmod mkdir mv rm rmdir sha256sum uname systemctl systemd-run";
const SHORT: Duration = Duration::from_secs(60);
/// Above the sum of the deadlines within any one job.
const LONG: Duration = Duration::from_secs(90 * 60);
const RECONNECTIONS: usize = 3;

pub struct Remote<'a> {
    pub ssh: &'a Ssh,
    pub destination: String,
}

#[derive(Default)]
pub struct Probe {
    pub machine: String,
    pub missing: Vec<String>,
    /// The checksums of the files that an earlier roll has left.
    pub agent: Option<String>,
    pub files: BTreeSet<String>,
}

impl Remote<'_> {
    /// Every script can be run twice, so a dropped connection is simply made again.
    async fn run(
        &self,
        script: &str,
        input: Input<'_>,
        limit: Duration,
        reconnections: usize,
        hear: &dyn Fn(&str),
    ) -> Result<String> {
        for _ in 0..reconnections {
            match self.ssh.run(&self.destination, script, input, limit, hear).await {
                Ok(output) => return Ok(output),
                Err(Fault::Script(error)) => return Err(error),
                Err(Fault::Connection(error)) => report::detail(error),
            }
            sleep(Duration::from_secs(1)).await;
        }
        self.ssh
            .run(&self.destination, script, input, limit, hear)
            .await
            .map_err(|(Fault::Connection(error) | Fault::Script(error))| error)
    }

    pub async fn probe(&self) -> Result<Probe> {
        let script = format!(
            "for tool in {TOOLS}; do command -v $tool >/dev/null || echo missing $tool; done; \
             echo machine $(uname -m); sha256sum {AGENT} {FILES}/* 2>/dev/null; true"
        );
        let mut probe = Probe::default();
        for line in self.run(&script, Input::Text(""), SHORT, 0, &|_| {}).await?.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["missing", tool] => probe.missing.push(tool.to_owned()),
                ["machine", machine] => probe.machine = machine.to_owned(),
                [sum, AGENT] => probe.agent = Some(sum.to_owned()),
                [sum, path] if path.ends_with(sum) => _ = probe.files.insert(sum.to_owned()),
                _ => {}
            }
        }
        Ok(probe)
    }

    /// It gets its name only once the node has found its checksum right.
    pub async fn send_agent(&self, agent: &Asset) -> Result<()> {
        let check = format!(
            "set -- $(sha256sum {AGENT}.part); \
             [ $1 = {} ] || {{ rm {AGENT}.part; echo the copy does not match its checksum >&2; exit 1; }}",
            agent.sha256
        );
        self.send(agent, AGENT, &check).await
    }

    /// The agent checks it before any use, several times faster than sha256sum would.
    pub async fn send_file(&self, file: &Asset) -> Result<()> {
        self.send(file, &format!("{FILES}/{}", file.sha256), "true").await
    }

    async fn send(&self, asset: &Asset, path: &str, check: &str) -> Result<()> {
        let script = format!(
            "set -e; umask 077; mkdir -p {FILES}; cat >{path}.part; {check}; chmod 700 {path}.part; mv {path}.part {path}"
        );
        self.run(&script, Input::File(&asset.path), LONG, RECONNECTIONS, &|_| {}).await.map(drop)
    }

    pub async fn call<T: DeserializeOwned>(&self, call: &Call, status: &dyn Fn(&str)) -> Result<T> {
        let hear = |line: &str| line.strip_prefix(STATUS_MARK).into_iter().for_each(status);
        let request = serde_json::to_string(call).context("a call")?;
        let output =
            self.run(&format!("exec {AGENT} agent serve"), Input::Text(&request), LONG, RECONNECTIONS, &hear).await?;
        // A login script may have printed something first.
        let reply = output.lines().find_map(|line| Some(line.split_once(MARK)?.1)).unwrap_or_default();
        let reply: Result<T, (String, Option<String>)> = serde_json::from_str(reply).context("the node's reply")?;
        reply.map_err(|(cause, hint)| Error { hint, ..Error::failed(cause) })
    }

    /// The job runs in a unit of its own, so it outlives the connection and the coordinator.
    pub async fn job(&self, job: Job, status: &dyn Fn(&str)) -> Result<Outcome> {
        self.call(&Call::Run { id: jiff::Timestamp::now().to_string(), job }, status).await
    }

    pub async fn clean(&self) -> Result<()> {
        let script = format!("rm -rf {FOLDER}; rmdir {} 2>/dev/null; true", paths::STATE);
        self.run(&script, Input::Text(""), SHORT, 1, &|_| {}).await.map(drop)
    }
}
