//! Collects every component's flags from all the places that set them, for the checks of flags, feature gates and
//! admission plugins.

use super::{CheckContext, Severity};
use crate::kubeadm::addons::Addon;
use crate::kubeadm::kubelet_flags;
use crate::kubeadm::manifest::container_flags;
use crate::kubeadm::release::Change;
use crate::kubeadm::removals::Setting;
use crate::kubeadm::shape::flag_values;
use crate::model::json::JsonExt;
use crate::model::{Component, Version, paths};
use crate::yaml;

/// The flags that one place, such as a manifest or a ConfigMap, sets for one component.
pub struct Source {
    pub component: &'static str,
    pub place: String,
    pub flags: Vec<(String, String)>,
    /// The severity of a finding in this place. A setting on another node does not block this node's upgrade.
    pub severity: Severity,
}

impl Source {
    /// The comma-separated entries of every occurrence of a flag.
    pub fn entries<'a>(&'a self, flag: &'a str) -> impl Iterator<Item = &'a str> {
        let values = self.flags.iter().filter(move |(name, _)| name == flag);
        values.flat_map(|(_, value)| value.split(',')).map(str::trim).filter(|entry| !entry.is_empty())
    }

    pub fn fix(&self, setting: Setting, name: &str, version: &Version) -> String {
        match setting.nearest(name, version) {
            Some(nearest) => format!("did you mean {nearest}? If not, remove it"),
            None => "remove it there".to_owned(),
        }
    }
}

pub fn sources(context: &CheckContext) -> Vec<Source> {
    let mut sources = Vec::new();
    let mut add =
        |component, place: String, flags, severity| sources.push(Source { component, place, flags, severity });
    for component in Component::KUBERNETES.into_iter().filter(|_| context.cluster().is_some()) {
        let configured: Vec<_> = context
            .config
            .extra_args(component)
            .iter()
            .map(|arg| (arg.name.replace('_', "-"), arg.value.clone()))
            .collect();
        let local = context.manifest(component).map(|manifest| manifest.flags());
        let own = |flags: Vec<_>| flags.into_iter().filter(|flag| !configured.contains(flag)).collect::<Vec<_>>();
        // A patch or a local edit may have removed a flag that `extraArgs` sets.
        let in_effect = configured.iter().filter(|flag| local.as_ref().is_none_or(|local| local.contains(flag)));
        add(
            component.name(),
            "the ClusterConfiguration's extraArgs".into(),
            in_effect.cloned().collect(),
            Severity::Blocker,
        );
        let present = context.node().and_then(|node| node.manifest(component).ok()).map(|manifest| manifest.flags());
        let (in_file, added) =
            own(local.unwrap_or_default()).into_iter().partition(|flag| present.iter().any(|all| all.contains(flag)));
        add(component.name(), component.manifest().display().to_string(), in_file, Severity::Blocker);
        add(component.name(), format!("this run's patches for {component}"), added, Severity::Blocker);
        for (node, pod) in context.facts.mirror_pods(component).filter(|(node, _)| !context.is_here(node)) {
            if let Some(severity) = context.other_nodes {
                add(component.name(), format!("its manifest on {node}"), own(pod.flags()), severity);
            }
        }
    }
    if let Some(node) = context.node() {
        add(
            "kubelet",
            "the kubelet's systemd unit".into(),
            flag_values(node.kubelet.unit_settings.split_whitespace()),
            Severity::Blocker,
        );
        let mut files: Vec<_> = node.kubelet.environment_files.iter().map(|path| path.as_path()).collect();
        files.push(paths::KUBELET_FLAGS.as_ref());
        for path in files {
            let mut flags = kubelet_flags::parse(context.file(path).unwrap_or_default());
            // The pause image flag is ignored in kubeadm's own file: the later upgrade to the release that rejects it
            // also removes it.
            let is_migrated = path.ends_with(paths::KUBELET_FLAGS) && !context.target.has(Change::NoPauseFlag);
            flags.retain(|(name, _)| !is_migrated || name != kubelet_flags::PAUSE_IMAGE);
            add("kubelet", path.display().to_string(), flags, Severity::Blocker);
        }
    }
    match context.node_kubelet_config() {
        Some(config) => add("kubelet", paths::KUBELET_CONFIG.into(), gates_of(&config), Severity::Blocker),
        None => add("kubelet", "ConfigMap kubelet-config".into(), gates_of(context.kubelet_config), Severity::Blocker),
    }
    let proxy = Addon::KubeProxy;
    if let Some((workload, config_map)) =
        context.facts.object(&proxy.workload()).zip(context.facts.object(&proxy.config_map()))
    {
        add(proxy.name(), "DaemonSet kube-proxy".into(), container_flags(proxy.container(workload)), Severity::Blocker);
        let config = yaml::parse(config_map["data"]["config.conf"].text(""), "").unwrap_or_default();
        add(proxy.name(), "ConfigMap kube-proxy".into(), gates_of(&config), Severity::Blocker);
    }
    sources
}

/// Converts a configuration file's `featureGates` to the equivalent `--feature-gates` flags.
fn gates_of(config: &serde_json::Value) -> Vec<(String, String)> {
    let gates = config["featureGates"].as_object().into_iter().flatten();
    gates.map(|(name, value)| ("feature-gates".to_owned(), format!("{name}={value}"))).collect()
}
