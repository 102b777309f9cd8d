//! Runs a command once in an image, through the CRI, on the host's network.

use std::path::{Path, PathBuf};
use std::time::Duration;

use prost::Message;

use super::messages::{ById, ImageSpec};
use super::{CALL_TIMEOUT, ContainerExit, Runtime};
use crate::error::{Context, Error, Result, within};
use crate::host::grpc::Nothing;

/// The kubelet kills pods that it does not know, every two seconds. The command is started again if that happens.
const ATTEMPTS: usize = 5;
const RUN_TIMEOUT: Duration = Duration::from_secs(60);
const EXITED: i32 = 2;
const NODE_NAMESPACE: i32 = 2;
/// The SELinux type that may use the host's files as they are. Relabelling them could lock etcd out of its own data.
const SUPER_PRIVILEGED: &str = "spc_t";
const NAME: &str = "kubewinch-check";

/// A command, and the image to run it in.
pub struct ImageCommand<'a> {
    pub image: &'a str,
    pub command: Vec<String>,
    pub mounts: Vec<HostMount>,
    /// Whether the kubelet's `cgroupDriver` is systemd. As in the kubelet, it counts only if the runtime lacks
    /// `RuntimeConfig`, so elsewhere it may be stale.
    pub uses_systemd: bool,
}

/// A file or directory of the host, and its path in the container.
pub struct HostMount {
    pub inside: PathBuf,
    pub host: PathBuf,
    pub read_only: bool,
}

