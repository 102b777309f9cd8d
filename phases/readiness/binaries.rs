//! Has the target's own binaries judge the flags and feature gates, for each release whose kubeadm was asked.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use tokio::process::Command;

use crate::checks::settings::{self, Source};
use crate::checks::{self, CheckContext, Finding, Severity};
use crate::error::{Error, Result};
use crate::facts::Node;
use crate::host::cri::{HostMount, ImageCommand, Runtime};
use crate::host::system;
use crate::kubeadm::addons::Addon;
use crate::kubeadm::generated::Generated;
use crate::kubeadm::kubelet_flags::PAUSE_IMAGE;
use crate::kubeadm::manifest::{Manifest, container_flags};
use crate::kubeadm::rejections::{self, Exit, Flag, GATES, Reason, gate_setting};
use crate::model::{Component, Image, Version, paths};
use crate::pipeline::Upgrade;

const KUBELET: &str = "kubelet";
const TIMEOUT: Duration = Duration::from_secs(60);

/// A flag that the operator has set, and where.
struct Setting<'a> {
    flag: Flag,
    source: &'a Source,
}

pub async fn findings(upgrade: &Upgrade<'_>, context: &CheckContext<'_>) -> Vec<Finding> {
    if upgrade.facts.generated.is_empty() {
        return Vec::new();
    }
    let (sources, mut questions) = (settings::sources(context), Vec::new());
    for (version, generated) in &upgrade.facts.generated {
        let programs = Component::KUBERNETES.map(Component::name).into_iter().chain([Addon::KubeProxy.name(), KUBELET]);
        for program in programs {
            let settings = own_settings(upgrade, version, &sources, program);
            // In a roll, a node has the kubelets of only those versions that it will run.
            let is_skipped = program == KUBELET && generated.kubelet.is_none() && generated.kubeadm.is_none();
            if !settings.is_empty() && !is_skipped {
                questions.push(judge(context, upgrade, (version, generated), program, settings));
            }
        }
    }
    join_all(questions).await.concat()
}

/// The flags for one program to judge: all but those that kubeadm sets or removes itself.
fn own_settings<'a>(upgrade: &Upgrade, version: &Version, sources: &'a [Source], program: &str) -> Vec<Setting<'a>> {
    let generated = upgrade.facts.generated.values();
    let by_kubeadm: BTreeSet<_> = generated.flat_map(|generated| generated_flags(generated, program)).collect();
    let removed: Vec<_> = upgrade.removed_kubelet_flags(version).chain([PAUSE_IMAGE]).collect();
    let mut settings = Vec::new();
    for source in sources {
        // kube-proxy looks at its gates only once it has a configuration file. The API server knows the same ones.
        let gates_judge =
            if source.component == Addon::KubeProxy.name() { Component::ApiServer.name() } else { source.component };
        let gates =
            source.entries(GATES).filter(|_| program == gates_judge).map(|entry| (GATES.to_owned(), entry.to_owned()));
        let flags = source.flags.iter().filter(|flag @ (name, _)| {
            let is_removed = source.place == paths::KUBELET_FLAGS && removed.contains(&name.as_str());
            let is_stock = source.place != settings::EXTRA_ARGS && by_kubeadm.contains(*flag);
            program == source.component && name != GATES && !is_stock && !is_removed
        });
        settings.extend(flags.cloned().chain(gates).map(|flag| Setting { flag, source }));
    }
    settings
}

fn generated_flags(generated: &Generated, program: &str) -> Vec<Flag> {
    let proxy = Some(Addon::KubeProxy).filter(|proxy| proxy.name() == program);
    let proxy = proxy.and_then(|proxy| Some(container_flags(proxy.container(generated.object(&proxy.workload())?))));
    let pod = generated.pods.iter().find(|(component, _)| component.name() == program);
    proxy.or(pod.map(|(component, pod)| Manifest::of(*component, pod.clone()).flags())).unwrap_or_default()
}

