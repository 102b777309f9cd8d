//! Reads the cluster's configuration from the kubeadm-config and kubelet-config ConfigMaps, and from the `--config`
//! file if it holds a ClusterConfiguration.

use crate::api::Api;
use crate::error::{Error, Result};
use crate::facts::{Facts, MirrorPod, cluster};
use crate::kubeadm::cluster_config::ClusterConfig;
use crate::kubeadm::decode::Source;
use crate::kubeadm::manifest::Manifest;
use crate::kubeadm::{kubelet_config, meaning, soak};
use crate::model::json::JsonExt;
use crate::model::{ObjectRef, Version};
use crate::pipeline::{Discovery, Request, Settings};
use crate::report::diff::Change;
use crate::{report, yaml};

/// Each ConfigMap's name and key.
pub const KUBEADM: (&str, &str) = ("kubeadm-config", "ClusterConfiguration");
pub const KUBELET: (&str, &str) = ("kubelet-config", "kubelet");

pub async fn gather(discovery: &mut Discovery<'_>) -> Result<()> {
    // Reads them sequentially, because reusing the open connection is faster than opening a second one.
    for name in [KUBEADM.0, KUBELET.0] {
        let found = cluster::objects(discovery.api()?, [ObjectRef::config_map(name)]).await?;
        discovery.facts.objects.extend(found);
    }
    let settings = settings(&discovery.facts, discovery.request)?;
    if let Some(node) = discovery.facts.node.as_mut().filter(|_| settings.cluster.etcd.external.is_some()) {
        node.ignore_local_etcd();
    }
    Ok(())
}

/// Reads only the version in kubeadm-config. It is `None` if that is absent or cannot be parsed.
pub async fn stored_version(api: &Api) -> Result<Option<Version>> {
    let version = |found: serde_json::Value| {
        yaml::parse(found["data"][KUBEADM.1].as_str()?, "").ok()?.text("/kubernetesVersion").parse().ok()
    };
    Ok(api.get(&ObjectRef::config_map(KUBEADM.0)).await?.and_then(version))
}

/// The version that the cluster serves as. During a soak that is the old one, and not that of the binaries.
pub async fn served_version(api: &Api) -> Result<Version> {
    let old_version = |pod: MirrorPod| soak::old_version(&Manifest::of(pod.component, pod.pod));
    if let Some(old) = cluster::mirror_pods(api).await?.into_iter().find_map(old_version) {
        return Ok(old);
    }
    // Admission may have rejected the mirror pods.
    let (binary, served_minor) = api.version_and_served_minor().await?;
    if served_minor == binary.minor() {
        return Ok(binary);
    }
    Ok(stored_version(api).await?.filter(|stored| stored.minor() == served_minor).unwrap_or(binary))
}

pub fn settings(facts: &Facts, request: &Request) -> Result<Settings> {
    let text =
        |(name, key): (&str, &str)| facts.object(&ObjectRef::config_map(name)).map(|found| found["data"][key].text(""));
    let origin = |(name, key): (&str, &str)| format!("{} (key {key})", ObjectRef::config_map(name));
    let missing = |name| Error::invalid(format!("{} was not found", ObjectRef::config_map(name)));
    let edit = |name| format!("correct it with `kubectl -n kube-system edit configmap {name}`");

    let parse =
        |text| ClusterConfig::parse(&yaml::parse(text, &origin(KUBEADM))?, Source { name: &origin(KUBEADM), text });
    let (stored, unknown) = match text(KUBEADM).map(parse).transpose() {
        Err(_) if request.reconfigure => (None, None),
        parsed => parsed.map_err(|error| error.hint(edit(KUBEADM.0)))?.unzip(),
    };
    let cluster = match (&request.file.cluster, &stored) {
        (Some(given), _) if request.reconfigure => given.clone(),
        (Some(given), Some(stored)) if !meaning::same(&given.comparable(), &stored.comparable()) => {
            return Err(differs(&request.file.name, stored, given));
        }
        (_, Some(stored)) => stored.clone(),
        (_, None) => {
            return Err(missing(KUBEADM.0).hint("supply a ClusterConfiguration with --config FILE --reconfigure"));
        }
    };
    let kubelet = text(KUBELET).ok_or_else(|| {
        missing(KUBELET.0).hint("create it: kubectl -n kube-system create configmap kubelet-config --from-file=kubelet=/var/lib/kubelet/config.yaml")
    })?;
    let kubelet = kubelet_config::parse(kubelet, &origin(KUBELET)).map_err(|error| error.hint(edit(KUBELET.0)))?;
    let warnings = unknown.into_iter().flatten().map(|field| field.message).collect();
    let (kubelet, replaced_kubelet) = match &request.file.kubelet {
        Some(given) => (given.clone(), Some(kubelet)),
        None => (kubelet, None),
    };
    Ok(Settings { cluster, stored, kubelet, replaced_kubelet, warnings })
}

fn differs(file: &str, stored: &ClusterConfig, given: &ClusterConfig) -> Error {
    let lines = Change::of_documents(file, &stored.comparable(), &given.comparable()).excerpt(2).join("\n");
    Error::invalid(format!(
        "the ClusterConfiguration in {file} (+) differs from the stored one (-):\n{}",
        report::indent(&lines, 2)
    ))
    .hint("leave --config out to use the stored one, or add --reconfigure to apply and store the file's")
}
