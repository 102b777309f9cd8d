//! What must hold before the local etcd member restarts.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::machine::Machine;
use crate::error::{Error, Result};
use crate::model::{EtcdAccess, EtcdMember};
use crate::report;

/// Another member may be finishing an election.
const PATIENCE: Duration = Duration::from_secs(5);

/// Proves that the other members can carry on alone, and hands them the lead. No flag skips this.
pub async fn prepare(machine: &dyn Machine, etcd: &EtcdAccess) -> Result<()> {
    let began = Instant::now();
    loop {
        let members = machine.etcd_members(etcd).await.unwrap_or_default();
        let local = members.iter().find(|member| etcd.is_local(member)).map(|member| &member.status);
        // A member that is down already costs the quorum nothing more.
        if local.is_some_and(Result::is_err) {
            return Ok(());
        }
        let faults = faults_of_others(&members, etcd);
        if faults.is_empty() {
            let others = members.iter().filter(|member| !member.learner && !etcd.is_local(member));
            // A member that has been upgraded will not restart again, so the lead need move only once more.
            let heir = others
                .filter_map(|member| member.status.as_ref().ok())
                .max_by_key(|one| (&one.version, one.applied_index));
            if let Some(heir) = heir.filter(|_| matches!(local, Some(Ok(local)) if local.leader == local.id))
                && let Err(error) = machine.move_leader(etcd, heir.id).await
            {
                report::warn(format!("etcd's leader could not be moved ({error}); it hands over as it stops"));
            }
            return Ok(());
        }
        if began.elapsed() > PATIENCE {
            return Err(Error::refused(format!(
                "restarting this etcd member could cost the quorum: {}",
                faults.join("; ")
            ))
            .hint("bring that member back, or remove it from etcd, and run the same command"));
        }
        sleep(Duration::from_millis(500)).await;
    }
}

pub fn faults_of_others(members: &[EtcdMember], etcd: &EtcdAccess) -> Vec<String> {
    let faults = EtcdMember::faults(members).into_iter();
    faults.filter(|(member, _)| !etcd.is_local(member)).map(|(_, fault)| fault).collect()
}
