//! A node's side of `cluster rollback`: its report, and its jobs. Both plan from the upgrade's journals, so neither
//! needs the old release's tables or its files from the release source.

mod components;
mod edits;
pub mod old_release;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;

use futures::future::join_all;

use self::edits::Edits;
use self::old_release::Downgrade;
use super::policy::{Action, Rollback};
use super::protocol::{ControlPlaneState, InspectRequest, Job, KubeletState, NodeReport};
use super::{changes, inspect, maintenance, recovery};
use crate::checks::{self, Finding, unrollable_change};
use crate::engine::files::same_manifest;
use crate::engine::journal::{Journal, State};
use crate::engine::kubelet_internals::CHECKPOINTS;
use crate::engine::machine::Machine;
use crate::error::{Error, Result};
use crate::facts::{Node, cluster, probe};
use crate::host::previous::Previous;
use crate::host::{Disk, binaries};
use crate::kubeadm::manifest::{self, Manifest};
use crate::kubeadm::{meaning, soak};
use crate::model::{Component, EtcdMember, Image, NodeAccess, ObjectRef, PodSwap, Step, Version, paths};
use crate::phases::config_fetch::KUBEADM;
use crate::phases::{node_identity, preflight};
use crate::pipeline::{Host, addon_trial};

pub const CHECK: &str = "WayBack";

struct Reversal<'a> {
    host: &'a dyn Host,
    rollback: &'a Rollback,
    ignored_checks: &'a [String],
    node: Node,
    access: NodeAccess,
    machine: Rc<dyn Machine>,
    edits: Edits,
    findings: Vec<Finding>,
    left_alone: Vec<String>,
}

impl<'a> Reversal<'a> {
    async fn read(
        host: &'a dyn Host,
        name: &str,
        rollback: &'a Rollback,
        ignored_checks: &'a [String],
    ) -> Result<Self> {
        let node = preflight::read_node_named(host, name).await?;
        node.files.values().for_each(|text| crate::redact::remember_text(text));
        let kubeconfig = if node.control_plane { paths::ADMIN_CONF } else { paths::KUBELET_CONF }.into();
        let access = NodeAccess { name: name.into(), cri_socket: node.cri_socket.clone(), kubeconfig, context: None };
        let (journals, unreadable) = Journal::all(host.disk())?;
        let (machine, edits) = (host.machine(&access)?, Edits::of(&journals, rollback));
        Ok(Self {
            host,
            rollback,
            ignored_checks,
            node,
            access,
            machine,
            edits,
            findings: unreadable.iter().map(unreadable_journal).collect(),
            left_alone: Vec::new(),
        })
    }

    async fn steps(&mut self, action: Action) -> Result<Vec<Step>> {
        match action {
            Action::Kubelet => self.kubelet_steps().await,
            Action::ControlPlane => self.control_plane_steps().await,
            Action::Addons | Action::StoreConfig => {
                let steps = self.object_steps(|object| object.kind != "Node").await?;
                if !steps.is_empty() {
                    let api = self.machine.api().await?;
                    self.findings.extend(self.downgrade(&steps, &self.rollback.to).of_kube_proxy(&api).await?);
                }
                Ok(steps)
            }
        }
    }

