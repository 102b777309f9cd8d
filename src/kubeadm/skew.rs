//! The Kubernetes version skew policy.

use super::release::Release;
use crate::error::{Error, Result};
use crate::model::Version;

/// How many minor versions a kubelet may be older than the API server.
pub const KUBELET_LAG: u64 = 3;

/// Refuses to change the control plane by more than one minor version. No flag overrides this.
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

/// Returns the upgrade path: the newest known patch release of each intermediate minor, and then the target.
pub fn path(running: &Version, target: &Version) -> Vec<Version> {
    let newest_patch = |minor| Release::all().map(|release| release.version).find(|known| known.minor() == minor);
    let between = (running.minor() + 1..target.minor())
        .map(|minor| newest_patch(minor).unwrap_or_else(|| Version::kubernetes(minor, 0)));
    between.chain([target.clone()]).collect()
}
