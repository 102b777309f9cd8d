//! Collects every component's flags from all the places that set them, for the checks of flags, feature gates and
//! admission plugins.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{CheckContext, Severity};
use crate::kubeadm::addons::Addon;
use crate::kubeadm::kubelet_flags;
use crate::kubeadm::manifest::container_flags;
use crate::kubeadm::release::Change;
use crate::kubeadm::removals::Setting;
use crate::model::json::JsonExt;
use crate::model::{Component, Version, paths};
use crate::yaml;

pub const HIDDEN_METRICS: &str = "show-hidden-metrics-for-version";
pub const EXTRA_ARGS: &str = "the ClusterConfiguration's extraArgs";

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

    /// Says that this version has no such flag or gate.
    pub fn lacks(&self, version: &Version, what: &str) -> String {
        format!("{} {version} has no {what}, which is set in {}", self.component, self.place)
    }

    /// Says that this version locks a gate to the opposite of the value that is set here.
    pub fn locks(&self, version: &Version, gate: &str, is_on: bool) -> String {
        let Self { component, place, .. } = self;
        format!("{component} {version} locks the feature gate {gate} to {}, but {place} sets it to {is_on}", !is_on)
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
        let configured: BTreeSet<_> = context
            .config
            .extra_args(component)
            .iter()
            .map(|arg| (arg.name.replace('_', "-"), arg.value.clone()))
            .collect();
        let local = context.manifest(component).map(|manifest| manifest.flags());
        let local_set = local.clone().map(BTreeSet::from_iter);
        let own = |flags: Vec<_>| flags.into_iter().filter(|flag| !configured.contains(flag)).collect::<Vec<_>>();
        // A patch or a local edit may have removed a flag that `extraArgs` sets.
        let in_effect = configured.iter().filter(|flag| local_set.as_ref().is_none_or(|local| local.contains(flag)));
        add(component.name(), EXTRA_ARGS.into(), in_effect.cloned().collect(), Severity::Blocker);
        let present = context.node().and_then(|node| node.manifest(component).ok());
        let present: BTreeSet<_> = present.into_iter().flat_map(|manifest| manifest.flags()).collect();
        let (in_file, added) = own(local.unwrap_or_default()).into_iter().partition(|flag| present.contains(flag));
        add(component.name(), component.manifest().display().to_string(), in_file, Severity::Blocker);
        add(component.name(), format!("this run's patches for {component}"), added, Severity::Blocker);
        for (node, pod) in context.facts.mirror_pods(component).filter(|(node, _)| !context.is_here(node)) {
            if let Some(severity) = context.other_nodes {
                add(component.name(), format!("its manifest on {node}"), own(pod.flags()), severity);
            }
        }
    }
    match context.kubelet() {
        Some(kubelet) => {
            for flags in kubelet.flags.chunk_by(|a, b| a.place == b.place) {
                // The pause image flag is ignored in kubeadm's own file: the later upgrade to the release that rejects
                // it also removes it. Gates count as merged, below.
                let is_migrated = flags[0].place == paths::KUBELET_FLAGS && !context.target.has(Change::NoPauseFlag);
                let counts =
                    |name: &str| name != "feature-gates" && !(is_migrated && name == kubelet_flags::PAUSE_IMAGE);
                let counted = flags.iter().filter(|flag| counts(&flag.name));
                let counted = counted.map(|flag| (flag.name.clone(), flag.value.clone())).collect();
                add("kubelet", flags[0].place.clone(), counted, Severity::Blocker);
            }
            for (pointer, flag) in as_flags(&kubelet.effective.config) {
                add("kubelet", kubelet.effective.place_of(&pointer).to_owned(), vec![flag], Severity::Blocker);
            }
        }
        None => add("kubelet", "ConfigMap kubelet-config".into(), flags_of(context.kubelet_config), Severity::Blocker),
    }
    let proxy = Addon::KubeProxy;
    if let Some((workload, config_map)) =
        context.facts.object(&proxy.workload()).zip(context.facts.object(&proxy.config_map()))
    {
        add(proxy.name(), "DaemonSet kube-proxy".into(), container_flags(proxy.container(workload)), Severity::Blocker);
        let config = yaml::parse(config_map["data"]["config.conf"].text(""), "").unwrap_or_default();
        add(proxy.name(), "ConfigMap kube-proxy".into(), flags_of(&config), Severity::Blocker);
    }
    sources
}

/// Converts the fields of a configuration file that a release can reject to the equivalent flags, each with the JSON
/// pointer of its field.
fn as_flags(config: &Value) -> Vec<(String, (String, String))> {
    let gates = config["featureGates"].as_object().into_iter().flatten();
    let gates =
        gates.map(|(name, on)| (format!("/featureGates/{name}"), ("feature-gates".into(), format!("{name}={on}"))));
    let metrics = config["showHiddenMetricsForVersion"].as_str();
    gates
        .chain(metrics.map(|minor| ("/showHiddenMetricsForVersion".into(), (HIDDEN_METRICS.into(), minor.into()))))
        .collect()
}

fn flags_of(config: &Value) -> Vec<(String, String)> {
    as_flags(config).into_iter().map(|(_, flag)| flag).collect()
}

/// Says which of the places that set flags could not be read.
pub fn unread(context: &CheckContext) -> Vec<String> {
    let mut reasons: Vec<_> = context.facts.forbidden.values().cloned().collect();
    reasons.extend(context.kubelet().into_iter().flat_map(|kubelet| kubelet.unread));
    let pods = context.cluster().filter(|_| context.other_nodes.is_some()).map(|cluster| &cluster.pods);
    reasons.extend(pods.and_then(|pods| pods.clone().err()));
    if let Some(config_map) = context.facts.object(&Addon::KubeProxy.config_map()) {
        let parsed = yaml::parse_all(config_map["data"]["config.conf"].text(""), "ConfigMap kube-proxy");
        reasons.extend(parsed.err().map(|error| error.cause));
    }
    reasons
}