    fn downgrade<'s>(&'s self, steps: &'s [Step], to: &'s Version) -> Downgrade<'s> {
        Downgrade { steps, from: &self.rollback.from, to, ignored_checks: self.ignored_checks }
    }

    /// Returns etcd's image tag if etcd has crossed a minor for good.
    async fn etcd_that_stays(&self) -> Result<Option<String>> {
        let Some((edits, etcd)) = self.edits.manifest(Component::Etcd).zip(self.edits.etcd.as_ref()) else {
            return Ok(None);
        };
        let (old, present) =
            (Manifest::parse(Component::Etcd, &edits[0].before)?, self.node.manifest(Component::Etcd)?);
        let Some(old) = etcd.version.clone().filter(|_| old.version().is_none()).or(old.version()) else {
            return Ok(None);
        };
        if present.version().is_some_and(|present| present.series() <= old.series()) {
            return Ok(None);
        }
        let members =
            self.machine.etcd_members(etcd).await.map_err(|error| error.within("etcd's version is unknown"))?;
        // It goes back only if another member is seen to run the old minor, since that keeps the data in the old format.
        let is_old =
            |one: &&EtcdMember| one.status.as_ref().is_ok_and(|status| status.version.series() <= old.series());
        let stays = members.iter().filter(is_old).all(|member| etcd.is_local(member));
        Ok(stays.then(|| Image::parse(present.image()).tag().to_owned()))
    }

    async fn control_plane_steps(&mut self) -> Result<Vec<Step>> {
        let (staying_etcd, mut pods) = (self.etcd_that_stays().await?, Vec::new());
        self.left_alone
            .extend(staying_etcd.iter().map(|tag| format!("etcd {tag}, whose data the old one could not read")));
        let goes_back = |component: Component| component != Component::Etcd || staying_etcd.is_none();
        for (component, edits) in self.edits.manifests.iter().filter(|(one, _)| goes_back(*one)) {
            let (component, present) = (*component, self.host.disk().require(component.manifest())?);
            let after = edits::reverted_manifest(edits, &present);
            let reverted = Manifest::parse(component, &after)?;
            let expected = [Manifest::parse(component, &edits[0].before)?.version(), Some(self.rollback.to.clone())];
            if !expected.contains(&reverted.version()) {
                let message = format!("the image in {} was changed after the upgrade", component.manifest().display());
                self.findings.push(Finding::blocker(CHECK, message, "put the upgrade's image back there"));
            }
            // The manifest may be back while the kubelet has not acted on it.
            let is_due = !same_manifest(component, &present, &after)
                || (component != Component::Etcd
                    && components::runs_manifest(&*self.machine, &reverted).await? == Some(false));
            pods.extend(is_due.then_some(PodSwap { component, before: present, after }));
        }
        let (mut base, controllers): (Vec<_>, Vec<_>) =
            pods.into_iter().partition(|pod| pod.component <= Component::ApiServer);
        if matches!(&base[..], [PodSwap { component: Component::Etcd, .. }]) {
            // As in an upgrade, the API server restarts with etcd, or its requests would hang.
            let text = self.host.disk().require(Component::ApiServer.manifest())?;
            base.push(PodSwap { component: Component::ApiServer, before: text.clone(), after: text });
        }
        let (etcd, drain_millis) = (self.edits.etcd.clone(), self.edits.drain_millis);
        let snapshot = etcd.clone().filter(|_| !base.is_empty()).map(|etcd| Step::SnapshotEtcd {
            etcd,
            directory: paths::BACKUPS.into(),
            keep: crate::pipeline::Request::DEFAULT_KEEP_BACKUPS.into(),
            before: None,
        });
        let components: Vec<_> = controllers.iter().chain(&base).map(|pod| pod.component).collect();
        // The controllers go first, since they must never be newer than their API server.
        let groups = [(controllers, None), (base, etcd)].into_iter().filter(|(pods, _)| !pods.is_empty());
        let swaps = groups.map(|(pods, etcd)| Step::SwapPods { pods, etcd, drain_millis, stop_early: Vec::new() });
        let records = self.file_steps(|path| component_of_record(path).is_some_and(goes_back))?;
        let verify = (!components.is_empty()).then_some(Step::Verify { components });
        let steps: Vec<_> = snapshot.into_iter().chain(swaps).chain(records).chain(verify).collect();
        let on_disk = |component| self.node.manifest(component).ok();
        self.findings.extend(unrollable_change::of_rollback(&steps, on_disk, self.ignored_checks)?);
        self.findings.extend(checks::etcd_data::findings(&self.node, &steps));
        if steps.iter().any(|step| !step.swaps().is_empty()) {
            let (api, downgrade) = (self.machine.api().await?, self.downgrade(&steps, &self.rollback.to));
            self.findings.extend(downgrade.of_control_plane(&api, self.host.disk(), &self.node).await);
        }
        Ok(steps)
    }

    /// Files go back in the reverse of their order, which leaves the kubelet a valid configuration after each write.
    fn file_steps(&mut self, is_chosen: impl Fn(&Path) -> bool) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        for (path, edits) in self.edits.files.iter().rev().filter(|(path, _)| is_chosen(path)) {
            let present = self.host.disk().read(path)?;
            // A merge base that a sync has written for the new release is dropped. The next merge works one out.
            let is_known = edits.iter().any(|edit| [&edit.before, &edit.after].contains(&&present));
            let wanted = if path.starts_with(paths::RECORDS) && (!is_known || edits.len() > 1) {
                None
            } else if let Some(text) = edits::reverted_file(edits, present.clone()) {
                text
            } else {
                let message = format!("{} was changed after the upgrade, and cannot be merged", path.display());
                let fix =
                    format!("take that edit out until the rollback is done; {} has the old texts", paths::JOURNALS);
                self.findings.push(Finding::blocker(CHECK, message, fix));
                continue;
            };
            steps.extend((wanted != present).then(|| Step::WriteFile {
                path: path.clone(),
                before: present,
                after: wanted,
            }));
        }
        Ok(steps)
    }

    async fn object_steps(&mut self, is_chosen: fn(&ObjectRef) -> bool) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        // A lone etcd may have crossed its minor in a run that failed before it stored the configuration.
        let stored = (ObjectRef::config_map(KUBEADM.0), Vec::new());
        let may_need_pin = self.edits.etcd.as_ref().is_some_and(|etcd| etcd.is_only_member())
            && self.edits.objects.iter().all(|(object, _)| *object != stored.0);
        let objects = self.edits.objects.iter().rev().chain(may_need_pin.then_some(&stored));
        for (object, edits) in objects.filter(|(object, _)| is_chosen(object)) {
            let found = cluster::objects(&self.machine.api().await?, [object.clone()]).await?;
            let Some(live) = found.into_values().next() else { continue };
            // The roll marks the Node after the preview, which must still show the same change.
            let live = if object.kind == "Node" { node_identity::editable_part(&live) } else { live };
            crate::redact::remember(&live);
            let mut wanted = edits::reverted_object(edits, &live);
            if *object == stored.0
                && let Some(tag) = self.etcd_that_stays().await?
            {
                edits::pin_etcd(&mut wanted, &tag);
            }
            if !meaning::same(&wanted, &live) {
                steps.push(Step::PutObject { object: object.clone(), before: Some(live), after: wanted });
            }
        }
        Ok(steps)
    }

    /// Returns the installed kubelet's version, and what it replaced if the upgrade's kubelet is installed or running.
    async fn kubelet(&self) -> Result<(Version, Option<Previous>)> {
        let unit = self.host.kubelet_unit().await?;
        let installed = self.host.kubelet_version(unit.binary()).await?;
        let running = if unit.runs_installed_binary { None } else { unit.running_version(self.host).await.ok() };
        let is_upgraded = running.iter().chain([&installed]).any(|found| !found.differs_from(&self.rollback.from));
        Ok((installed, if is_upgraded { Previous::load(self.host.disk(), &self.rollback.from)? } else { None }))
    }

    async fn kubelet_steps(&mut self) -> Result<Vec<Step>> {
        let (mut version, previous) = self.kubelet().await?;
        let mut steps = self.file_steps(|path| component_of_record(path).is_none())?;
        let restarts = previous.is_some() || steps.iter().any(Step::is_change);
        steps.extend(self.object_steps(|object| object.kind == "Node").await?);
        if !restarts {
            return Ok(steps);
        }
        let (mut binaries, mut set_aside) = (Vec::new(), self.node.outdated_checkpoints(&steps));
        if let Some(previous) = previous {
            self.check(&previous).await;
            (version, binaries) = (previous.kubelet.clone(), previous.replacing(binaries::find(self.host).await?.0));
            for edit in previous.repository_edits()? {
                steps.push(Step::WriteFile { path: edit.path, before: Some(edit.before), after: Some(edit.after) });
            }
            steps.push(Step::InstallBinaries { version: version.clone(), binaries: binaries.clone() });
            if version.minor() < self.rollback.from.minor() {
                let settings = self.node.kubelet_settings();
                set_aside = CHECKPOINTS.map(|name| settings.root_folder().join(name)).into();
            }
        }
        self.findings.extend(self.downgrade(&steps, &version).of_kubelet(self.host.disk(), &self.node));
        let components = Component::ALL.into_iter().filter(|one| self.node.manifest(*one).is_ok()).collect();
        let on_disk = self.node.manifest(Component::Etcd).ok().map(|manifest| probe::etcd_access(&manifest));
        let etcd = self.edits.etcd.clone().or(on_disk);
        steps.insert(0, Step::BeginKubeletUpgrade { version: version.clone(), binaries, etcd: etcd.clone() });
        steps.push(Step::StartKubelet {
            components,
            etcd,
            node: self.access.name.clone(),
            version: Some(version),
            set_aside,
        });
        Ok(steps)
    }

    async fn check(&mut self, previous: &Previous) {
        if let Err(error) = previous.verify(self.host).await {
            let message = format!("the kept kubelet {} cannot be used: {error}", previous.kubelet);
            self.findings.push(Finding::blocker(CHECK, message, "drain the node, and install that version by hand"));
        }
        if !self.edits.has_kubelet_journal {
            let message =
                "this node has no journal of its kubelet's upgrade, so the old kubelet gets the present files";
            let fix = format!("put the journal back in {}, or compare the files with another node's", paths::JOURNALS);
            self.findings.push(Finding::warning(CHECK, message, fix));
        }
        if previous.lacks_packages() {
            let message = "the old packages could not be kept, so only their binaries are put back";
            self.findings.push(Finding::warning(CHECK, message, "install the old packages when you have them"));
        }
    }
}

