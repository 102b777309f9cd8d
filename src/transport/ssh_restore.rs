//! A restore's calls over SSH.

use std::cell::RefCell;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::ssh::{LONG_TIMEOUT, RECONNECTIONS, Ssh};
use super::ssh_command::Input;
use super::{Host, Probe, RestoreTransport, Status, Transport};
use crate::assets::Asset;
use crate::engine::DEFAULT_TIMEOUT;
use crate::error::{Context, Result};
use crate::node::protocol::{Call, Maintenance, MaintenanceJob, RestorePhase, RestoreStep};
use crate::node::restore::{CHUNK_BYTES, Survey};

/// Enough to restore etcd's largest database onto a slow disk.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[async_trait(?Send)]
impl RestoreTransport for Ssh {
    async fn survey(&self, host: &Host) -> Result<(Probe, Result<Survey>)> {
        let probe = self.probe(host).await?;
        let survey = async {
            self.upload_agent(host, &probe).await?;
            self.call(host, Call::Survey { node: host.name.clone() }, &|_| {}).await
        };
        let survey = survey.await;
        Ok((probe, survey))
    }

    /// The parts are lines of base64, because a login script may print to the same stream.
    async fn download(
        &self,
        host: &Host,
        path: &Path,
        sink: &mut dyn for<'part> FnMut(&'part [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut offset = 0;
        loop {
            let (call, line) = (Call::ReadChunk { path: path.to_owned(), offset }, RefCell::new(String::new()));
            let keep = |text: &str| drop(line.replace(text.to_owned()));
            self.call_with::<()>(host, call, (LONG_TIMEOUT, RECONNECTIONS), &|_| {}, &keep).await?;
            let part = BASE64_STANDARD.decode(line.take()).context("the node's reply")?;
            sink(&part)?;
            if (part.len() as u64) < CHUNK_BYTES {
                return Ok(());
            }
            offset += CHUNK_BYTES;
        }
    }

    /// It is not compressed, because that would put a copy of the cluster's secrets in the temporary folder.
    async fn upload_snapshot(&self, host: &Host, file: &Asset) -> Result<()> {
        self.copy(host, &file.path, &self.uploads_folder(), &file.sha256, &format!("cat >{}.part", file.sha256)).await
    }

    async fn restore(&self, host: &Host, step: RestoreStep, status: Status<'_>) -> Result<()> {
        let timeout = if step.phase == RestorePhase::Prepare { PREPARE_TIMEOUT } else { DEFAULT_TIMEOUT };
        let job = MaintenanceJob::new(&host.name, timeout, Maintenance::Restore(step));
        self.maintain(host, job, status, &|_| {}).await?.error.map_or(Ok(()), Err)
    }

    async fn restart_kubelet(&self, host: &Host) -> Result<()> {
        self.run(host, "systemctl try-restart kubelet", Input::Text(""), (DEFAULT_TIMEOUT, 0), &|_| {}).await.map(drop)
    }

    async fn remove_agent(&self, host: &Host) -> Result<()> {
        self.clean(host).await
    }
}
