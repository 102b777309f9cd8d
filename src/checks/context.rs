//! The input to the checks: the facts, and the node's files as they would be after the planned steps.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::facts::kubelet::Settings;
use crate::facts::{Cluster, Facts, Node};
use crate::kubeadm::addons::Addon;
use crate::kubeadm::manifest::Manifest;
use crate::kubeadm::release::Release;
use crate::model::{Component, Step, Version, Versions};
use crate::yaml;

pub struct CheckContext<'a> {
    pub facts: &'a Facts,
    pub config: &'a crate::kubeadm::cluster_config::ClusterConfig,
    /// The cluster's KubeletConfiguration.
    pub kubelet_config: &'a Value,
    pub running: &'a Version,
    pub target: &'a Release,
    /// The final release of a plan that spans several minors; otherwise the same as `target`.
    pub destination: &'a Release,
    pub steps: &'a [Step],
    pub images: &'a BTreeSet<String>,
    /// A new pod of each add-on whose pods this upgrade replaces.
    pub addon_pods: &'a [(Addon, Value)],
    pub versions: Versions,
    pub scope: Scope,
    pub allow: Allowances,
    /// The severity of a rejected setting on another control plane: a blocker for `plan`, which covers all of them, and
    /// otherwise a warning. `None` in `upgrade cluster`, where each control plane checks itself.
    pub other_nodes: Option<super::Severity>,
    pub is_preview: bool,
    /// This run has patches for the kubelet's configuration.
    pub patches_kubelet: bool,
}

/// The programs whose files a run prepares for the target. The others are not judged against the target, because their
/// files are not yet as they will be when that release starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    #[default]
    WholeNode,
    ControlPlane,
    Kubelet,
}

/// What the user's flags and configuration allow.
#[derive(Clone, Copy, Debug, Default)]
pub struct Allowances {
    pub force: bool,
    pub experimental: bool,
    pub release_candidates: bool,
    pub pulling: bool,
}

impl CheckContext<'_> {
    pub fn node(&self) -> Option<&Node> {
        self.facts.node.as_ref()
    }

    pub fn cluster(&self) -> Option<&Cluster> {
        self.facts.cluster.as_ref()
    }

    /// Whether this is the name of the local Node.
    pub fn is_here(&self, node: &str) -> bool {
        self.node().is_some_and(|here| here.name == node)
    }

    /// A file's text after the run.
    pub fn file(&self, wanted: impl AsRef<Path>) -> Option<&str> {
        self.steps.iter().rev().find_map(|step| step.text_for(wanted.as_ref())).or(self.node()?.file(wanted))
    }

    pub fn manifest(&self, component: Component) -> Option<Manifest> {
        Manifest::parse(component, self.file(component.manifest())?).ok()
    }

    /// What this node's kubelet gets at its first start after the run.
    pub fn kubelet(&self) -> Option<Settings> {
        Some(self.node()?.kubelet.settings(&|path| self.file(path)))
    }

    /// The release of the kubelet that starts with the run's files. A sync leaves the kubelet at its version.
    pub fn kubelet_release(&self) -> Release {
        let kept =
            self.node().and_then(|node| node.kubelet.reported.as_ref()).filter(|_| self.versions == Versions::Kept);
        kept.map_or_else(|| self.destination.clone(), Release::nearest)
    }

    /// What the destination's kubelet starts with. `None` if another run prepares that.
    pub fn new_kubelet(&self) -> Option<Settings> {
        self.kubelet().filter(|_| self.scope != Scope::ControlPlane)
    }

    /// Every file that the kubelet reads as a static pod, parsed as it will be after the run.
    pub fn static_pods(&self) -> Vec<(&Path, Value)> {
        let Some((node, kubelet)) = self.node().zip(self.kubelet()) else { return Vec::new() };
        let paths = node.files.keys().filter(|path| kubelet.is_static_pod(path));
        let pods = paths.filter_map(|path| Some((path.as_path(), yaml::parse(self.file(path)?, "").ok()?)));
        pods.filter(|(_, pod)| pod["kind"] == "Pod").collect()
    }

    /// Whether the run replaces this component's static pod.
    pub fn swaps(&self, component: Component) -> bool {
        self.steps.iter().flat_map(Step::swaps).any(|pod| pod.component == component)
    }
}
