//! Reads the remaining facts, runs the checks, pulls the images, and tries each API write as a server-side dry run.

mod binaries;
mod trials;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};

use super::{config_fetch, control_plane};
use crate::api::connection::CONNECT_TIMEOUT;
use crate::api::{Api, WriteMode};
use crate::checks::{self, CheckContext, Finding, Severity};
use crate::engine::objects;
use crate::error::Result;
use crate::facts::node::ExamineOptions;
use crate::facts::{self, cluster};
use crate::host::cri::Runtime;
use crate::kubeadm::addons::Addon;
use crate::kubeadm::config_file::PullPolicy;
use crate::kubeadm::merge::Outcome;
use crate::kubeadm::release::Release;
use crate::kubeadm::render::CA_FOLDERS;
use crate::kubeadm::{kubelet_config, patches, rbac};
use crate::model::{ObjectRef, Versions};
use crate::pipeline::{Command, Discovery, Host, Plan, Request, Upgrade, addon_trial};
use crate::report::{self, Task, edits};

/// How long a workstation tries to open a TCP connection to one API server. Often it can reach only the load balancer.
const WORKSTATION_CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

pub async fn gather(discovery: &mut Discovery<'_>) -> Result<()> {
    let (api, host, request) = (discovery.api()?.clone(), discovery.host, discovery.request);
    let settings = config_fetch::settings(&discovery.facts, request)?;
    let sees_cluster = discovery.facts.node.as_ref().is_none_or(|node| node.control_plane);
    let connect_timeout = if discovery.facts.node.is_some() { CONNECT_TIMEOUT } else { WORKSTATION_CONNECT_TIMEOUT };
    let version_at = async |address| host.api_server_version(&api, address, connect_timeout).await;
    let last_minor = match (&request.version, request.command) {
        (Some(version), _) => version.minor(),
        (None, Command::Plan | Command::Capture) => u64::MAX,
        (None, _) => {
            settings.cluster.kubernetes_version.parse().map_or(0, |version: crate::model::Version| version.minor())
        }
    };
    let of_cluster = async {
        let addons = Addon::ALL.into_iter().flat_map(|addon| [addon.workload(), addon.config_map()]);
        let others = [ObjectRef::namespace("kube-system")];
        let rbac_objects = if request.plans_grants() { rbac::all() } else { Vec::new() };
        let wanted = addons.chain(others).chain(rbac_objects.iter().map(ObjectRef::of));
        if !sees_cluster {
            return Ok(None);
        }
        let objects = async {
            let (mut objects, mut forbidden) = (BTreeMap::new(), BTreeMap::new());
            let read = async |object: ObjectRef| (object.path(), cluster::objects(&api, [object]).await);
            for (path, outcome) in join_all(wanted.map(read)).await {
                match outcome {
                    // A plan changes nothing, so it goes on with what its credential may read.
                    Err(error) if error.http_status == Some(403) && request.command == Command::Plan => {
                        forbidden.insert(path, error.cause);
                    }
                    found => objects.extend(found?),
                }
            }
            Ok((objects, forbidden))
        };
        let checks_workloads = request.versions != Versions::Kept && request.selection.runs("preflight");
        tokio::try_join!(objects, cluster::read(&api, last_minor, version_at, checks_workloads)).map(Some)
    };
    let of_node = async {
        let Some(node) = &mut discovery.facts.node else { return Ok(()) };
        let local = node.kubelet_settings().effective.config;
        let patched = request.patches.apply(patches::KUBELET, &settings.kubelet).unwrap_or_default();
        let named = [&local, &patched, &settings.kubelet].into_iter().flat_map(kubelet_config::named_paths);
        let release = request.version.as_ref().map_or_else(Release::newest, Release::nearest);
        let mut paths = control_plane::host_files(request, &settings.cluster, &release, node);
        paths.extend(named.map(|(_, path)| path).chain([Path::new(&settings.cluster.certificates_dir).join("ca.key")]));
        paths.extend(CA_FOLDERS.map(PathBuf::from));
        (node.present, node.missing) = paths.into_iter().partition(|path| host.disk().exists(path));
        let (addresses, backup_folder) =
            (control_plane::configured_addresses(&settings.cluster), &request.backup_folder);
        let options = ExamineOptions { kubeconfig: &discovery.kubeconfig, backup_folder, addresses };
        let name = node.name.clone();
        let pods = async { if sees_cluster { Some(facts::pods::on_node(&api, &name).await) } else { None } };
        let (examined, pods) = tokio::join!(host.examine(node, options), pods);
        examined?;
        let Some(pods) = pods else { return Ok(()) };
        node.host_ports = Some(pods.as_deref().map(facts::pods::host_ports).map_err(|error| error.cause.clone()));
        if request.may_use_stand_in() {
            node.system.stand_in = Some(facts::known(async { host.room_for_stand_in(&api, node, &pods?).await }.await));
        }
        Ok::<_, crate::error::Error>(())
    };
    if let (Some(((objects, forbidden), cluster)), ()) = tokio::try_join!(of_cluster, of_node)? {
        discovery.facts.objects.extend(objects);
        (discovery.facts.forbidden, discovery.facts.cluster) = (forbidden, Some(cluster));
    }
    Ok(())
}