impl Runtime {
    /// For a quick command that changes nothing, beside a running kubelet.
    pub async fn run_once(&self, command: &ImageCommand<'_>) -> Result<ContainerExit> {
        let mut outcome = Err(Error::failed("it was not started"));
        for _ in 0..ATTEMPTS {
            outcome = self.run(command, RUN_TIMEOUT).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Makes one attempt. A command that takes longer than a moment needs the kubelet stopped.
    pub async fn run(&self, command: &ImageCommand<'_>, timeout: Duration) -> Result<ContainerExit> {
        let logs = tempfile::Builder::new().prefix(NAME).tempdir_in("/run").context("cannot make a folder in /run")?;
        self.run_logging_to(logs.path(), command, timeout).await
    }

    /// The name of the folder `logs` is also the pod's UID.
    pub(super) async fn run_logging_to(
        &self,
        logs: &Path,
        command: &ImageCommand<'_>,
        timeout: Duration,
    ) -> Result<ContainerExit> {
        let &ImageCommand { image, ref command, ref mounts, uses_systemd } = command;
        let uses_systemd = self.uses_systemd().await?.unwrap_or(uses_systemd);
        let selinux = Some(Selinux { label_type: SUPER_PRIVILEGED.into() });
        let uid = logs.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let namespaces = Some(Namespaces { network: NODE_NAMESPACE });
        let sandbox_config = Some(SandboxConfig {
            metadata: Some(Metadata { name: NAME.into(), uid, namespace: "kube-system".into() }),
            log_directory: logs.display().to_string(),
            linux: Some(SandboxLinux {
                cgroup_parent: if uses_systemd { "/system.slice" } else { "" }.into(),
                security: Some(SandboxSecurity { namespaces: namespaces.clone(), selinux: selinux.clone() }),
            }),
        });
        let request = RunSandbox { config: sandbox_config.clone() };
        let sandbox: ById = self.call("/runtime.v1.RuntimeService/RunPodSandbox", request, RUN_TIMEOUT).await?;
        let config = Some(ContainerConfig {
            metadata: Some(Metadata { name: NAME.into(), ..Metadata::default() }),
            image: Some(ImageSpec::named(image)),
            command: command.to_vec(),
            mounts: mounts
                .iter()
                .map(|mount| Mount {
                    inside: mount.inside.display().to_string(),
                    host: mount.host.display().to_string(),
                    read_only: mount.read_only,
                })
                .collect(),
            log_path: "0.log".into(),
            linux: Some(ContainerLinux { security: Some(ContainerSecurity { namespaces, selinux }) }),
        });
        let request = CreateContainer { sandbox_id: sandbox.id.clone(), config, sandbox_config };
        let outcome = within(timeout, self.start_and_wait(request)).await;
        // If this fails, the kubelet's garbage collection removes the sandbox.
        let _ = self.stop_sandbox(&sandbox.id).await;
        let _ = self.call::<_, Nothing>("/runtime.v1.RuntimeService/RemovePodSandbox", sandbox, CALL_TIMEOUT).await;
        outcome
    }

    async fn start_and_wait(&self, request: CreateContainer) -> Result<ContainerExit> {
        let container: ById = self.call("/runtime.v1.RuntimeService/CreateContainer", request, RUN_TIMEOUT).await?;
        self.call::<_, Nothing>("/runtime.v1.RuntimeService/StartContainer", container.clone(), RUN_TIMEOUT).await?;
        while self.status(&container.id).await?.state != EXITED {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        match self.container_exit(&container.id).await? {
            exit if exit.exit_code >= 128 && exit.exit_code != 255 => Err(Error::failed("its container was killed")),
            exit => Ok(exit),
        }
    }
}

#[derive(Clone, PartialEq, Message)]
struct RunSandbox {
    #[prost(message, optional, tag = "1")]
    config: Option<SandboxConfig>,
}

#[derive(Clone, PartialEq, Message)]
struct SandboxConfig {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(string, tag = "3")]
    log_directory: String,
    #[prost(message, optional, tag = "8")]
    linux: Option<SandboxLinux>,
}

/// The metadata of a sandbox. That of a container has only the name.
#[derive(Clone, PartialEq, Message)]
struct Metadata {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    uid: String,
    #[prost(string, tag = "3")]
    namespace: String,
}

#[derive(Clone, PartialEq, Message)]
struct SandboxLinux {
    #[prost(string, tag = "1")]
    cgroup_parent: String,
    #[prost(message, optional, tag = "2")]
    security: Option<SandboxSecurity>,
}

#[derive(Clone, PartialEq, Message)]
struct SandboxSecurity {
    #[prost(message, optional, tag = "1")]
    namespaces: Option<Namespaces>,
    #[prost(message, optional, tag = "2")]
    selinux: Option<Selinux>,
}

#[derive(Clone, PartialEq, Message)]
struct Selinux {
    #[prost(string, tag = "3")]
    label_type: String,
}

#[derive(Clone, PartialEq, Message)]
struct Namespaces {
    #[prost(int32, tag = "1")]
    network: i32,
}

#[derive(Clone, PartialEq, Message)]
struct CreateContainer {
    #[prost(string, tag = "1")]
    sandbox_id: String,
    #[prost(message, optional, tag = "2")]
    config: Option<ContainerConfig>,
    #[prost(message, optional, tag = "3")]
    sandbox_config: Option<SandboxConfig>,
}

#[derive(Clone, PartialEq, Message)]
struct ContainerConfig {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(message, optional, tag = "2")]
    image: Option<ImageSpec>,
    #[prost(string, repeated, tag = "3")]
    command: Vec<String>,
    #[prost(message, repeated, tag = "7")]
    mounts: Vec<Mount>,
    #[prost(string, tag = "11")]
    log_path: String,
    #[prost(message, optional, tag = "15")]
    linux: Option<ContainerLinux>,
}

#[derive(Clone, PartialEq, Message)]
struct Mount {
    #[prost(string, tag = "1")]
    inside: String,
    #[prost(string, tag = "2")]
    host: String,
    #[prost(bool, tag = "3")]
    read_only: bool,
}

#[derive(Clone, PartialEq, Message)]
struct ContainerLinux {
    #[prost(message, optional, tag = "2")]
    security: Option<ContainerSecurity>,
}

#[derive(Clone, PartialEq, Message)]
struct ContainerSecurity {
    #[prost(message, optional, tag = "3")]
    namespaces: Option<Namespaces>,
    #[prost(message, optional, tag = "4")]
    selinux: Option<Selinux>,
}
