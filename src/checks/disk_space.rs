//! Checks that there is enough free disk space for the etcd snapshot and for the files that the run writes.

use indicatif::HumanBytes;

use super::{CheckContext, Findings};
use crate::model::Step;

const FOR_FILES: u64 = 4 << 20;
/// The space that must stay free after the snapshot, because etcd may use the same disk.
const MARGIN: u64 = 64 << 20;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(node) = context.node().filter(|_| !context.steps.is_empty()) else { return };
    let members = node.etcd.iter().flat_map(|etcd| etcd.members.iter().flatten());
    let database = members.filter_map(|member| Some(member.status.as_ref().ok()?.database_bytes)).max().unwrap_or(0);
    for (folder, free) in &node.system.free_bytes {
        let gets_snapshot = context
            .steps
            .iter()
            .any(|step| matches!(step, Step::SnapshotEtcd { directory, .. } if directory == folder));
        let needed = if gets_snapshot { database.saturating_add(MARGIN) } else { FOR_FILES };
        if *free < needed {
            let mut fix =
                format!("free some space{}", if gets_snapshot { ", or choose another --backup-dir" } else { "" });
            if node.system.kubeadm_backups > 0 {
                fix +=
                    &format!("; /etc/kubernetes/tmp holds {} of kubeadm's etcd backups", node.system.kubeadm_backups);
            }
            findings.block(
                format!("{} has {} free and needs {}", folder.display(), HumanBytes(*free), HumanBytes(needed)),
                fix,
            );
        }
    }
}
