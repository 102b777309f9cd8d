//! A roll's `--config`, `--patches` and related flags. They are read once, and sent inside every call to a node.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::checks::Scope;
use crate::error::{Error, Result};
use crate::kubeadm::config_file::ConfigFile;
use crate::kubeadm::merge::Policy;
use crate::model::{Goal, Version};
use crate::pipeline::inputs::{InputFile, PatchFiles};
use crate::pipeline::{Command, Request};
use crate::{phases, yaml};

/// The part of a node's upgrade that one job runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    ControlPlane,
    Addons,
    /// The kubelet's files, its binary and its restart, which are undone together.
    Kubelet,
    /// Stores the configuration that a sync has applied.
    StoreConfig,
}

impl Action {
    /// Whether it changes only API objects, so that any one control plane can run it.
    pub fn is_cluster_wide(self) -> bool {
        matches!(self, Self::Addons | Self::StoreConfig)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inputs {
    pub goal: Goal,
    pub config: Option<InputFile>,
    pub patches: Option<PatchFiles>,
    /// The patches of the file's `node` section. Workers use them in place of `patches`.
    pub worker_patches: Option<PatchFiles>,
    pub reconfigure: bool,
    pub on_conflict: Policy,
    pub ignored_checks: Vec<String>,
    pub begins_soak: bool,
    pub stand_in: Option<bool>,
    pub takes_back: Option<TakenBack>,
}

/// The upgrade that a rollback takes back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TakenBack {
    /// The version that it brought in.
    pub version: Version,
    /// The version that the control plane goes back to.
    pub target: Version,
}

impl Inputs {
    /// Reads and validates the files, and adds them to the flags in `self`. Also returns their warnings.
    pub fn with_files(mut self, config: Option<&Path>, patches: Option<&Path>) -> Result<(Self, Vec<String>)> {
        let given = config.map(InputFile::read).transpose()?;
        let file = self.parse(given.as_ref())?;
        validate(&file, self.reconfigure)?;
        let mut warnings = file.warnings.clone();
        let mut read = |folder: Option<&Path>| {
            let (files, parsed) = folder.map(PatchFiles::read).transpose()?.unzip();
            warnings.extend(parsed.into_iter().flat_map(|parsed| parsed.warnings));
            Ok::<_, Error>(files)
        };
        let for_workers = Path::new(&file.upgrade.node.patches.directory);
        self.worker_patches = read(Some(for_workers).filter(|folder| patches.is_none() && *folder != ""))?;
        let apply = Request::from_file(Command::Apply, file);
        self.patches = read(patches.or(apply.configured_patch_folder().as_deref()))?;
        self.ignored_checks.extend(apply.ignored_checks);
        self.config = given.map(|file| with_needed_documents(file, self.stores_config_last())).transpose()?.flatten();
        Ok((self, warnings))
    }

    /// A sync stores a new configuration only after every node runs it, so a failure leaves the stored one as it was.
    pub fn stores_config_last(&self) -> bool {
        self.reconfigure && self.goal.is_sync()
    }

    fn parse(&self, config: Option<&InputFile>) -> Result<ConfigFile> {
        let parse = if self.stores_config_last() { ConfigFile::parse_with_kubelet } else { ConfigFile::parse };
        config.map_or_else(|| Ok(ConfigFile::default()), |file| parse(&file.name, &file.text))
    }

    /// The request that a node's checks run with. Control planes use the file's `apply` section, and workers its
    /// `node` section.
    pub fn request(&self, node: &str, is_control_plane: bool, version: &Version) -> Result<Request> {
        let command = if is_control_plane { Command::Apply } else { Command::Node };
        let mut request = Request::from_file(command, self.parse(self.config.as_ref())?);
        request.selection.skipped = phases::parse_names(&request.section().skip_phases, command)?;
        request.ignored_checks.extend(self.ignored_checks.iter().cloned());
        if let Some(files) = self.worker_patches.as_ref().filter(|_| !is_control_plane).or(self.patches.as_ref()) {
            (request.patch_folder, request.patches) = (Some(files.folder.clone()), files.parse()?);
        }
        Ok(Request {
            version: Some(version.clone()),
            // The node confirms this name, so that a wrong SSH address cannot upgrade another node.
            node_name: Some(node.to_owned()),
            goal: self.goal,
            reconfigure: self.reconfigure,
            policy: self.on_conflict,
            stand_in: self.stand_in,
            api_servers_are_upgraded: true,
            ..request
        })
    }

