//! Runs a roll's job in a transient systemd unit, so that it continues if the SSH connection drops.

use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::protocol::{Job, JobResult, STATUS_PREFIX};
use crate::error::{Context, Error, Result};
use crate::host::{Disk, system};
use crate::model::paths;
use crate::report;

const UNIT: &str = "kubewinch-roll.service";
const JOB: &str = "/var/lib/kubewinch/roll/job.json";
const RESULT: &str = "/var/lib/kubewinch/roll/result.json";
/// Holds what the running job is waiting for.
const STATUS: &str = "/var/lib/kubewinch/roll/status";
/// Every wait within a job has its own, shorter timeout.
const JOB_TIMEOUT: Duration = Duration::from_secs(80 * 60);

fn read<T: DeserializeOwned>(path: &str) -> Option<T> {
    serde_json::from_str(&Disk::system().read(path).ok()??).ok()
}

/// Waits until no job is running, and prints each new status for the coordinator meanwhile.
pub async fn await_idle() -> Result<()> {
    let (began, mut printed) = (Instant::now(), String::new());
    while system::is_busy(UNIT).await? {
        if let Ok(status) = std::fs::read_to_string(STATUS)
            && !status.is_empty()
            && status != printed
        {
            report::result(format!("{STATUS_PREFIX}{status}"));
            printed = status;
        }
        if began.elapsed() > JOB_TIMEOUT {
            return Err(Error::failed(format!("{UNIT} does not end")).hint(format!("see `journalctl -u {UNIT}`")));
        }
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

/// Starts the job, unless an earlier connection already did, and waits for its result.
pub async fn submit(job: &Job) -> Result<JobResult> {
    let result = || read::<JobResult>(RESULT).filter(|result| result.id == job.id);
    await_idle().await?;
    if result().is_none() {
        Disk::system().write(JOB, &serde_json::to_string(job).context(JOB)?, 0o600)?;
        // The job must be able to report that it failed because the disk filled.
        Disk::system().reserve(RESULT, 64 << 10, 1)?;
        Disk::system().remove(STATUS)?;
        // The unit is polled, because `systemd-run --wait` needs D-Bus, which a node may lack.
        let (description, agent) = ("--description=kubewinch upgrade cluster", format!("{}/agent", paths::ROLL));
        // The unit starts `env`, because SELinux does not let systemd itself execute a file in /var/lib.
        let arguments = ["--quiet", "--collect", description, "--unit", UNIT, "env", &agent, "agent", "work"];
        system::run("systemd-run", &arguments, Duration::from_secs(30)).await?;
        await_idle().await?;
    }
    result().ok_or_else(|| {
        Error::failed(format!("{UNIT} ended with no result")).hint(format!("see `journalctl -u {UNIT}` there"))
    })
}

/// Reads the submitted job inside the unit, and starts publishing this process's status.
pub fn take_job() -> Result<Job> {
    report::copy_status_to(STATUS);
    read(JOB).ok_or_else(|| Error::failed("there is no job"))
}

pub fn store_result(result: &JobResult) -> Result<()> {
    // Only this process knows the secrets that the job has read.
    let mut masked = serde_json::json!(result);
    crate::redact::strings(&mut masked);
    Disk::system().write(RESULT, &masked.to_string(), 0o600)
}
