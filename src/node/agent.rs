//! The hidden `agent` command: the copy of kubewinch that a roll uploads to each node.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use serde_json::{Value, json};

use super::inputs::Action;
use super::leaders::ReleaseTime;
use super::protocol::{AnyJob, Call, Job, JobResult, REPLY_PREFIX, StageRequest, Uploads};
use super::upgrade::{self, Caller};
use super::{inspect, leaders, maintenance, restore, revert, unit};
use crate::checks::{self, Finding};
use crate::engine::journal::Journal;
use crate::engine::snapshots;
use crate::error::{Context, Error, Result};
use crate::host::{Disk, binaries, previous, reboot, system};
use crate::model::{Binary, Version, paths};
use crate::phases::{preflight, readiness};
use crate::report;

/// A dry run that was killed leaves its agent behind. One this old cannot be in use.
const ABANDONED_PREVIEW: Duration = Duration::from_secs(24 * 3600);

/// An upload is synced to disk in parts of this size. Written back all at once, it would hold up etcd's own syncs.
const SYNC_BYTES: u64 = 4 << 20;

/// Reads one call from stdin, and prints its reply.
pub async fn serve() -> Result<()> {
    preflight::require_root()?;
    report::document(json!(answer().await), |reply| format!("{REPLY_PREFIX}{reply}"));
    Ok(())
}

/// Decompresses an upload from stdin into a file that is stdout. It fails if the upload was cut short.
pub fn decompress() -> Result<()> {
    let store = || {
        // `Stdout` itself is not used, because it would search a binary for line ends and write it in small parts.
        let mut file = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
        let mut upload = zstd::Decoder::new(std::io::stdin())?;
        let mut part = Vec::new();
        while (&mut upload).take(SYNC_BYTES).read_to_end(&mut part)? > 0 {
            file.write_all(&part)?;
            file.sync_data()?;
            part.clear();
        }
        Ok::<_, std::io::Error>(())
    };
    store().context("cannot store an upload")
}

async fn answer() -> Result<Value> {
    Ok(match serde_json::from_reader(std::io::stdin()).context("the coordinator's call")? {
        Call::Inspect(request) => {
            // Files are read only between jobs, never in the middle of a swap.
            unit::await_idle().await?;
            remove_abandoned_previews();
            match &request.inputs.takes_back {
                Some(upgrade) => json!(revert::inspect(&request, upgrade).await?),
                None => json!(inspect::inspect(request).await?),
            }
        }
        Call::Stage(request) => json!(stage(request).await?),
        Call::Run { job } => json!(unit::submit(&job).await?),
        Call::RebootReason => json!(reboot::reason().await?),
        Call::Discard { versions } => json!(discard(&versions)?),
        Call::Survey { node } => {
            unit::await_idle().await?;
            json!(restore::survey(&node).await?)
        }
        Call::ReadChunk { path, offset } => json!(restore::print_chunk(&path, offset)?),
    })
}

