//! Replacing the kubelet, and putting the old one back with its configuration.

use std::collections::BTreeMap;
use std::path::Path;

use futures::TryFutureExt;
use serde::{Deserialize, Serialize};

use super::programs::{self, Program};
use crate::engine::journal::NodeAccess;
use crate::engine::machine::ThisMachine;
use crate::engine::{DEFAULT_TIMEOUT, Engine};
use crate::error::{Context, Error, Result};
use crate::facts::{self, Node};
use crate::fleet::protocol::{FOLDER, Release};
use crate::host::Disk;
use crate::model::{Component, Version, paths};

/// The node before the first attempt at a release. An interrupted attempt must not overwrite it.
#[derive(Serialize, Deserialize)]
struct Before {
    attempt: Version,
    files: BTreeMap<String, Option<String>>,
    programs: Vec<Program>,
}

fn note() -> String {
    format!("{FOLDER}/before.json")
}

fn load() -> Option<Before> {
    serde_json::from_str(&Disk::system().read(note()).ok()??).ok()
}

async fn remember(attempt: &Version) -> Result<Before> {
    if let Some(before) = load().filter(|before| before.attempt == *attempt) {
        return Ok(before);
    }
    let (disk, record) = (Disk::system(), format!("{}/kubelet.json", paths::RECORDS));
    let paths = [paths::KUBELET_CONFIG, paths::KUBELET_FLAGS, paths::KUBELET_INSTANCE_CONFIG, &record];
    let files = paths.iter().map(|path| Ok((path.to_string(), disk.read(path)?))).collect::<Result<_>>()?;
    let before = Before { attempt: attempt.clone(), files, programs: programs::find().await.0 };
    programs::keep_copies(&before.programs)?;
    disk.write(note(), &serde_json::to_string(&before).context(note())?, 0o600)?;
    Ok(before)
}

async fn this_node() -> Result<(Node, ThisMachine)> {
    let node = facts::node::read(&Disk::system()).await?;
    let machine = ThisMachine::new(&NodeAccess::of(&node, paths::ADMIN_CONF.into()))?;
    Ok((node, machine))
}

async fn excuse_etcd() -> Result<()> {
    let (node, machine) = this_node().await?;
    let Some(etcd) = facts::node::etcd_of(&node).await.and_then(|etcd| etcd.local) else { return Ok(()) };
    Engine { machine: &machine, timeout: DEFAULT_TIMEOUT }.excuse_etcd(&etcd).await
}

async fn restart() -> Result<()> {
    let (node, machine) = this_node().await?;
    let components: Vec<_> =
        Component::ALL.into_iter().filter(|one| node.control_plane && node.manifest(*one).is_ok()).collect();
    Engine { machine: &machine, timeout: DEFAULT_TIMEOUT }.restart_kubelet_under(&components).await
}

/// The error, if any, and whether the node then runs what it ran before.
pub async fn replace(release: &Release, update_files: impl Future<Output = Result<()>>) -> (Option<Error>, bool) {
    let before = match excuse_etcd().and_then(|()| remember(&release.version)).await {
        Ok(before) => before,
        Err(error) => return (Some(error), true),
    };
    let attempt = async {
        update_files.await?;
        programs::install(&before.programs, release).await?;
        restart().await
    };
    match attempt.await {
        Ok(()) => (None, false),
        Err(error) => give_up(error).await,
    }
}

pub async fn give_up(Error { cause, hint, .. }: Error) -> (Option<Error>, bool) {
    let cause = cause + &hint.map(|hint| format!("\n  On the node: {hint}")).unwrap_or_default();
    match restore().await {
        Ok(remark) => {
            (Some(Error::failed(format!("{cause}\nThe old kubelet is back, with its configuration.{remark}"))), true)
        }
        Err(second) => {
            (Some(Error::failed(format!("{cause}\nPutting the old kubelet back failed too: {second}"))), false)
        }
    }
}

async fn restore() -> Result<String> {
    let (before, disk) = (load().ok_or_else(|| Error::failed("no copy of it was kept"))?, Disk::system());
    for (path, text) in &before.files {
        let mode = if Path::new(path).starts_with(paths::STATE) { 0o600 } else { 0o644 };
        text.as_ref().map_or_else(|| disk.remove(path), |text| disk.write(path, text, mode))?;
    }
    let remark = programs::restore(&before.programs, &before.attempt).await?;
    restart().await?;
    // The operator may now fix these files, and the next attempt must remember them as they are then.
    disk.remove(note()).map(|()| remark)
}
