//! The hidden `agent` command: the copy of kubewinch that a roll uploads to each node.

use std::time::Duration;

use serde_json::{Value, json};

use super::inputs::Action;
use super::protocol::{Call, Job, JobResult, REPLY_PREFIX, StageRequest, Uploads};
use super::upgrade::{self, Caller};
use super::{inspect, unit};
use crate::checks::Finding;
use crate::engine::journal::Journal;
use crate::error::{Context, Error, Result};
use crate::host::{Disk, binaries};
use crate::model::{Binary, paths};
use crate::phases::{preflight, readiness};
use crate::report;

/// A dry run that was killed leaves its agent behind. One this old cannot be in use.
const ABANDONED_PREVIEW: Duration = Duration::from_secs(24 * 3600);

/// Reads one call from stdin, and prints its reply.
pub async fn serve() -> Result<()> {
    preflight::require_root()?;
    report::document(json!(answer().await), |reply| format!("{REPLY_PREFIX}{reply}"));
    Ok(())
}

async fn answer() -> Result<Value> {
    Ok(match serde_json::from_reader(std::io::stdin()).context("the coordinator's call")? {
        Call::Inspect(request) => {
            // Files are read only between jobs, never in the middle of a swap.
            unit::await_idle().await?;
            remove_abandoned_previews();
            json!(inspect::inspect(request).await?)
        }
        Call::Stage(request) => json!(stage(request).await?),
        Call::Run(job) => json!(unit::submit(&job).await?),
    })
}

fn remove_abandoned_previews() {
    let is_old =
        |folder: &std::path::Path| Some(folder.metadata().ok()?.modified().ok()?.elapsed().ok()? > ABANDONED_PREVIEW);
    for folder in Disk::system().list(paths::STATE).unwrap_or_default() {
        if folder.to_string_lossy().starts_with(paths::PREVIEW_PREFIX) && is_old(&folder) == Some(true) {
            let _ = std::fs::remove_dir_all(folder);
        }
    }
}

async fn stage(StageRequest { node, inputs, target, images, releases }: StageRequest) -> Result<Vec<Finding>> {
    let request = inputs.request(&node, inspect::is_control_plane(), &target)?;
    let cri_socket = preflight::read_node().await?.cri_socket;
    let stage_binaries = async {
        for (version, uploads) in &releases {
            binaries::stage(&binaries_with(uploads).await?, version).await?;
        }
        Ok::<_, Error>(())
    };
    let (pulls, staged) = tokio::join!(readiness::pull_images(&request, &cri_socket, &images), stage_binaries);
    let as_finding =
        |error: Error| Finding::blocker(inspect::BINARIES_CHECK, error.cause, error.hint.unwrap_or_default());
    Ok(pulls?.into_iter().chain(staged.err().map(as_finding)).collect())
}

/// The node's binaries, each with the checksum of its uploaded replacement.
async fn binaries_with(uploads: &Uploads) -> Result<Vec<Binary>> {
    let (installed, _) = binaries::find().await?;
    Ok(installed.into_iter().map(|binary| Binary { sha256: uploads.get(&binary.name).cloned(), ..binary }).collect())
}

/// Runs the submitted job. This is the main process of the systemd unit.
pub async fn work() -> Result<()> {
    preflight::require_root()?;
    let job = unit::take_job()?;
    let error = run_job(&job).await.inspect_err(report::error).err();
    let journal = Journal::load(&Disk::system());
    let kubelet_is_intact =
        journal.is_ok_and(|journal| journal.is_none_or(|journal| !journal.is_kubelet_half_upgraded()));
    unit::store_result(&JobResult { id: job.id, error, kubelet_is_intact })
}

async fn run_job(job: &Job) -> Result<()> {
    let mut request = job.inputs.request_for(job.action, &job.node, inspect::is_control_plane(), &job.version)?;
    if job.action == Action::Kubelet {
        request.kubelet_binaries = Some(binaries_with(&job.uploads).await?);
    }
    upgrade::run(&request, Caller::Roll { run: &job.run, previewed: job.previewed.as_deref() }).await
}
