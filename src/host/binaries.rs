//! Finds, verifies, replaces and restores a node's kubelet, kubeadm and kubectl, as plain files or as packages.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Disk, each_chunk, packages, sha256, system};
use crate::error::{Context, Error, Result};
use crate::model::{BINARIES, Binary, Package, Version, paths};

const FOLDERS: [&str; 4] = ["/usr/local/bin", "/usr/bin", "/opt/bin", "/usr/local/sbin"];

/// Returns the binaries that can be replaced, and for each of the others its name and the reason.
pub async fn find() -> (Vec<Binary>, Vec<(&'static str, String)>) {
    let kubelet = system::kubelet_unit().await.settings;
    let (mut binaries, mut problems) = (Vec::new(), Vec::new());
    for name in BINARIES {
        let first = (name == "kubelet").then(|| PathBuf::from(system::kubelet_binary(&kubelet))).into_iter();
        let found = first.chain(FOLDERS.map(|folder| Path::new(folder).join(name))).find(|path| path.is_file());
        let problem = match found {
            Some(path) => inspect(name, path).await.map(|binary| binaries.push(binary)).err(),
            None => (name == "kubelet").then(|| "the kubelet's systemd unit names no binary that exists".to_owned()),
        };
        problems.extend(problem.map(|problem| (name, problem)));
    }
    (binaries, problems)
}

async fn inspect(name: &str, named: PathBuf) -> Result<Binary, String> {
    let path = std::fs::canonicalize(&named).unwrap_or(named);
    let package = packages::owner(&path).await;
    let is_writable =
        || path.parent().is_some_and(|folder| rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok());
    match &package {
        // A link may lead to a launcher, such as snap, that must not be overwritten.
        _ if !path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(name)) => {
            Err(format!("{name} is a link to {}", path.display()))
        }
        Some(package) if package.name != name => {
            Err(format!("{} belongs to the package {}, which is not Kubernetes' own", path.display(), package.name))
        }
        None if !is_writable() => Err(format!("{} is on a read-only file system", path.display())),
        _ => Ok(Binary { name: name.to_owned(), path, package, sha256: None }),
    }
}

pub fn packages_of(binaries: &[Binary]) -> Vec<Package> {
    binaries.iter().filter_map(|binary| binary.package.clone()).collect()
}

fn plain_files(binaries: &[Binary]) -> impl Iterator<Item = &Binary> {
    binaries.iter().filter(|binary| binary.package.is_none())
}

/// Verifies the uploaded files, runs the new kubelet's `--version`, and downloads the packages.
pub async fn stage(binaries: &[Binary], version: &Version) -> Result<()> {
    for binary in plain_files(binaries) {
        let path = verified_upload(binary, version)?;
        if binary.name != "kubelet" {
            continue;
        }
        let reported = system::installed_kubelet(&path.to_string_lossy()).await;
        let reported = reported.and_then(|version| version.parse::<Version>().ok());
        if reported.as_ref().map(Version::numbers) != Some(version.numbers()) {
            let fault = reported.map_or("does not run here".to_owned(), |version| format!("reports {version}"));
            return Err(Error::failed(format!("the source's kubelet {version} {fault}"))
                .hint("check that file in --release-source"));
        }
    }
    packages::download(&packages_of(binaries), version).await
}

/// Returns the path of a binary's upload, after checking its SHA-256. The install checks it again, because an
/// upload is not synced to disk and the node may have lost power since.
fn verified_upload(binary: &Binary, version: &Version) -> Result<PathBuf> {
    let again = "run the same command, which uploads it again";
    let expected = binary.sha256.as_ref();
    let expected = expected.ok_or_else(|| Error::failed(format!("{} was not uploaded", binary.name)).hint(again))?;
    let path = Path::new(paths::UPLOADS).join(expected);
    let digest = sha256(File::open(&path).context(path.display())?)?;
    if digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>() != *expected {
        let cause = format!("the copy of {} {version} does not match its checksum", binary.name);
        return Err(Error::failed(cause).hint(again));
    }
    Ok(path)
}

/// Lists the binaries that were installed before the first attempt at a version. An earlier release of kubewinch
/// may have written it, so the field names are stable.
#[derive(Serialize, Deserialize)]
struct Backup {
    attempt: Version,
    #[serde(rename = "programs")]
    binaries: Vec<Binary>,
    /// The repository files that the install edits. The first release did not list them.
    #[serde(default)]
    repositories: Option<Vec<PathBuf>>,
}

impl Backup {
    fn index() -> PathBuf {
        Path::new(paths::ROLL).join("before.json")
    }

    fn path_of(binary: &Binary) -> PathBuf {
        Path::new(paths::ROLL).join(format!("before-{}", binary.name))
    }

    fn load(attempt: &Version) -> Option<Self> {
        let backup: Self = serde_json::from_str(&Disk::system().read(Self::index()).ok()??).ok()?;
        (backup.attempt == *attempt).then_some(backup)
    }
}

/// Whether an upgrade to this version has been attempted since the last roll that finished.
pub fn has_backup(attempt: &Version) -> bool {
    Backup::load(attempt).is_some()
}

/// Hard-links the old binaries, so that they take no extra space. A backup from an interrupted attempt at the
/// same version is kept, because that attempt may already have replaced them.
pub fn back_up(binaries: &[Binary], attempt: &Version) -> Result<()> {
    if binaries.is_empty() || has_backup(attempt) {
        return Ok(());
    }
    for binary in binaries {
        let link = Backup::path_of(binary);
        Disk::system().remove(&link)?;
        std::fs::hard_link(&binary.path, &link).or_else(|_| copy_atomically(&binary.path, &link))?;
    }
    let edits = packages::repository_edits(&packages_of(binaries), attempt)?;
    let repositories = Some(edits.into_iter().map(|edit| edit.path).collect());
    let backup = Backup { attempt: attempt.clone(), binaries: binaries.to_vec(), repositories };
    Disk::system().write(Backup::index(), &serde_json::json!(backup).to_string(), 0o600)
}

fn copy_atomically(source: &Path, destination: &Path) -> Result<()> {
    let file = File::open(source).context(source.display())?;
    let mut draft = Disk::system().draft(destination, 0o755)?;
    each_chunk(file, |bytes| draft.append(bytes))?;
    draft.commit()
}

pub async fn install(binaries: &[Binary], version: &Version) -> Result<()> {
    for binary in plain_files(binaries) {
        copy_atomically(&verified_upload(binary, version)?, &binary.path)?;
    }
    packages::install(&packages_of(binaries), version).await
}

/// Puts the backed-up binaries back. Returns a note for the operator if a package's files had to be overwritten.
pub async fn restore(attempt: &Version) -> Result<Option<String>> {
    let Backup { binaries, repositories, .. } =
        Backup::load(attempt).ok_or_else(|| Error::failed(format!("{} has no backup of them", paths::ROLL)))?;
    let fault = packages::restore(&packages_of(&binaries), attempt, repositories.as_deref()).await.err();
    for binary in binaries.iter().filter(|binary| binary.package.is_none() || fault.is_some()) {
        copy_atomically(&Backup::path_of(binary), &binary.path)?;
    }
    Ok(fault.map(|fault| {
        format!("The old packages could not be installed ({fault}), so their files were copied over the new ones.")
    }))
}