fn unreadable_journal(error: &Error) -> Finding {
    let message = format!("a journal cannot be read, so what its run changed would not go back: {error}");
    let fix = "restore that file; or move it away, if the time and version in its name are of an earlier upgrade";
    Finding::blocker(CHECK, message, fix)
}

fn component_of_record(path: &Path) -> Option<Component> {
    Component::ALL.into_iter().find(|component| path == Path::new(paths::RECORDS).join(format!("{component}.json")))
}

fn open_journal(disk: &Disk) -> Result<Option<Journal>> {
    Ok(Journal::load(disk)?.filter(|journal| journal.state == State::Open))
}

pub async fn inspect(host: &dyn Host, request: &InspectRequest, rollback: &Rollback) -> Result<NodeReport> {
    let (disk, target) = (host.disk(), &rollback.to);
    let (mut reversal, open) =
        (Reversal::read(host, &request.node, rollback, &request.inputs.ignored_checks).await?, open_journal(disk)?);
    let mut report = NodeReport { has_open_journal: open.is_some(), ..inspect::report_of_host(disk)? };
    let open_action = open.as_ref().map(|open| inspect::action_of(disk, open));
    let mut images = BTreeSet::new();
    for action in [Action::Kubelet, Action::Addons, Action::ControlPlane] {
        let steps = reversal.steps(action).await?;
        for pod in steps.iter().flat_map(Step::swaps) {
            images.extend(manifest::images(&Manifest::parse(pod.component, &pod.after)?.pod).map(str::to_owned));
        }
        report.changes.insert(action, changes::of_steps(&steps)?);
        if action == Action::Kubelet {
            let previous = steps.iter().find_map(|step| match step {
                Step::InstallBinaries { version, .. } => Some(version.clone()),
                _ => None,
            });
            report.kubelet = KubeletState {
                needs_restart: steps.iter().any(|step| matches!(step, Step::StartKubelet { .. })),
                is_half_upgraded: open_action == Some(Action::Kubelet),
                previous: Some(previous.unwrap_or(reversal.kubelet().await?.0)),
                ..KubeletState::default()
            };
        }
    }
    if reversal.node.control_plane {
        let api_server = reversal.node.manifest(Component::ApiServer)?;
        let version = components::tagged_version(&api_server).unwrap_or_else(|| target.clone());
        reversal.findings.extend(components::findings(&reversal.node, &reversal.edits, rollback)?);
        let manifests = Component::ALL.map(|component| reversal.node.manifest(component)).into_iter().flatten();
        let health = join_all(manifests.map(async |manifest| reversal.machine.health(&manifest).await)).await;
        report.control_plane = Some(ControlPlaneState {
            is_unhealthy: health.iter().any(Result::is_err),
            soaking: soak::old_version(&api_server).map(|_| version.clone()),
            version,
            unfinished: open.filter(|_| open_action == Some(Action::ControlPlane)).map(|open| open.to),
            images,
            has_served_new_minor: reversal.edits.has_served_new_minor,
            running: components::running_versions(&*reversal.machine, &reversal.node).await,
        });
    }
    for finding in [reversal.findings, maintenance::findings(&request.needs).await].concat() {
        if !report.findings.contains(&finding) {
            report.findings.push(finding);
        }
    }
    Ok(NodeReport { left_alone: reversal.left_alone, ..report })
}

