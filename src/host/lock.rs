//! A file lock that allows one run at a time on a host. The kernel releases it when the process exits or is killed.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use super::Disk;
use crate::error::{Context, Error, Result};
use crate::model::paths;

pub struct HostLock {
    _held: File,
}

impl HostLock {
    pub async fn take(disk: &Disk, command: &str) -> Result<Self> {
        let mut options = OpenOptions::new();
        let mut file =
            options.append(true).create(true).mode(0o600).open(disk.locate(paths::LOCK)).context(paths::LOCK)?;
        // Retry a few times, because `upgrade status` takes the lock briefly to see whether a run is in progress.
        for _ in 0..5 {
            match file.try_lock() {
                Ok(()) => {
                    let since = jiff::Timestamp::now().strftime("%F %T UTC");
                    let holder = format!("`kubewinch {command}` (process {}, since {since})", std::process::id());
                    file.set_len(0).and_then(|()| file.write_all(holder.as_bytes())).context(paths::LOCK)?;
                    return Ok(Self { _held: file });
                }
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
                Err(TryLockError::Error(error)) => return Err(error).context(paths::LOCK),
            }
        }
        let holder = Self::holder(disk).unwrap_or_else(|| "another kubewinch".into());
        Err(Error::refused(format!("{holder} is running on this host"))
            .hint("wait for it to finish; `kubewinch upgrade status` shows its progress"))
    }

    /// Who holds the lock now, if anyone does.
    pub fn holder(disk: &Disk) -> Option<String> {
        let held =
            matches!(File::open(disk.locate(paths::LOCK)).ok()?.try_lock_shared(), Err(TryLockError::WouldBlock));
        held.then(|| disk.require(paths::LOCK).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_second_run_is_refused_and_told_who_holds_the_lock() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("run")).unwrap();
        let disk = Disk::under(root.path());
        let first = HostLock::take(&disk, "upgrade apply").await.unwrap();
        let refusal = HostLock::take(&disk, "upgrade node").await.err().unwrap();
        assert!(refusal.cause.starts_with(&format!("`kubewinch upgrade apply` (process {}", std::process::id())));
        drop(first);
        assert_eq!(HostLock::holder(&disk), None);
    }
}
