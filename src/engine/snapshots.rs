//! Takes, lists and rotates the etcd snapshots on a node.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use super::machine::Machine;
use crate::error::Result;
use crate::host::Disk;
use crate::model::{EtcdAccess, Version};

const NAME: &str = "etcd-%Y%m%dT%H%M%SZ";
const BEFORE: &str = "-before-";

/// The serialised names are in `cluster snapshots -o json`, so they are stable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotFile {
    pub path: PathBuf,
    pub taken: Timestamp,
    pub bytes: u64,
    /// The version whose roll began with this snapshot.
    pub before: Option<Version>,
}

/// Lists the snapshots that kubewinch has put in a directory, oldest first.
pub fn list(disk: &Disk, directory: &Path) -> Result<Vec<SnapshotFile>> {
    let describe = |path: PathBuf| {
        let stem = path.file_name()?.to_str()?.strip_suffix(".db")?;
        let (name, before) = match stem.split_once(BEFORE) {
            Some((name, version)) => (name, Some(version.parse().ok()?)),
            None => (stem, None),
        };
        let taken = TimeZone::UTC.to_timestamp(DateTime::strptime(NAME, name).ok()?).ok()?;
        Some(SnapshotFile { bytes: disk.locate(&path).metadata().ok()?.len(), path, taken, before })
    };
    Ok(disk.list(directory)?.into_iter().filter_map(describe).collect())
}

/// Takes a snapshot, and deletes older ones only after it is verified. It keeps the newest `keep`, and besides them the
/// oldest and the newest from before each version.
pub async fn take(
    machine: &dyn Machine,
    etcd: &EtcdAccess,
    directory: &Path,
    keep: usize,
    before: Option<&Version>,
) -> Result<()> {
    let disk = machine.disk();
    for abandoned in disk.list(directory)? {
        let name = abandoned.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with(".etcd-") && name.ends_with(".db.kubewinch") {
            disk.remove(&abandoned)?;
        }
    }
    let suffix = before.map(|version| format!("{BEFORE}{version}")).unwrap_or_default();
    let path = directory.join(format!("{}{suffix}.db", Timestamp::now().strftime(NAME)));
    machine.snapshot(etcd, disk.draft(&path, 0o600)?).await.map_err(|error| error.within("cannot snapshot etcd"))?;
    let mut older = list(disk, directory)?;
    older.retain(|other| other.path != path && other.before.as_ref() == before);
    let rotated = if before.is_some() {
        &older[older.len().min(1)..]
    } else {
        &older[..(older.len() + 1).saturating_sub(keep.max(1))]
    };
    rotated.iter().try_for_each(|old| disk.remove(&old.path))
}