async fn judge(
    context: &CheckContext<'_>,
    upgrade: &Upgrade<'_>,
    (version, generated): (&Version, &Generated),
    program: &str,
    settings: Vec<Setting<'_>>,
) -> Vec<Finding> {
    let start = async |arguments: Vec<String>| match &generated.kubelet {
        _ if program != KUBELET => start_image(context, upgrade, version, program, arguments).await,
        Some(path) => run_kubelet(path, arguments).await,
        None => Err(Error::failed("it is not on this host").hint("put that kubelet beside the kubeadm")),
    };
    let flags: BTreeSet<_> = settings.iter().map(|setting| setting.flag.clone()).collect();
    let rejected = match rejections::find(program, flags.into_iter().collect(), start).await {
        Ok(rejected) => rejected,
        Err(Error { cause, hint, .. }) => {
            let message = format!("{program} {version} has not judged its flags and gates: {cause}");
            let fix = hint.unwrap_or_else(|| "compare your settings with that release's notes".into());
            return vec![Finding::blocker(checks::COMPONENT_FLAGS, message, fix).with_severity(Severity::Unchecked)];
        }
    };
    let describe = |Setting { flag: flag @ (name, value), source }: &Setting| {
        let (_, reason) = rejected.iter().find(|(found, _)| found == flag)?;
        let ((gate, is_on), remove) = (gate_setting(value), || "remove it there".to_owned());
        let (message, fix) = match reason {
            Reason::UnknownFlag => (source.lacks(version, &format!("flag --{name}")), remove()),
            Reason::UnknownGate => (source.lacks(version, &format!("feature gate {gate}")), remove()),
            Reason::LockedGate => (source.locks(version, gate, is_on), remove()),
            Reason::Dependency(dependent, needed) => {
                (source.breaks_dependency(version, dependent, needed), settings::dependency_fix(dependent, needed))
            }
        };
        let check = if name == GATES { checks::FEATURE_GATES } else { checks::COMPONENT_FLAGS };
        Some(Finding::blocker(check, message, fix).with_severity(source.severity))
    };
    settings.iter().filter_map(describe).collect()
}

/// Runs a component from its image of this version. It pulls nothing.
async fn start_image(
    context: &CheckContext<'_>,
    upgrade: &Upgrade<'_>,
    version: &Version,
    program: &str,
    arguments: Vec<String>,
) -> Result<Exit> {
    let node = upgrade.node().filter(|_| upgrade.request.capture.is_none());
    let node = node.ok_or_else(|| Error::failed("that takes a control plane's container runtime"))?;
    let component = Component::KUBERNETES.into_iter().find(|component| component.name() == program);
    let planned = component.and_then(|component| context.manifest(component));
    let configured = upgrade.config().kubernetes_image(program, version);
    let image = match planned.as_ref().map(Manifest::image) {
        Some(image) if Image::parse(image).version().as_ref() == Some(version) => image.to_owned(),
        Some(image) => format!("{}:{}", Image::parse(image).repository, version.tag()),
        None => configured,
    };
    if !Runtime::at(&node.cri_socket)?.has_image(&image).await {
        return Err(Error::failed("its image is not on the node").hint("the real run asks it, before its first change"));
    }
    run_image(node, &image, std::iter::once(program.to_owned()).chain(arguments).collect(), Vec::new()).await
}

pub(super) async fn run_image(node: &Node, image: &str, command: Vec<String>, mounts: Vec<HostMount>) -> Result<Exit> {
    let uses_systemd = node.kubelet_settings().effective.config["cgroupDriver"] == "systemd";
    let exit = Runtime::at(&node.cri_socket)?.run_once(&ImageCommand { image, command, mounts, uses_systemd }).await?;
    Ok(Exit { succeeded: exit.exit_code == 0, output: exit.log.join("\n") })
}

pub(super) async fn run_kubelet(binary: &Path, arguments: Vec<String>) -> Result<Exit> {
    let mut command = Command::new(binary);
    command.args(arguments).env_clear();
    let output = system::run_to_end(command, KUBELET, TIMEOUT).await?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    Ok(Exit { succeeded: output.status.success(), output: text })
}
