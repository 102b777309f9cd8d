//! Checks etcd's health. A stacked etcd needs every member healthy; an external etcd needs one healthy endpoint.

use super::{CheckContext, Findings, Severity};
use crate::model::EtcdMember;

const SLOW_MILLIS: u64 = 1000;

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some(etcd) = context.node().and_then(|node| node.etcd.as_ref()) else { return };
    let members = match &etcd.members {
        Ok(members) => members,
        Err(reason) => {
            return findings.block(format!("etcd does not answer: {reason}"), "see its log under /var/log/pods");
        }
    };
    let faults = EtcdMember::faults(members);
    let severity =
        if etcd.local.is_some() || faults.len() == members.len() { Severity::Blocker } else { Severity::Warning };
    for (member, fault) in faults {
        let has_alarm = member.status.as_ref().is_ok_and(|status| !status.alarms.is_empty());
        let fix = if has_alarm {
            "fix the cause, then `etcdctl alarm disarm`"
        } else {
            "fix that member, or remove it from etcd"
        };
        findings.add(severity, fault, fix);
    }
    if etcd.read_millis > SLOW_MILLIS {
        findings.warn(
            format!("a read from etcd took {} ms", etcd.read_millis),
            "reduce the load on etcd's disk first: a new API server may fail to start if etcd is slow",
        );
    }
}