    /// The same request, narrowed to the phases of one action. Both the preview and the job plan from this.
    pub fn request_for(
        &self,
        action: Action,
        node: &str,
        is_control_plane: bool,
        version: &Version,
    ) -> Result<Request> {
        let mut request = self.request(node, is_control_plane, version)?;
        // A new configuration is stored with the add-ons, after every control plane. Until then the stored one
        // tells which settings in a manifest are local edits.
        let stores_config = match self.reconfigure {
            true if self.stores_config_last() => Action::StoreConfig,
            true => Action::Addons,
            false => Action::ControlPlane,
        };
        request.scope = if action == Action::Kubelet { Scope::Kubelet } else { Scope::ControlPlane };
        (request.begins_soak, request.etcd_upgrade) = (self.begins_soak, request.etcd_upgrade && !self.begins_soak);
        let runs = |phase: &str| match phase {
            _ if self.begins_soak => action == Action::ControlPlane && ["preflight", "control-plane"].contains(&phase),
            "preflight" => action == Action::ControlPlane || !is_control_plane,
            "upload-config" => action == stores_config,
            "addon" => action == Action::Addons,
            "kubelet-config" | "post-upgrade" | "kubelet" => action == Action::Kubelet,
            _ => action == Action::ControlPlane,
        };
        let others = phases::ORDER.iter().map(|phase| phase.name).filter(|phase| !runs(phase));
        request.selection.skipped.extend(others.map(str::to_owned));
        Ok(request)
    }
}

fn validate(file: &ConfigFile, reconfigure: bool) -> Result<()> {
    if reconfigure && file.cluster.is_none() && file.kubelet.is_none() {
        return Err(
            Error::invalid("--reconfigure needs a ClusterConfiguration in --config").hint("add one to the file")
        );
    }
    let in_file = |error: Error| error.within(&file.name).of_kind(crate::error::Kind::Invalid);
    phases::parse_names(&file.upgrade.node.skip_phases, Command::Node).map_err(in_file)?;
    let skipped = phases::parse_names(&file.upgrade.apply.skip_phases, Command::Apply).map_err(in_file)?;
    if skipped.iter().any(|phase| phase == "control-plane") {
        let error = Error::failed("a roll cannot skip the control-plane phase: kubelets would pass the API server");
        return Err(in_file(error).hint("take it out of apply.skipPhases"));
    }
    Ok(())
}

/// Drops what nodes do not read, such as the InitConfiguration, which describes one node and holds bootstrap tokens.
fn with_needed_documents(file: InputFile, reads_kubelet: bool) -> Result<Option<InputFile>> {
    let mut documents = yaml::parse_all(&file.text, &file.name)?;
    documents.retain(|document| match document["kind"].as_str() {
        Some("UpgradeConfiguration" | "ClusterConfiguration") => true,
        kind => reads_kubelet && kind == Some("KubeletConfiguration"),
    });
    let text = documents.iter().map(yaml::to_string).collect::<Vec<_>>().join("---\n");
    Ok((!documents.is_empty()).then_some(InputFile { text, ..file }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;
    use crate::kubeadm::config_file::PullPolicy;

    fn read(sections: &str) -> Result<Inputs> {
        let folder = tempfile::tempdir().unwrap();
        for (name, patch) in [("a/etcd.yaml", "spec: {}"), ("n/kubeletconfiguration.yaml", "maxPods: 7")] {
            crate::host::Disk::system().write(folder.path().join(name), patch, 0o600).unwrap();
        }
        let sections = sections.replace("DIR", &folder.path().to_string_lossy());
        let file = folder.path().join("upgrade.yaml");
        let init = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\nbootstrapTokens: [{token: s3cret}]";
        std::fs::write(
            &file,
            format!("{init}\n---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: UpgradeConfiguration\n{sections}"),
        )
        .unwrap();
        Ok(Inputs::default().with_files(Some(&file), None)?.0)
    }

    #[test]
    fn the_checks_and_every_job_of_a_node_use_the_same_section() {
        let inputs = read(
            "apply: {etcdUpgrade: false, imagePullPolicy: Never, skipPhases: [addon/coredns], patches: {directory: DIR/a}}\n\
             node: {etcdUpgrade: true, skipPhases: [post-upgrade], patches: {directory: DIR/n}}",
        )
        .unwrap();
        assert!(!serde_json::json!(inputs).to_string().contains("s3cret"));
        let version = Version::kubernetes(34, 3);
        let jobs = [Action::ControlPlane, Action::Addons, Action::Kubelet];
        let jobs = jobs.map(|action| inputs.request_for(action, "cp1", true, &version).unwrap());
        for request in jobs.iter().chain([&inputs.request("cp1", true, &version).unwrap()]) {
            assert!(!request.etcd_upgrade && request.pull_policy == PullPolicy::Never);
            assert!(!request.selection.runs("addon/coredns") && request.patches.touch("etcd"));
        }
        assert!(jobs[1].selection.runs("addon/kube-proxy") && jobs[2].selection.runs("post-upgrade"));
        let worker = inputs.request_for(Action::Kubelet, "w1", false, &version).unwrap();
        assert!(!worker.selection.runs("post-upgrade") && worker.patches.touch("kubeletconfiguration"));
    }

    #[test]
    fn a_control_planes_job_does_not_judge_the_kubelets_files_which_a_later_job_rewrites() {
        use crate::checks::Severity;
        use crate::model::{Component, paths};
        let mut facts =
            crate::facts::capture::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("testdata/capture")).unwrap();
        let node = facts.node.as_mut().unwrap();
        assert!(
            node.file(paths::KUBELET_FLAGS).unwrap().contains("--pod-infra-container-image") && !node.system.cgroup_v2
        );
        for component in Component::KUBERNETES {
            let text = node.files.get_mut(&component.manifest()).unwrap();
            *text = text.replace("v1.33.4", "v1.34.3");
        }
        let (name, version) = (node.name.clone(), Version::kubernetes(35, 6));
        let of_kubelet = |request: Request| {
            let findings = crate::node::proposal::Proposal::new(&request, &facts, Some(&version)).unwrap().findings;
            let blockers = findings.into_iter().filter(|found| found.severity == Severity::Blocker);
            blockers
                .filter(|found| found.message.contains("kubelet v1.35.6"))
                .map(|found| found.check)
                .collect::<Vec<_>>()
        };
        assert_eq!(of_kubelet(Inputs::default().request(&name, true, &version).unwrap()), ["SystemVerification"]);
        assert!(
            of_kubelet(Inputs::default().request_for(Action::ControlPlane, &name, true, &version).unwrap()).is_empty()
        );
    }

    #[test]
    fn phases_that_a_roll_cannot_skip_are_refused_naming_the_file() {
        for sections in ["apply: {skipPhases: [control-plane]}", "node: {skipPhases: [no-such-phase]}"] {
            let error = read(sections).unwrap_err();
            assert!(error.kind == Kind::Invalid && error.cause.contains("upgrade.yaml"), "{error}");
        }
    }
}
