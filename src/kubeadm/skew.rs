//! Kubernetes' rules on which versions may run together.

use super::release::Release;
use crate::error::{Error, Result};
use crate::model::Version;

/// How many minors a kubelet may trail the API server.
pub const KUBELET_LAG: u64 = 3;

/// A control plane moves one minor at a time. No flag lifts this.
pub fn require_one_step(running: &Version, target: &Version) -> Result<()> {
    if running.minor().abs_diff(target.minor()) <= 1 {
        return Ok(());
    }
    let cause =
        format!("[VersionSkew] {target} is more than one minor from the running {running}; nothing was changed");
    Err(Error::refused(cause).hint(match path(running, target).first() {
        Some(first) if target > running => {
            format!("go to {first} first; `kubewinch upgrade plan {target}` shows the path")
        }
        _ => "check the version: a cluster cannot go back that far".to_owned(),
    }))
}

/// The releases that lead to the target, with the newest known patch of each minor on the way.
pub fn path(running: &Version, target: &Version) -> Vec<Version> {
    let between = Release::all()
        .map(|release| release.version)
        .filter(|hop| hop.minor() > running.minor() && hop.minor() < target.minor());
    between.chain([target.clone()]).collect()
}
