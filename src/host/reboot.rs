//! Asks this host whether it needs a reboot, and whether Kubernetes would start again after one.

use std::path::Path;
use std::time::Duration;

use tokio::process::Command;

use super::{script, system};
use crate::error::{Error, Result};

pub const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// Debian's and Ubuntu's flag file, and SUSE's.
const FLAG_FILES: [&str; 2] = ["/run/reboot-required", "/run/reboot-needed"];
const NEEDS_RESTARTING: &str = "needs-restarting";
const TIMEOUT: Duration = Duration::from_secs(120);

pub fn boot_id() -> Option<String> {
    Some(std::fs::read_to_string(BOOT_ID).ok()?.trim().to_owned())
}

/// Fails on a host whose package manager writes no flag file, if it lacks the program that can tell.
pub fn require_detection() -> Result<()> {
    if ["dnf", "yum"].into_iter().any(script::is_on_path) && !script::is_on_path(NEEDS_RESTARTING) {
        return Err(Error::failed(format!("{NEEDS_RESTARTING} is not installed, so the need for a reboot is unknown"))
            .hint("install dnf-utils there, or pass --reboot=always"));
    }
    Ok(())
}

/// Says why the host needs a reboot, if it does.
pub async fn reason() -> Result<Option<String>> {
    if let Some(file) = FLAG_FILES.into_iter().find(|file| Path::new(file).exists()) {
        return Ok(Some(format!("{file} exists")));
    }
    if !script::is_on_path(NEEDS_RESTARTING) {
        return require_detection().map(|()| None);
    }
    let mut command = Command::new(NEEDS_RESTARTING);
    command.arg("-r");
    let output = system::run_to_end(command, NEEDS_RESTARTING, TIMEOUT).await?;
    match output.status.code() {
        Some(0) => Ok(None),
        Some(1) => Ok(Some(format!("{NEEDS_RESTARTING} says so"))),
        _ => {
            let said = crate::redact::output(&String::from_utf8_lossy(&output.stderr));
            Err(Error::failed(format!("{NEEDS_RESTARTING} -r failed ({}) {}", output.status, said.trim())))
        }
    }
}

pub async fn kubelet_is_disabled() -> bool {
    let shown = system::run("systemctl", &["show", "--property=UnitFileState", "kubelet"], TIMEOUT).await;
    shown.is_ok_and(|state| ["=disabled", "=enabled-runtime"].iter().any(|value| state.ends_with(value)))
}
