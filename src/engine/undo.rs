//! Working out how to go back.

use super::journal::{Journal, Progress};
use super::machine::Machine;
use super::{files, quorum};
use crate::error::{Error, Result};
use crate::kubeadm::manifest::Manifest;
use crate::model::{Component, EtcdAccess, PodSwap, Step};
use crate::report;

/// The step that puts back what a failed one broke. The API server and its etcd go back together,
/// since the new API server never became ready. After that, only a component that failed does.
pub(super) async fn of_failed(machine: &dyn Machine, failed: &Step, broken: &[Component]) -> Option<Step> {
    let mut inverse = failed.inverse().filter(|_| !broken.is_empty())?;
    if let Step::SwapPods { pods, .. } = &mut inverse {
        pods.retain(|pod| pod.component <= Component::ApiServer || broken.contains(&pod.component));
    }
    spare_etcd(machine, inverse).await
}

/// The steps that take a whole run back. The node's own come first, since they may bring the API back.
pub async fn of_run(machine: &dyn Machine, journal: &Journal) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    for entry in journal.steps.iter().rev().filter(|entry| entry.progress != Progress::Pending) {
        if let Some(inverse) = entry.step.inverse() {
            steps.extend(spare_etcd(machine, inverse).await);
        }
    }
    if let Some(path) = files::first_changed_by_others(machine.disk(), steps.iter()) {
        return Err(Error::refused(format!(
            "{} has changed since the run, and a rollback would lose that",
            path.display()
        ))
        .hint("take that edit back first; the journal holds the text that the run wrote"));
    }
    if steps.iter().any(|step| matches!(step, Step::SetServer { .. })) {
        steps.push(Step::RestartKubelet);
    }
    steps.sort_by_key(|step| matches!(step, Step::PutObject { .. }));
    Ok(steps)
}

async fn spare_etcd(machine: &dyn Machine, mut step: Step) -> Option<Step> {
    if let Step::SwapPods { pods, etcd: Some(etcd), .. } = &mut step
        && let Some(pod) = pods.iter().find(|pod| pod.component == Component::Etcd)
        && let Some(reason) = reason_to_stay(machine, etcd, pod).await
    {
        report::warn(format!("the new etcd stays, because {reason}"));
        pods.retain(|pod| pod.component != Component::Etcd && pod.before != pod.after);
    }
    (!matches!(&step, Step::SwapPods { pods, .. } if pods.is_empty())).then_some(step)
}

async fn reason_to_stay(machine: &dyn Machine, etcd: &EtcdAccess, back: &PodSwap) -> Option<&'static str> {
    let on_disk = machine.disk().require(Component::Etcd.manifest()).unwrap_or_default();
    if files::same_manifest(Component::Etcd, &on_disk, &back.after) {
        return None;
    }
    let tagged = || Manifest::parse(Component::Etcd, &back.after).ok()?.version();
    let old = etcd.version.clone().or_else(tagged)?.series();
    let members = machine.etcd_members(etcd).await.unwrap_or_default();
    let all_moved_on =
        members.iter().all(|member| member.status.as_ref().is_ok_and(|status| status.version.series() > old));
    let has_risen = machine.etcd_cluster_version(etcd).await.is_some_and(|version| version.series() > old);
    if has_risen || (all_moved_on && !members.is_empty()) {
        return Some("the old one could no longer read its data");
    }
    let is_serving = members.iter().any(|member| etcd.is_local(member) && member.status.is_ok());
    (is_serving && !quorum::faults_of_others(&members, etcd).is_empty())
        .then_some("another restart could cost the quorum")
}
