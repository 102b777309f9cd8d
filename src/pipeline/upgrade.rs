//! The read-only input of the planning phases: the request, facts, configuration and versions.

use serde_json::Value;

use super::{Command, Request};
use crate::error::{Error, Result};
use crate::facts::{Facts, Node};
use crate::kubeadm::cluster_config::ClusterConfig;
use crate::kubeadm::release::Release;
use crate::kubeadm::{PINNED_ETCD, kubelet_config, skew, soak};
use crate::model::{Component, ObjectRef, Version};

/// The cluster's configuration, parsed.
#[derive(Default)]
pub struct Settings {
    /// The ClusterConfiguration in effect: the one in ConfigMap kubeadm-config, or with `--reconfigure` the one in
    /// `--config`.
    pub cluster: ClusterConfig,
    pub stored: Option<ClusterConfig>,
    /// The KubeletConfiguration in effect: the one in ConfigMap kubelet-config, or the one that a sync will store.
    pub kubelet: Value,
    /// The stored KubeletConfiguration, if a sync replaces it.
    pub replaced_kubelet: Option<Value>,
    pub warnings: Vec<String>,
}

impl Settings {
    /// The paths of the stored settings that the configuration in effect lacks. A kubelet setting that kubeadm
    /// fills in again does not count.
    pub fn dropped(&self) -> Vec<String> {
        fn missing(path: &str, old: &Value, new: &Value) -> Vec<String> {
            match old {
                Value::Object(fields) => {
                    fields.iter().flat_map(|(name, old)| missing(&format!("{path}.{name}"), old, &new[name])).collect()
                }
                _ => new.is_null().then(|| path[1..].to_owned()).into_iter().collect(),
            }
        }
        let cluster =
            self.stored.iter().flat_map(|stored| missing("", &stored.comparable(), &self.cluster.comparable()));
        let given = || kubelet_config::defaulted(&self.kubelet, &self.cluster, &Release::newest());
        cluster.chain(self.replaced_kubelet.iter().flat_map(|stored| missing("", stored, &given()))).collect()
    }
}

pub struct Upgrade<'a> {
    pub request: &'a Request,
    pub facts: &'a Facts,
    pub settings: Settings,
    pub running: Release,
    pub target: Release,
    /// The final version. It differs from `target` only in a plan over several minors.
    pub destination: Release,
}

impl<'a> Upgrade<'a> {
    pub fn new(
        request: &'a Request,
        facts: &'a Facts,
        mut settings: Settings,
        wanted: Option<&Version>,
    ) -> Result<Self> {
        let (running, destination) = Self::versions(request, facts, &settings, wanted)?;
        let with_generated = |release: Release| {
            let generated = facts.generated.get(&release.version).cloned();
            release.with_generated(generated)
        };
        let destination = match destination {
            Some(version) => with_generated(Release::target(&version)?).require_known()?,
            None => Release::nearest(&running),
        };
        let target = match request.command {
            Command::Plan | Command::Check if facts.cluster.is_some() => {
                with_generated(Release::nearest(&request.hops(&running, &destination.version)[0]))
            }
            _ => destination.clone(),
        };
        // Skips the skew check for a kubelet upgrade, which `upgrade cluster` previews while the control plane may
        // still be several minors behind.
        if facts.cluster.is_some() && request.kubelet_binaries.is_none() {
            skew::require_one_step(&running, &target.version)?;
        } else if facts.cluster.is_none() && request.command == Command::Apply {
            return Err(Error::refused("this is a worker, and `upgrade apply` runs on a control plane")
                .hint("run `kubewinch upgrade node` here"));
        }
        let stored = facts.object(&ObjectRef::config_map("kubeadm-config"));
        if let Some(pinned) = stored.and_then(|stored| stored["metadata"]["annotations"][PINNED_ETCD].as_str()) {
            settings.cluster.unpin_etcd(pinned, &target);
        }
        Ok(Self { request, facts, settings, running: Release::nearest(&running), target, destination })
    }

    /// Returns the running version, and the one that was asked for or that the command implies.
    pub fn versions(
        request: &Request,
        facts: &Facts,
        settings: &Settings,
        wanted: Option<&Version>,
    ) -> Result<(Version, Option<Version>)> {
        let stored = || settings.stored.as_ref().unwrap_or(&settings.cluster).kubernetes_version.parse::<Version>();
        let stored = || stored().map_err(|error| error.within("kubernetesVersion in ConfigMap kubeadm-config"));
        let running = running_version(facts).map_or_else(stored, Ok)?;
        let destination = match (wanted, request.command) {
            (Some(version), _) => Some(version.clone()),
            // Takes the newer version, because after a run that failed half way kubeadm-config still has the old one.
            (None, Command::Diff) => Some(stored()?.max(running.clone())),
            (None, Command::Node) => Some(stored()?),
            (None, _) => None,
        };
        Ok((running, destination))
    }

    /// The kubelet flags that the kubeadm of this version, or of an earlier one on the way, takes out of its file.
    pub fn removed_kubelet_flags(&self, version: &Version) -> impl Iterator<Item = &'a str> {
        let nodes = self.facts.generated.range(..=version).filter_map(|(_, generated)| generated.node.as_ref());
        nodes.flat_map(|node| &node.removed_flags).map(String::as_str)
    }

    pub fn config(&self) -> &ClusterConfig {
        &self.settings.cluster
    }

    pub fn node(&self) -> Option<&'a Node> {
        self.facts.node.as_ref()
    }
}

/// Returns the version that this node's API server serves as, or on a worker that of its kubelet.
/// Falls back to the cluster's version.
pub fn running_version(facts: &Facts) -> Option<Version> {
    let own = facts.node.as_ref().and_then(|node| match node.control_plane {
        true => {
            soak::without(node.manifest(Component::ApiServer).ok()?).version().filter(|version| version.major() == 1)
        }
        false => node.kubelet.reported.clone(),
    });
    own.or_else(|| facts.api_server_versions().into_values().max())
        .or(facts.cluster.as_ref().map(|cluster| cluster.version.clone()))
}

#[cfg(test)]
#[test]
fn settings_that_a_given_file_lacks_are_named() {
    use crate::kubeadm::cluster_config::config;
    let settings = Settings {
        stored: Some(config("controlPlaneEndpoint: lb\nnetworking: {podSubnet: 10.1.0.0/16}\nclusterName: a")),
        cluster: config("clusterName: b"),
        kubelet: serde_json::json!({"eventBurst": 1}),
        replaced_kubelet: Some(serde_json::json!({"maxPods": 150, "cgroupDriver": "systemd"})),
        ..Settings::default()
    };
    assert_eq!(settings.dropped(), ["controlPlaneEndpoint", "networking.podSubnet", "maxPods"]);
}
