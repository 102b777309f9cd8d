//! The part of a roll that runs on a node, as a copy of the coordinator.

mod kubelet;
mod packages;
pub mod programs;
pub mod unit;

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use futures::future::join_all;

use super::protocol::{INPUTS, Release};
use crate::checks::{Finding, image_pull};
use crate::error::{Error, Result};
use crate::host::Disk;
use crate::host::cri::Runtime;

/// An earlier roll's patches must not linger.
pub fn store_inputs(inputs: &BTreeMap<PathBuf, String>) -> Result<()> {
    let _ = std::fs::remove_dir_all(INPUTS);
    let _ = std::fs::create_dir_all(Path::new(INPUTS).join("patches"));
    for (path, text) in inputs {
        if !path.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::failed(format!("{} is not a plain relative path", path.display())));
        }
        Disk::system().write(Path::new(INPUTS).join(path), text, 0o600)?;
    }
    Ok(())
}

pub async fn stage(cri_socket: &str, images: &[String], releases: &[Release]) -> Result<Vec<Finding>> {
    let runtime = Runtime::at(cri_socket)?;
    let fetch = async |image: &String| {
        if runtime.has_image(image).await {
            return None;
        }
        runtime.pull(image).await.err().map(|error| image_pull::failure(image, &error.cause))
    };
    let stage_programs = async {
        let (installed, _) = programs::find().await;
        for release in releases {
            programs::stage(&installed, release).await?;
        }
        Ok(())
    };
    let (pulls, staged): (_, Result<()>) = tokio::join!(join_all(images.iter().map(fetch)), stage_programs);
    let unstaged =
        staged.err().map(|error| Finding::blocker(programs::CHECK, &error.cause, error.hint.unwrap_or_default()));
    Ok(pulls.into_iter().flatten().chain(unstaged).collect())
}
