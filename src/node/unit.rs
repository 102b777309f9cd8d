//! Runs a roll's job in a transient systemd unit, so that it continues if the SSH connection drops.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::protocol::{AnyJob, JobResult, Maintenance, MaintenanceJob, OUTPUT_PREFIX, STATUS_PREFIX};
use crate::error::{Context, Error, Result};
use crate::host::{Disk, system};
use crate::kubeadm::short_digest;
use crate::model::paths;
use crate::report;

pub const UNIT: &str = "kubewinch-roll.service";
const JOB: &str = "/var/lib/kubewinch/roll/job.json";
const RESULT: &str = "/var/lib/kubewinch/roll/result.json";
/// Holds what the running job is waiting for.
const STATUS: &str = "/var/lib/kubewinch/roll/status";
/// Every wait within a job has its own, shorter timeout.
const JOB_TIMEOUT: Duration = Duration::from_secs(80 * 60);
const FILE_POLL: Duration = Duration::from_millis(25);
/// Each call of `systemctl` takes CPU time from the components that the job is waiting for.
const SYSTEMD_POLL: Duration = Duration::from_secs(1);

fn read<T: DeserializeOwned>(path: &str) -> Option<T> {
    serde_json::from_str(&Disk::system().read(path).ok()??).ok()
}

/// The file that holds the output of this job's hook.
pub fn output_path(job: &str) -> PathBuf {
    format!("{}/output-{}", paths::ROLL, short_digest(job)).into()
}

/// Returns a function that prints the lines which a hook has written since it was last called.
fn output_printer(job: &str) -> impl FnMut() {
    let (path, mut file, mut line, mut number) = (output_path(job), None, String::new(), 0);
    move || {
        if file.is_none() {
            file = std::fs::File::open(&path).ok().map(BufReader::new);
        }
        while file.as_mut().is_some_and(|file| file.read_line(&mut line).is_ok()) && line.ends_with('\n') {
            number += 1;
            report::result(format!("{OUTPUT_PREFIX}{number}:{}", std::mem::take(&mut line).trim_end()));
        }
    }
}

pub async fn await_idle() -> Result<()> {
    wait_while_busy(JOB_TIMEOUT, &mut || {}).await
}

/// Waits until no job is running, and prints each new status for the coordinator meanwhile.
async fn wait_while_busy(timeout: Duration, print_output: &mut dyn FnMut()) -> Result<()> {
    let result_written = || Disk::system().modified(RESULT).ok();
    let (began, earlier_result, mut printed) = (Instant::now(), result_written(), String::new());
    while system::is_busy(UNIT).await? {
        if began.elapsed() > timeout {
            return Err(Error::failed(format!("{UNIT} does not end")).hint(format!("see `journalctl -u {UNIT}`")));
        }
        // A job stores its result just before it ends. Until then, systemd is asked only to notice a job that has died.
        let asked = Instant::now();
        loop {
            print_output();
            print_new_status(&mut printed);
            sleep(FILE_POLL).await;
            if result_written() != earlier_result || asked.elapsed() > SYSTEMD_POLL {
                break;
            }
        }
    }
    print_output();
    Ok(())
}

fn print_new_status(printed: &mut String) {
    if let Ok(status) = std::fs::read_to_string(STATUS)
        && !status.is_empty()
        && status != *printed
    {
        report::result(format!("{STATUS_PREFIX}{status}"));
        *printed = status;
    }
}

/// Starts the job, unless an earlier connection already did, and waits for its result.
pub async fn submit(job: &AnyJob) -> Result<JobResult> {
    let (id, timeout) = match job {
        AnyJob::Upgrade(job) => (&job.id, JOB_TIMEOUT),
        AnyJob::Maintenance(job) => (&job.id, JOB_TIMEOUT + job.timeout),
    };
    let (result, mut print_output) =
        (|| read::<JobResult>(RESULT).filter(|result| result.id == *id), output_printer(id));
    wait_while_busy(timeout, &mut print_output).await?;
    if result().is_none() {
        // If the hook itself has rebooted the node, starting it again would reboot the node again.
        if let Some(AnyJob::Maintenance(MaintenanceJob { id: begun, work: Maintenance::Hook { .. }, .. })) = read(JOB)
            && begun == *id
        {
            return Err(Error::failed("hook on-node was cut off, as by a reboot")
                .hint("a hook must not reboot its node; it can create /run/reboot-required for --reboot=if-required"));
        }
        Disk::system().write(JOB, &serde_json::to_string(job).context(JOB)?, 0o600)?;
        // The job must be able to report that it failed because the disk filled.
        Disk::system().reserve(RESULT, 64 << 10, 1)?;
        Disk::system().remove(STATUS)?;
        // The unit is polled, because `systemd-run --wait` needs D-Bus, which a node may lack.
        let (description, agent) = ("--description=kubewinch upgrade cluster", format!("{}/agent", paths::ROLL));
        system::start_agent_unit(UNIT, description, &agent, "work").await?;
        wait_while_busy(timeout, &mut print_output).await?;
    }
    result().ok_or_else(|| {
        Error::failed(format!("{UNIT} ended with no result")).hint(format!("see `journalctl -u {UNIT}` there"))
    })
}

/// Reads the submitted job inside the unit, and starts publishing this process's status.
pub fn take_job() -> Result<AnyJob> {
    report::copy_status_to(STATUS);
    read(JOB).ok_or_else(|| Error::failed("there is no job"))
}

pub fn store_result(result: &JobResult) -> Result<()> {
    // Only this process knows the secrets that the job has read.
    let mut masked = serde_json::json!(result);
    crate::redact::strings(&mut masked);
    Disk::system().write(RESULT, &masked.to_string(), 0o600)
}
