//! Waits for a static pod to become healthy, by asking the container runtime and the component itself. Mirror pods are
//! not used, because they lag behind and admission can reject them.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::machine::Machine;
use crate::error::{Error, Result};
use crate::facts::probe;
use crate::kubeadm::manifest::Manifest;
use crate::model::{Component, ContainerState, Sandbox};
use crate::pki;
use crate::report::{self, Task};

pub const POLL: Duration = Duration::from_millis(100);
/// How long to wait for a sandbox before the kubelet counts as stuck. It is longer than the kubelet ever delays a pod.
const SANDBOX_TIMEOUT: Duration = Duration::from_secs(30);
/// The number of container exits that counts as a crash loop. A single exit can have a transient cause, such as a port
/// that was still in use.
const CRASH_LOOP_EXITS: usize = 2;
const LOG_LINES: usize = 8;

pub struct PodWaiter<'a> {
    pub machine: &'a dyn Machine,
    pub task: &'a Task,
    pub timeout: Duration,
}

impl PodWaiter<'_> {
    /// Returns the ready sandbox that was created from the manifest currently on disk.
    async fn current(&self, manifest: &Manifest) -> Result<Option<Sandbox>> {
        let written = self.machine.disk().modified(manifest.component.manifest())?;
        let sandboxes = self.machine.sandboxes(manifest.component).await?;
        Ok(sandboxes.into_iter().rfind(|one| one.ready && one.marker == manifest.marker && one.created >= written))
    }

    pub async fn has_pod(&self, component: Component) -> bool {
        let Ok(manifest) = probe::manifest(self.machine.disk(), component) else { return false };
        matches!(self.current(&manifest).await, Ok(Some(_)))
    }

    pub async fn is_running(&self, component: Component) -> Result<bool> {
        let manifest = probe::manifest(self.machine.disk(), component)?;
        match self.current(&manifest).await?.as_ref().and_then(Sandbox::running) {
            Some(container) => self.machine.runs_image(&container.id, manifest.image()).await,
            None => Ok(false),
        }
    }

    pub async fn container_runs(&self, component: Component, id: &str) -> bool {
        let sandboxes = self.machine.sandboxes(component).await.unwrap_or_default();
        sandboxes.iter().filter_map(Sandbox::running).any(|container| container.id == id)
    }

    /// Returns the IDs of the component's exited containers.
    pub async fn exited(&self, component: Component) -> Result<Vec<String>> {
        let containers = self.machine.sandboxes(component).await?.into_iter().flat_map(|sandbox| sandbox.containers);
        Ok(containers
            .filter(|container| container.state == ContainerState::Exited)
            .map(|container| container.id)
            .collect())
    }

    /// Waits until the pod of a newly written manifest is healthy.
    pub async fn healthy(&self, component: Component, ignored_exits: &[String]) -> Result<()> {
        let manifest = probe::manifest(self.machine.disk(), component)?;
        self.wait_until_healthy(&manifest, ignored_exits, async || self.current(&manifest).await).await
    }

    /// Waits until the newest pod is healthy, even if it was created before its manifest was last written.
    async fn healthy_in_place(&self, component: Component, ignored_exits: &[String]) -> Result<()> {
        let manifest = probe::manifest(self.machine.disk(), component)?;
        let newest = async || Ok(self.machine.sandboxes(component).await?.into_iter().rfind(|sandbox| sandbox.ready));
        self.wait_until_healthy(&manifest, ignored_exits, newest).await
    }

    pub async fn verify(&self, component: Component) -> Result<()> {
        self.healthy_in_place(component, &self.exited(component).await?).await
    }

    /// Polls the sandbox that `find` returns until the component is healthy, crashes repeatedly or times out. If no
    /// sandbox appears, restarts the kubelet once.
    async fn wait_until_healthy(
        &self,
        manifest: &Manifest,
        ignored_exits: &[String],
        find: impl AsyncFn() -> Result<Option<Sandbox>>,
    ) -> Result<()> {
        let (component, began) = (manifest.component, Instant::now());
        let (mut progressed, mut has_restarted_kubelet) = (began, false);
        let (mut exits, mut seen) = (Vec::new(), BTreeSet::new());
        loop {
            let sandbox = find().await;
            let state = match &sandbox {
                Err(error) => error.cause.clone(),
                Ok(None) => "the kubelet has not started its pod".to_owned(),
                Ok(Some(sandbox)) => match self.check_health(manifest, sandbox).await {
                    Ok(()) => return Ok(()),
                    Err(error) => error.cause,
                },
            };
            for container in sandbox.iter().flatten().flat_map(|sandbox| &sandbox.containers) {
                if container.state == ContainerState::Exited
                    && !ignored_exits.contains(&container.id)
                    && !exits.contains(&container.id)
                {
                    exits.push(container.id.clone());
                }
            }
            if let Some(last) = exits.get(CRASH_LOOP_EXITS - 1) {
                return Err(self.crash_error(component, last).await);
            }
            self.task.status(&format!("{component}: {state}"));
            if seen.insert(state.clone()) {
                progressed = Instant::now();
            }
            if progressed.elapsed() > self.timeout || began.elapsed() > self.timeout * 3 {
                return Err(self.timeout_error(component, began.elapsed(), &state).await);
            }
            if matches!(sandbox, Ok(None))
                && began.elapsed() > SANDBOX_TIMEOUT * (1 + 2 * u32::from(has_restarted_kubelet))
            {
                if std::mem::replace(&mut has_restarted_kubelet, true) {
                    return Err(self.timeout_error(component, began.elapsed(), &state).await);
                }
                self.restart_stuck_kubelet(component).await?;
            }
            sleep(POLL).await;
        }
    }

    async fn check_health(&self, manifest: &Manifest, sandbox: &Sandbox) -> Result<()> {
        let container = sandbox.running().ok_or_else(|| Error::failed("its container is not running"))?;
        self.machine.health(manifest).await?;
        if !self.machine.runs_image(&container.id, manifest.image()).await? {
            return Err(Error::failed(format!("its container does not run {}", manifest.image())));
        }
        Ok(())
    }

    /// Stops the component's pods and restarts the kubelet.
    ///
    /// A kubelet that has not reached an API server since it started ignores the removal of a static pod, and so never
    /// starts the replacement. After a restart it has no old pod to wait for.
    pub async fn restart_stuck_kubelet(&self, component: Component) -> Result<()> {
        report::warn(format!("the kubelet is not acting on the manifest of {component}; restarting the kubelet"));
        for sandbox in self.machine.sandboxes(component).await?.iter().filter(|sandbox| sandbox.ready) {
            if let Some(container) = sandbox.running() {
                self.machine.stop_container(&container.id, Duration::from_secs(5)).await?;
            }
            self.machine.stop_sandbox(&sandbox.id).await?;
        }
        self.machine.restart_kubelet().await
    }

    /// Stops the component's container, and waits until the kubelet has started a healthy new one.
    pub async fn restart(&self, component: Component) -> Result<()> {
        const GRACE: Duration = Duration::from_secs(3);
        const BACK_OFF: Duration = Duration::from_secs(6);
        let sandboxes = self.machine.sandboxes(component).await?;
        for container in sandboxes.iter().filter_map(Sandbox::running) {
            self.machine.stop_container(&container.id, GRACE).await?;
        }
        let ignored_exits = self.exited(component).await?;
        let stopped = Instant::now();
        while !self.machine.sandboxes(component).await?.iter().any(|sandbox| sandbox.running().is_some()) {
            // A container in CrashLoopBackOff waits for up to five minutes. Restarting the kubelet resets the back-off.
            if stopped.elapsed() > BACK_OFF {
                self.machine.restart_kubelet().await?;
                break;
            }
            sleep(POLL).await;
        }
        self.healthy_in_place(component, &ignored_exits).await
    }

    /// Waits until the component serves the certificate in `path`.
    pub async fn certificate(&self, component: Component, path: &Path) -> Result<()> {
        // The API server reloads its certificate at least once a minute.
        const RELOAD: Duration = Duration::from_secs(75);
        let disk = self.machine.disk();
        let Some(address) = probe::manifest(disk, component)?.listener() else { return Ok(()) };
        let (wanted, began) = (pki::first_certificate(&disk.require(path)?, path)?, Instant::now());
        while self.machine.served_certificate(address).await.as_ref() != Some(&wanted) {
            if began.elapsed() > RELOAD {
                return Err(Error::failed(format!("{component} does not serve {} at {address}", path.display()))
                    .hint("check which certificate its manifest names, and restart it"));
            }
            sleep(POLL * 2).await;
        }
        Ok(())
    }

    async fn crash_error(&self, component: Component, container: &str) -> Error {
        let exit = self.machine.container_exit(container).await.unwrap_or_default();
        let head =
            format!("{component} keeps exiting (status {}, {}). Its last log lines:", exit.exit_code, exit.reason);
        Error::failed(format!("{head}\n{}", report::indent(&last_log_lines(&exit.log), 2)))
    }

    async fn timeout_error(&self, component: Component, waited: Duration, state: &str) -> Error {
        let log = self.machine.kubelet_log().await;
        let about: Vec<_> =
            log.lines().filter(|line| line.starts_with('E') && line.contains(component.name())).collect();
        let last_error =
            about.last().map(|line| format!("\nThe kubelet's last error about it:\n  {line}")).unwrap_or_default();
        Error::failed(format!(
            "{component} was not healthy after {} s; last seen: {state}{last_error}",
            waited.as_secs()
        ))
    }
}

/// Returns the log lines that explain a crash. These are the last lines, unless a usage text or a stack trace follows
/// the fatal error; then they start at that error.
fn last_log_lines(log: &[String]) -> String {
    // At a higher verbosity a component lists every flag as it starts.
    let log: Vec<_> = log.iter().filter(|line| !line.contains("] FLAG: --")).collect();
    let is_reason = |line: &&String| {
        ["Error:", "panic:", "fatal error:", "flag provided", "F0", "F1"].iter().any(|start| line.starts_with(start))
    };
    let start = log.iter().rposition(is_reason).unwrap_or(usize::MAX).min(log.len().saturating_sub(LOG_LINES));
    log[start..].iter().take(LOG_LINES).map(|line| console::truncate_str(line, 600, "…")).collect::<Vec<_>>().join("\n")
}