/// Runs the preflight checks. Even if preflight is skipped, the phases' own blockers count, as does a danger to etcd's
/// data. So does a merge conflict, because only the operator knows which value is right.
pub fn findings(upgrade: &Upgrade, plan: &Plan) -> Vec<Finding> {
    let mut found = plan.blockers.clone();
    found.extend(upgrade.node().into_iter().flat_map(|node| checks::etcd_data::findings(node, &plan.steps)));
    for merge in &plan.merges {
        for edit in merge.edits.iter().filter(|edit| edit.outcome == Outcome::Conflict) {
            let fix = "make them agree, or decide with --on-conflict=keep-local or --on-conflict=use-config";
            found.push(Finding::blocker(checks::LOCAL_EDITS, edits::conflict(&merge.subject, edit), fix));
        }
    }
    found.extend(plan.no_stand_in.iter().map(|reason| {
        Finding::warning("StandIn", format!("no stand-in API server is used: {reason}"), "the swap runs without one")
            .with_severity(if upgrade.request.stand_in.is_some() { Severity::Warning } else { Severity::Advice })
    }));
    if upgrade.request.selection.runs("preflight") {
        found.extend(checks::run(&context(upgrade, plan), &upgrade.request.ignored_checks));
    }
    found
}

/// Asks the target's binaries about the flags and feature gates. A binary whose image is absent is not asked.
pub async fn findings_of_binaries(upgrade: &Upgrade<'_>, plan: &Plan) -> Vec<Finding> {
    if !upgrade.request.selection.runs("preflight") {
        return Vec::new();
    }
    let found = binaries::findings(upgrade, &context(upgrade, plan)).await;
    found.into_iter().map(|finding| waive_if_ignored(finding, upgrade.request)).collect()
}

/// The trials belong to `--stand-in`, so they count even where preflight is skipped, as for a control plane's kubelet.
async fn findings_of_trials(upgrade: &Upgrade<'_>, plan: &Plan) -> Vec<Finding> {
    if upgrade.request.stand_in != Some(true)
        || checks::is_ignored(checks::TRIAL_START, &upgrade.request.ignored_checks)
    {
        return Vec::new();
    }
    trials::findings(&context(upgrade, plan)).await
}

fn context<'a>(upgrade: &'a Upgrade, plan: &'a Plan) -> CheckContext<'a> {
    let Upgrade { request, facts, settings, running, target, destination } = upgrade;
    CheckContext {
        facts,
        config: &settings.cluster,
        kubelet_config: &settings.kubelet,
        running: &running.version,
        target,
        destination,
        steps: &plan.steps,
        images: &plan.images,
        addon_pods: &plan.addon_pods,
        versions: request.versions,
        scope: request.scope,
        allow: request.allow,
        other_nodes: match request.command {
            Command::Plan => Some(Severity::Blocker),
            Command::Check => None,
            _ => Some(Severity::Warning),
        },
        is_preview: request.is_preview(),
        patches_kubelet: request.patches.touch(patches::KUBELET),
    }
}