pub async fn run(host: &dyn Host, job: &Job, rollback: &Rollback) -> Result<()> {
    let (disk, target) = (host.disk(), &rollback.to);
    let _lock = preflight::lock_host(host, "cluster rollback").await?;
    let request = job.inputs.request(&job.node, inspect::is_control_plane(disk), target)?;
    match open_journal(disk)? {
        // An upgrade that was cut off is not finished first, since the steps below start from whatever it has left.
        Some(mut open) if open.to == rollback.from && open.run.as_ref() != Some(&job.run) => {
            let _ = open.close(disk, State::Failed, Some(Error::failed("given up for a rollback")));
        }
        _ => drop(recovery::resume(host, &request, None, false).await?),
    }
    let mut reversal = Reversal::read(host, &job.node, rollback, &job.inputs.ignored_checks).await?;
    let mut steps = reversal.steps(job.action).await?;
    let addon_pods = addon_trial::new_pods(&steps);
    if !addon_pods.is_empty() {
        let api = reversal.machine.api().await?;
        reversal.findings.extend(addon_trial::try_for_rollback(&api, &addon_pods, reversal.ignored_checks).await);
    }
    checks::enforce(&reversal.findings)?;
    job.previewed.as_ref().map_or(Ok(()), |previewed| changes::require_previewed(&steps, previewed))?;
    for step in &mut steps {
        if let Step::InstallBinaries { binaries, .. } = step {
            Previous::load(disk, &rollback.from)?.map_or(Ok(()), |previous| previous.stage(disk, binaries))?;
        }
    }
    if steps.is_empty() {
        return Ok(());
    }
    let mut journal = Journal::new(reversal.access, rollback.from.clone(), target.clone(), steps);
    journal.run = Some(job.run.clone());
    recovery::run_journal(host, &mut journal.begin(disk)?, &request).await
}
