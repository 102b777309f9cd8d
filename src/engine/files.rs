//! The steps that only write files.

use std::path::{Path, PathBuf};

use jiff::SignedDuration;

use crate::api::kubeconfig::Document;
use crate::error::{Error, Result};
use crate::host::Disk;
use crate::kubeadm::manifest::Manifest;
use crate::kubeadm::meaning;
use crate::model::{Component, Leaf, Step, paths};
use crate::pki;

/// Writes a file, or removes it if `after` is `None`. Fails if someone else has changed it since planning, except for
/// kubewinch's own state files.
pub fn replace(disk: &Disk, path: &Path, before: Option<&str>, after: Option<&str>) -> Result<()> {
    let (present, is_state_file) = (disk.read(path)?, path.starts_with(paths::STATE));
    match after {
        _ if present.as_deref() == after => Ok(()),
        _ if present.as_deref() != before && !is_state_file => Err(changed_meanwhile(path)),
        Some(text) => disk.write(path, text, if is_state_file { 0o600 } else { 0o644 }),
        None => disk.remove(path),
    }
}

pub fn changed_meanwhile(path: &Path) -> Error {
    Error::failed(format!("{} was changed by someone else during the run, and is left alone", path.display()))
        .hint("run the same command again: it starts from the file as it is now")
}

pub fn same_manifest(component: Component, a: &str, b: &str) -> bool {
    let pods = Manifest::parse(component, a).ok().zip(Manifest::parse(component, b).ok());
    pods.is_some_and(|(a, b)| meaning::same(&a.pod, &b.pod))
}

/// Returns the first file that someone else has changed: it matches no step's `before` and no step's `after`.
pub fn first_changed_by_others<'a>(disk: &Disk, steps: impl Iterator<Item = &'a Step> + 'a) -> Option<PathBuf> {
    let mut files: Vec<(PathBuf, bool)> = Vec::new();
    for step in steps.filter(|step| step.is_change()) {
        if let Step::WriteFile { path, before, after } = step {
            files.push((path.clone(), disk.read(path).is_ok_and(|text| text == *before || text == *after)));
        }
        for pod in step.swaps() {
            let text = disk.require(pod.component.manifest()).unwrap_or_default();
            let known = [&pod.before, &pod.after].iter().any(|form| same_manifest(pod.component, form, &text));
            files.push((pod.component.manifest(), known));
        }
    }
    let is_known = |path: &PathBuf| files.iter().any(|(other, known)| other == path && *known);
    files.iter().map(|(path, _)| path).find(|path| !is_known(path)).cloned()
}

pub fn set_server(disk: &Disk, path: &Path, server: &str) -> Result<()> {
    let text = disk.require(path)?;
    let kubeconfig = Document::parse(path, &text)?;
    if kubeconfig.get("cluster", "server") == server {
        return Ok(());
    }
    disk.write(path, &kubeconfig.with(&text, "cluster", "server", server), 0o600)
}

/// Renews a certificate, unless its serial number shows that it has been renewed since planning.
pub fn renew(
    disk: &Disk,
    leaf: &Leaf,
    planned_serial: &str,
    valid_for_seconds: i64,
    added_names: &[String],
) -> Result<()> {
    if pki::summarise(&pki::read(disk, leaf)?)?.serial != planned_serial {
        return Ok(());
    }
    pki::renew(disk, leaf, SignedDuration::from_secs(valid_for_seconds), added_names)
}
