//! Waiting for a component, by what the runtime and the component itself say. Mirror pods lag and can be refused.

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
/// Longer than the kubelet ever puts a pod off.
const NO_SANDBOX: Duration = Duration::from_secs(30);
/// One exit may be bad luck, such as a port that was not yet free.
const CRASHES: usize = 2;
const LOG_LINES: usize = 8;

pub struct PodWaiter<'a> {
    pub machine: &'a dyn Machine,
    pub task: &'a Task,
    pub timeout: Duration,
}

impl PodWaiter<'_> {
    /// The sandbox that was made from the manifest now on disk.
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

    pub async fn exited(&self, component: Component) -> Result<Vec<String>> {
        let containers = self.machine.sandboxes(component).await?.into_iter().flat_map(|sandbox| sandbox.containers);
        Ok(containers
            .filter(|container| container.state == ContainerState::Exited)
            .map(|container| container.id)
            .collect())
    }

    /// Waits for the pod of a manifest that has just been written.
    pub async fn healthy(&self, component: Component, ignored_exits: &[String]) -> Result<()> {
        let manifest = probe::manifest(self.machine.disk(), component)?;
        self.settle(&manifest, ignored_exits, async || self.current(&manifest).await).await
    }

    /// Waits for a pod that may be older than its manifest's last write.
    async fn healthy_in_place(&self, component: Component, ignored_exits: &[String]) -> Result<()> {
        let manifest = probe::manifest(self.machine.disk(), component)?;
        let newest = async || Ok(self.machine.sandboxes(component).await?.into_iter().rfind(|sandbox| sandbox.ready));
        self.settle(&manifest, ignored_exits, newest).await
    }

    pub async fn verify(&self, component: Component) -> Result<()> {
        self.healthy_in_place(component, &self.exited(component).await?).await
    }

    async fn settle(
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
                Ok(Some(sandbox)) => match self.condition(manifest, sandbox).await {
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
            if let Some(last) = exits.get(CRASHES - 1) {
                return Err(self.crash(component, last).await);
            }
            self.task.status(&format!("{component}: {state}"));
            if seen.insert(state.clone()) {
                progressed = Instant::now();
            }
            if progressed.elapsed() > self.timeout || began.elapsed() > self.timeout * 3 {
                return Err(self.timeout(component, began.elapsed(), &state).await);
            }
            if matches!(sandbox, Ok(None)) && began.elapsed() > NO_SANDBOX * (1 + 2 * u32::from(has_restarted_kubelet))
            {
                if std::mem::replace(&mut has_restarted_kubelet, true) {
                    return Err(self.timeout(component, began.elapsed(), &state).await);
                }
                self.restart_stuck_kubelet(component).await?;
            }
            sleep(POLL).await;
        }
    }

    async fn condition(&self, manifest: &Manifest, sandbox: &Sandbox) -> Result<()> {
        let container = sandbox.running().ok_or_else(|| Error::failed("its container is not running"))?;
        self.machine.health(manifest).await?;
        if !self.machine.runs_image(&container.id, manifest.image()).await? {
            return Err(Error::failed(format!("its container does not run {}", manifest.image())));
        }
        Ok(())
    }

    /// A kubelet that has not reached an API server since it started ignores the removal of a
    /// static pod, and so never starts its successor. A fresh one has no such pod to wait for.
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

    /// Ends the container and lets the kubelet start another.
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
            // A component that has been crashing is held back for up to five minutes, which a new kubelet forgets.
            if stopped.elapsed() > BACK_OFF {
                self.machine.restart_kubelet().await?;
                break;
            }
            sleep(POLL).await;
        }
        self.healthy_in_place(component, &ignored_exits).await
    }

    pub async fn certificate(&self, component: Component, path: &Path) -> Result<()> {
        // The API server looks at its certificate at least once a minute.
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

    async fn crash(&self, component: Component, container: &str) -> Error {
        let ending = self.machine.container_exit(container).await.unwrap_or_default();
        let head =
            format!("{component} keeps exiting (status {}, {}). Its last log lines:", ending.exit_code, ending.reason);
        Error::failed(format!("{head}\n{}", report::indent(&last_log_lines(&ending.log), 2)))
    }

    async fn timeout(&self, component: Component, waited: Duration, state: &str) -> Error {
        let log = self.machine.kubelet_log().await;
        let about: Vec<_> =
            log.lines().filter(|line| line.starts_with('E') && line.contains(component.name())).collect();
        let said = about.last().map(|line| format!("\nThe kubelet said:\n  {line}")).unwrap_or_default();
        Error::failed(format!("{component} was not healthy after {} s; last seen: {state}{said}", waited.as_secs()))
    }
}

/// The lines that say why, which a usage text or a stack trace may have pushed far from the end.
fn last_log_lines(log: &[String]) -> String {
    // At a higher verbosity a component lists every flag as it starts.
    let log: Vec<_> = log.iter().filter(|line| !line.contains("] FLAG: --")).collect();
    let is_reason = |line: &&String| {
        ["Error:", "panic:", "fatal error:", "flag provided", "F0", "F1"].iter().any(|start| line.starts_with(start))
    };
    let start = log.iter().rposition(is_reason).unwrap_or(usize::MAX).min(log.len().saturating_sub(LOG_LINES));
    log[start..].iter().take(LOG_LINES).map(|line| console::truncate_str(line, 600, "…")).collect::<Vec<_>>().join("\n")
}
