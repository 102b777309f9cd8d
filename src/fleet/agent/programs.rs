//! kubelet, kubeadm and kubectl on a node: plain files, or packages.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::packages::{self, Package};
use crate::assets::{Asset, PROGRAMS};
use crate::checks::{Finding, Severity};
use crate::error::{Context, Error, Result};
use crate::fleet::protocol::{FILES, FOLDER, Release};
use crate::host::{Disk, each_chunk, system};
use crate::model::Version;

pub const CHECK: &str = "NodePrograms";
const FOLDERS: [&str; 4] = ["/usr/local/bin", "/usr/bin", "/opt/bin", "/usr/local/sbin"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub name: String,
    path: PathBuf,
    pub package: Option<Package>,
}

/// Those that can be replaced, and what is in the way of the others.
pub async fn find() -> (Vec<Program>, Vec<Finding>) {
    let kubelet = system::kubelet_unit().await.settings;
    let (mut programs, mut findings) = (Vec::new(), Vec::new());
    for name in PROGRAMS {
        let first = (name == "kubelet").then(|| PathBuf::from(system::kubelet_program(&kubelet))).into_iter();
        let found = first.chain(FOLDERS.map(|folder| Path::new(folder).join(name))).find(|path| path.is_file());
        let fault = match found {
            Some(path) => inspect(name, path).await.map(|program| programs.push(program)).err(),
            None => (name == "kubelet").then(|| "the kubelet's unit names no program that exists".to_owned()),
        };
        let severity = if name == "kubelet" { Severity::Blocker } else { Severity::Warning };
        findings.extend(fault.map(|fault| Finding {
            severity,
            ..Finding::blocker(CHECK, fault, format!("upgrade {name} there by your own means"))
        }));
    }
    (programs, findings)
}

async fn inspect(name: &str, named: PathBuf) -> Result<Program, String> {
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
        _ => Ok(Program { name: name.to_owned(), path, package }),
    }
}

fn packaged(programs: &[Program]) -> Vec<Package> {
    programs.iter().filter_map(|program| program.package.clone()).collect()
}

pub async fn stage(programs: &[Program], release: &Release) -> Result<()> {
    for name in release.files.keys() {
        let path = verified(release, name)?;
        if name != "kubelet" {
            continue;
        }
        let reported = system::installed_kubelet(&path.to_string_lossy())
            .await
            .and_then(|version| version.parse::<Version>().ok());
        if reported.as_ref().map(Version::numbers) != Some(release.version.numbers()) {
            let fault = reported.map_or("does not run here".to_owned(), |version| format!("reports {version}"));
            return Err(Error::failed(format!("the source's kubelet {} {fault}", release.version))
                .hint("check that file in --release-source"));
        }
    }
    packages::download(&packaged(programs), &release.version).await
}

/// Asked again before the install: a staged file is not synced, and the node may have lost power since.
fn verified(release: &Release, name: &str) -> Result<PathBuf> {
    let sum = release.files.get(name).ok_or_else(|| Error::failed(format!("{name} was not staged")))?;
    let staged = Asset::of(&Path::new(FILES).join(sum))?;
    if staged.sha256 != *sum {
        return Err(Error::failed(format!("the copy of {name} {} does not match its checksum", release.version))
            .hint("run the same command, which copies it again"));
    }
    Ok(staged.path)
}

fn copy_of(program: &Program) -> PathBuf {
    Path::new(FOLDER).join(format!("before-{}", program.name))
}

/// A second name costs no space, and the file under it outlives a replacement.
pub fn keep_copies(programs: &[Program]) -> Result<()> {
    programs.iter().try_for_each(|program| {
        Disk::system().remove(copy_of(program))?;
        std::fs::hard_link(&program.path, copy_of(program)).or_else(|_| place(&program.path, &copy_of(program)))
    })
}

fn place(source: &Path, destination: &Path) -> Result<()> {
    let file = std::fs::File::open(source).context(source.display())?;
    let mut draft = Disk::system().draft(destination, 0o755)?;
    each_chunk(file, |bytes| draft.append(bytes))?;
    draft.commit()
}

pub async fn install(programs: &[Program], release: &Release) -> Result<()> {
    for program in programs.iter().filter(|program| program.package.is_none()) {
        place(&verified(release, &program.name)?, &program.path)?;
    }
    packages::install(&packaged(programs), &release.version).await
}

/// It gives a remark for the operator, if a package's file had to be overwritten.
pub async fn restore(programs: &[Program], attempted: &Version) -> Result<String> {
    let fault = packages::restore(&packaged(programs), attempted).await.err();
    for program in programs.iter().filter(|program| program.package.is_none() || fault.is_some()) {
        place(&copy_of(program), &program.path)?;
    }
    Ok(fault
        .map(|fault| {
            format!(" The old packages could not be installed ({fault}), so their files were copied over the new ones.")
        })
        .unwrap_or_default())
}