fn discard(versions: &BTreeSet<Version>) -> Result<()> {
    for snapshot in snapshots::list(&Disk::system(), paths::BACKUPS.as_ref())? {
        if snapshot.before.is_some_and(|version| versions.contains(&version)) {
            Disk::system().remove(snapshot.path)?;
        }
    }
    versions.iter().try_for_each(previous::discard)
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

async fn stage(StageRequest { node, inputs, target, images, releases, recheck }: StageRequest) -> Result<Vec<Finding>> {
    let request = inputs.request(&node, inspect::is_control_plane(), &target)?;
    let cri_socket = preflight::read_node().await?.cri_socket;
    let stage_binaries = async {
        for (version, uploads) in &releases {
            let binaries = binaries_with(uploads).await?;
            binaries::stage(&binaries, version).await?;
            // The job keeps them too. Doing it here finds a full disk before the first drain.
            if inputs.goal.is_upgrade() && releases.len() == 1 {
                previous::keep(&binaries, version).await?;
            }
        }
        Ok::<_, Error>(())
    };
    let (pulls, staged) = tokio::join!(readiness::pull_images(&request, &cri_socket, &images), stage_binaries);
    let as_finding =
        |error: Error| Finding::blocker(inspect::BINARIES_CHECK, error.cause, error.hint.unwrap_or_default());
    let mut findings: Vec<_> = pulls?.into_iter().chain(staged.err().map(as_finding)).collect();
    if let Some(request) = recheck {
        let is_of_binaries = |found: &Finding| checks::SETTINGS.contains(&found.check.as_str());
        findings.extend(inspect::inspect(*request).await?.findings.into_iter().filter(is_of_binaries));
    }
    Ok(findings)
}

/// The node's binaries, each with the checksum of its uploaded replacement.
async fn binaries_with(uploads: &Uploads) -> Result<Vec<Binary>> {
    let (installed, _) = binaries::find().await?;
    Ok(installed.into_iter().map(|binary| Binary { sha256: uploads.get(&binary.name).cloned(), ..binary }).collect())
}

/// Runs the submitted job. This is the main process of the systemd unit.
pub async fn work() -> Result<()> {
    preflight::require_root()?;
    let job = match unit::take_job()? {
        AnyJob::Upgrade(job) => *job,
        AnyJob::Maintenance(job) => {
            let error = maintenance::run(&job).await.inspect_err(report::error).err();
            return unit::store_result(&JobResult { id: job.id, error, ..JobResult::default() });
        }
    };
    // This future is large, and the wrapper around it would hold a copy on the stack.
    let work = Box::pin(run_job(&job));
    let outcome = if job.releases_leases
        && let Ok(Some(machine)) = maintenance::control_plane_machine(&job.node).await
    {
        let controllers_go_first = job.inputs.takes_back.is_some() && job.action == Action::ControlPlane;
        let time = if controllers_go_first { ReleaseTime::AfterApiServerStops } else { ReleaseTime::AtOnce };
        leaders::release_during(&machine, &system::host_name(), time, work).await
    } else {
        work.await
    };
    let error = outcome.inspect_err(report::error).err();
    let journal = Journal::load(&Disk::system());
    let kubelet_is_intact =
        journal.is_ok_and(|journal| journal.is_none_or(|journal| !journal.is_kubelet_half_upgraded()));
    unit::store_result(&JobResult { id: job.id, error, kubelet_is_intact, warnings: report::take_deviations() })
}

/// Stages the planned version if the installed kubelet is of another, as after an `on-node` hook that upgraded its
/// package. A sync has staged nothing for a kubelet that was at its version.
async fn stage_if_replaced(binaries: &mut Vec<Binary>, planned: &Version) -> Result<bool> {
    let installed = system::kubelet_version(system::KubeletUnit::read().await?.binary()).await?;
    if !installed.differs_from(planned) {
        return Ok(false);
    }
    binaries.retain(|binary| binary.name == "kubelet" || binary.package.is_some() || binary.sha256.is_some());
    let context = format!("the installed kubelet is now {installed}, and {planned} cannot be put back");
    binaries::stage(binaries, planned).await.map(|()| true).map_err(|error| error.within(context))
}

async fn run_job(job: &Job) -> Result<()> {
    if let Some(upgrade) = &job.inputs.takes_back {
        return revert::run(job, upgrade).await;
    }
    let inputs = inspect::without_repeated_renewal(job.inputs.clone(), Some(&job.run))?;
    let mut request = inputs.request_for(job.action, &job.node, inspect::is_control_plane(), &job.version)?;
    request.kubeadm = inspect::uploaded(&job.untried)?;
    if job.action == Action::Kubelet {
        let mut binaries = binaries_with(&job.uploads).await?;
        if job.inputs.goal.is_sync() && stage_if_replaced(&mut binaries, &job.version).await? {
            request.kubelet_was_replaced = true;
            // The checks would object to the very kubelet that this job takes away.
            request.selection.skipped.push("preflight".into());
        }
        if job.inputs.goal.is_upgrade() {
            previous::keep(&binaries, &job.version).await?;
        }
        request.kubelet_binaries = Some(binaries);
    }
    upgrade::run(&request, Caller::Roll { run: &job.run, previewed: job.previewed.as_deref() }).await
}
