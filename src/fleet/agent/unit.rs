//! Jobs run in a transient systemd unit, so that a dropped connection stops nothing.

use std::time::Duration;

use tokio::process::Command;
use tokio::time::{Instant, sleep};

use super::kubelet;
use crate::error::{Context, Error, Result};
use crate::fleet::protocol::{AGENT, FOLDER, Job, Outcome, STATUS, STATUS_MARK};
use crate::host::{Disk, system};
use crate::report;

const UNIT: &str = "kubewinch-roll.service";
/// Every wait within a job has its own, shorter deadline.
const LONGEST_JOB: Duration = Duration::from_secs(80 * 60);

fn file(name: &str) -> String {
    format!("{FOLDER}/{name}.json")
}

fn read<T: serde::de::DeserializeOwned>(name: &str) -> Option<T> {
    serde_json::from_str(&Disk::system().read(file(name)).ok()??).ok()
}

/// Attaches to a job that an earlier connection or coordinator started.
pub async fn await_idle() -> Result<()> {
    let (began, mut told) = (Instant::now(), String::new());
    while system::is_busy(UNIT).await {
        if let Ok(status) = std::fs::read_to_string(STATUS)
            && !status.is_empty()
            && status != told
        {
            report::result(format!("{STATUS_MARK}{status}"));
            told = status;
        }
        if began.elapsed() > LONGEST_JOB {
            return Err(Error::failed(format!("{UNIT} does not end")).hint(format!("see `journalctl -u {UNIT}`")));
        }
        sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

pub async fn run(id: String, job: Job) -> Result<Outcome> {
    let outcome = || read::<Outcome>("outcome").filter(|outcome| outcome.id == id);
    await_idle().await?;
    if outcome().is_none() {
        Disk::system().write(file("job"), &serde_json::to_string(&(&id, job)).context("the job")?, 0o600)?;
        Disk::system().remove(STATUS)?;
        // `--wait` would need D-Bus, which a node may lack.
        let arguments =
            ["--quiet", "--collect", "--description=kubewinch upgrade cluster", "--unit", UNIT, AGENT, "agent", "work"];
        system::run("systemd-run", &arguments, Duration::from_secs(30)).await?;
        await_idle().await?;
    }
    outcome().ok_or_else(|| {
        Error::failed(format!("{UNIT} ended with no result")).hint(format!("see `journalctl -u {UNIT}` there"))
    })
}

/// The unit's own process.
pub async fn work() -> Result<()> {
    let (id, job): (String, Job) = read("job").ok_or_else(|| Error::failed("there is no job"))?;
    report::copy_status_to(STATUS);
    let (error, intact) = match job {
        Job::Command { arguments } => (kubewinch(&arguments).await.err(), false),
        Job::Kubelet { arguments, release } => kubelet::replace(&release, kubewinch(&arguments)).await,
        Job::RestoreKubelet => {
            kubelet::give_up(Error::failed(format!(
                "The kubelet's journal says:\n{}",
                system::kubelet_complaints().await
            )))
            .await
        }
    };
    let (error, hint) = error.map(|error| (error.cause, error.hint)).unzip();
    let outcome = Outcome { id, error, hint: hint.flatten(), intact };
    Disk::system().write(file("outcome"), &serde_json::to_string(&outcome).context("the outcome")?, 0o600)
}

/// Its progress goes to the unit's journal, and its error to the coordinator.
async fn kubewinch(arguments: &[String]) -> Result<()> {
    let output = Command::new(AGENT)
        .args(arguments)
        .stdout(std::process::Stdio::inherit())
        .stderr(std::process::Stdio::piped())
        .spawn();
    let output = output.context(AGENT)?.wait_with_output().await.context(AGENT)?;
    let said = String::from_utf8_lossy(&output.stderr);
    report::note(said.trim_end());
    if output.status.success() {
        return Ok(());
    }
    let error = said.split_once("\nerror: ").map(|(_, error)| error).or(said.strip_prefix("error: "));
    let error =
        error.map_or_else(|| format!("kubewinch ended with {}", output.status), |error| error.trim().to_owned());
    Err(error.rsplit_once("\nhint: ").map_or(Error::failed(&error), |(cause, hint)| Error::failed(cause).hint(hint)))
}
