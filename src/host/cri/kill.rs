//! Sends SIGKILL to a container's process, which the CRI has no call for.
//!
//! A stop with no grace period is that on containerd, but CRI-O sends SIGTERM first. An API server that gets even a
//! moment to handle SIGTERM takes its node out of the `kubernetes` Service's endpoints.

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde_json::Value;

use super::Runtime;

impl Runtime {
    /// Returns `None` if no signal was sent.
    pub(super) async fn kill(&self, container: &str) -> Option<()> {
        let reply = self.status_reply(container, true).await.ok()?;
        let info: Value = serde_json::from_str(reply.info.get("info")?).ok()?;
        let pid = Pid::from_raw(info["pid"].as_u64()?.try_into().ok()?)?;
        // The pid may have been reused, or be of another namespace. The handle pins the process while that is checked.
        let process = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        let cgroups = std::fs::read_to_string(format!("/proc/{}/cgroup", pid.as_raw_nonzero())).ok()?;
        if container.is_empty() || !cgroups.contains(container) {
            return None;
        }
        pidfd_send_signal(process, Signal::KILL).ok()
    }
}
