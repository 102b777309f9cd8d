//! Judges what a rollback leaves in place against the old release, with the checks that judge an upgrade against the new
//! one. Edits made since the upgrade survive a rollback, so they may hold settings that only the new release knows.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::api::Api;
use crate::checks::{self, Allowances, CheckContext, Finding, Scope};
use crate::error::Result;
use crate::facts::{Facts, Node, cluster};
use crate::host::Disk;
use crate::kubeadm::addons::Addon;
use crate::kubeadm::kubelet_config;
use crate::kubeadm::release::Release;
use crate::model::json::JsonExt;
use crate::model::{Component, Image, ObjectRef, Step, Version, Versions};
use crate::phases::config_fetch::{self, KUBEADM, KUBELET};
use crate::pipeline::Request;

/// The steps that take some programs from one version back to another.
pub struct Downgrade<'a> {
    pub steps: &'a [Step],
    pub from: &'a Version,
    pub to: &'a Version,
    pub ignored_checks: &'a [String],
}

impl Downgrade<'_> {
    pub fn of_kubelet(&self, disk: &Disk, node: &Node) -> Vec<Finding> {
        self.of_node(disk, Facts { node: Some(node.clone()), ..Facts::default() }, Scope::Kubelet)
    }

    pub async fn of_control_plane(&self, api: &Api, disk: &Disk, node: &Node) -> Vec<Finding> {
        // The stored configuration only tells where a flag comes from, so the manifests are judged without it too.
        let stored = cluster::objects(api, [KUBEADM.0, KUBELET.0].map(ObjectRef::config_map)).await;
        let facts = Facts { node: Some(node.clone()), objects: stored.unwrap_or_default(), ..Facts::default() };
        self.of_node(disk, facts, Scope::ControlPlane)
    }

    /// Finds nothing unless the steps change kube-proxy's DaemonSet, whose image then names the version.
    pub async fn of_kube_proxy(&self, api: &Api) -> Result<Vec<Finding>> {
        let proxy = Addon::KubeProxy;
        let wanted = self.steps.iter().rev().find_map(|step| match step {
            Step::PutObject { object, after, .. } if *object == proxy.workload() => Some(after),
            _ => None,
        });
        let Some(wanted) = wanted else { return Ok(Vec::new()) };
        let version = Image::parse(proxy.container(wanted).text("/image")).version();
        let facts = Facts { objects: cluster::objects(api, [proxy.config_map()]).await?, ..Facts::default() };
        let of_proxy = Downgrade { to: version.as_ref().unwrap_or(self.to), ..*self };
        Ok(of_proxy.findings(&facts.after(self.steps), Scope::ControlPlane))
    }

    fn of_node(&self, disk: &Disk, present: Facts, scope: Scope) -> Vec<Finding> {
        let mut facts = present.after(self.steps);
        if let Some(node) = &mut facts.node {
            (node.present, node.missing) = files_read_at_start(node).into_iter().partition(|path| disk.exists(path));
        }
        self.findings(&facts, scope)
    }

    fn findings(&self, facts: &Facts, scope: Scope) -> Vec<Finding> {
        let (settings, old) =
            (config_fetch::settings(facts, &Request::default()).unwrap_or_default(), Release::nearest(self.to));
        let context = CheckContext {
            facts,
            config: &settings.cluster,
            kubelet_config: &settings.kubelet,
            running: self.from,
            target: &old,
            destination: &old,
            steps: self.steps,
            images: &BTreeSet::new(),
            addon_pods: &[],
            versions: Versions::Upgraded,
            scope,
            allow: Allowances::default(),
            other_nodes: None,
            is_preview: true,
            patches_kubelet: false,
        };
        checks::run_only(&checks::STARTUP, &context, self.ignored_checks)
    }
}

fn files_read_at_start(node: &Node) -> Vec<PathBuf> {
    let kubelet = node.kubelet_settings().effective.config;
    let mut files: Vec<_> = kubelet_config::named_paths(&kubelet).map(|(_, path)| path).collect();
    for pod in Component::ALL.into_iter().filter_map(|component| node.manifest(component).ok()) {
        files.extend(pod.file_flags().iter().filter_map(|(_, inside)| pod.host_path(inside)));
        files.extend(pod.required_host_paths());
    }
    files
}

#[cfg(test)]
#[test]
fn a_kubelet_field_blocks_only_if_the_new_kubelet_obeys_it_and_the_old_one_would_not() {
    use crate::checks::Severity;
    use crate::model::paths;
    let capture = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/capture");
    let mut node = crate::facts::capture::load(&capture).unwrap().node.unwrap();
    // Kubernetes 1.36 has added the first field, and no release has the second.
    *node.files.get_mut(std::path::Path::new(paths::KUBELET_CONFIG)).unwrap() +=
        "memoryReservationPolicy: None\nnoSuchField: 1\n";
    let (from, to) = (&Version::kubernetes(36, 3), &Version::kubernetes(35, 6));
    let found = Downgrade { steps: &[], from, to, ignored_checks: &[] }.of_kubelet(&Disk::system(), &node);
    let severity = |field: &str| found.iter().find(|one| one.message.contains(field)).map(|one| one.severity);
    assert_eq!(
        ["memoryReservationPolicy", "noSuchField"].map(severity),
        [Some(Severity::Blocker), Some(Severity::Warning)]
    );
}