/// Pulls the images, has the target's binaries judge their settings, and sends each write to the API server as a dry run
/// so that admission can refuse it early.
pub async fn prepare(host: &dyn Host, upgrade: &Upgrade<'_>, plan: &Plan, api: &Api) -> Result<()> {
    let Some(node) = upgrade.node() else { return Ok(()) };
    let pulls = host.pull_images(upgrade.request, &node.cri_socket, &plan.images);
    let (mut found, refused) = tokio::try_join!(pulls, async { Ok(try_writes(plan, api).await) })?;
    found.extend(refused.into_iter().map(|finding| waive_if_ignored(finding, upgrade.request)));
    found.iter().filter(|finding| finding.severity == Severity::Warning).for_each(report::warn);
    let (judged, tried) = tokio::join!(findings_of_binaries(upgrade, plan), findings_of_trials(upgrade, plan));
    let judged = [judged, tried].concat();
    judged.iter().for_each(checks::mention);
    found.extend(judged);
    checks::enforce(&found)
}

fn waive_if_ignored(finding: Finding, request: &Request) -> Finding {
    let is_ignored = checks::is_ignored(&finding.check, &request.ignored_checks) || request.waives_preflight();
    let severity = if is_ignored { finding.severity.max(Severity::Warning) } else { finding.severity };
    finding.with_severity(severity)
}

/// Pulls the images according to `imagePullPolicy`, flushes them to disk, and returns a finding for each image that is
/// still missing.
pub async fn pull_images(request: &Request, cri_socket: &str, images: &BTreeSet<String>) -> Result<Vec<Finding>> {
    let runtime = Runtime::at(cri_socket)?;
    let fetch = async |image: &String| {
        let is_present = runtime.has_image(image).await;
        let reason = match request.pull_policy {
            PullPolicy::IfNotPresent | PullPolicy::Never if is_present => return None,
            PullPolicy::Never => "it is not on the node, and imagePullPolicy is Never".to_owned(),
            _ => Task::run(format!("pull {image}"), async |_| runtime.pull(image).await).await.err()?.cause,
        };
        Some(waive_if_ignored(checks::image_pull::failure(image, &reason), request))
    };
    let mut findings: Vec<_> =
        stream::iter(images).map(fetch).buffered(request.parallel_pulls).filter_map(std::future::ready).collect().await;
    // Images that were present are flushed too, because another tool or a killed run may have only just pulled them.
    if !images.is_empty() {
        let _task = Task::start("flush the images to disk");
        findings.extend(runtime.sync_images().await.err().map(|error| checks::image_pull::not_synced(&error.cause)));
    }
    Ok(findings)
}

async fn try_writes(plan: &Plan, api: &Api) -> Vec<Finding> {
    let dry_runs = plan.steps.iter().map(|step| objects::put(api, step, WriteMode::Probe));
    let (written, of_pods) = tokio::join!(join_all(dry_runs), addon_trial::try_pods(api, &plan.addon_pods));
    let errors = written.into_iter().filter_map(Result::err);
    errors
        .map(|error| Finding::blocker(checks::ADMISSION_WEBHOOKS, error, "fix or lift what refuses this write"))
        .chain(of_pods)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn images_that_cannot_be_flushed_give_a_warning() {
        let folder = tempfile::tempdir().unwrap();
        let socket = format!("unix://{}/absent.sock", folder.path().display());
        let request = Request { parallel_pulls: 1, ..Request::default() };
        assert!(pull_images(&request, &socket, &BTreeSet::new()).await.unwrap().is_empty());

        let findings = pull_images(&request, &socket, &["example.com/etcd:3.6.5-0".to_owned()].into()).await.unwrap();
        let [pull, flush] = &findings[..] else { panic!("expected two findings: {findings:?}") };
        assert_eq!((pull.severity, flush.severity), (Severity::Blocker, Severity::Warning));
        let text = flush.to_string();
        assert!(text.contains("not flushed to disk") && text.contains("absent.sock"), "{text}");
    }
}
