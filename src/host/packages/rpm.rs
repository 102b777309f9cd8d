//! RPM packages, with dnf 4, dnf 5 or zypper. Kubernetes packages are usually pinned, so the pins are lifted for each
//! command, and stay as they are on the node.

use std::path::Path;

use super::{Staging, TIMEOUT, command, join_args, run};
use crate::error::Result;
use crate::host::{Disk, system};
use crate::model::{Package, PackageManager, paths};

const ZYPP_CONFIG: &str = "/etc/zypp/zypp.conf";

pub async fn owner(file: &str) -> Option<Package> {
    let root = Path::new("/");
    let found =
        run("rpm", &["--query", "--file", "--queryformat=%{NAME} %{VERSION}-%{RELEASE}", file], root).await.ok()?;
    let (name, version) = found.split_once(' ')?;
    let manager = if Path::new("/usr/bin/zypper").exists() { PackageManager::Zypper } else { PackageManager::Dnf };
    Some(Package { manager, name: name.into(), version: version.into(), held: false })
}

pub async fn download_with_dnf(
    packages: &[Package],
    number: &str,
    Staging { sources, new, old }: &Staging,
) -> Result<()> {
    let installed: Vec<_> = packages.iter().map(|package| format!("{}-{}", package.name, package.version)).collect();
    let _ = dnf(&["reinstall"], &installed, old, true).await;

    let mut wanted: Vec<_> = packages.iter().map(|package| format!("{}-{number}", package.name)).collect();
    wanted.push(format!("--setopt=reposdir={}", sources.display()));
    dnf(&["install", "--refresh"], &wanted, new, true).await
}

pub async fn install_with_dnf(files: &[String], folder: &Path) -> Result<()> {
    dnf(&["install"], files, folder, false).await
}

/// Runs dnf without `exclude` lines and version locks. With `only_downloads`, the packages go into `folder`. Otherwise no
/// repository is used.
async fn dnf(action: &[&str], more: &[String], folder: &Path, only_downloads: bool) -> Result<()> {
    let (no_pins, destination, offline): (&[&str], _, _) = if run("dnf", &["--version"], folder).await?.contains("dnf5")
    {
        (&["--setopt=disable_excludes=*"], "--setopt=destdir", "--disable-repo=*")
    } else {
        (&["--disableexcludes=all", "--disableplugin=versionlock"], "--destdir", "--disablerepo=*")
    };
    let destination = format!("{destination}={}", folder.display());
    let download: &[&str] = if only_downloads { &["--downloadonly", &destination] } else { &[offline] };
    // Keeps the cache, because otherwise the first install would delete every other staged package.
    let always = ["--assumeyes", "--setopt=keepcache=True"];
    run("dnf", &join_args(&[action, no_pins, download, &always].concat(), more), folder).await.map(drop)
}

pub async fn download_with_zypper(
    packages: &[Package],
    number: &str,
    Staging { sources, new, old }: &Staging,
) -> Result<()> {
    let download = ["install", "--download-only", "--force", "--oldpackage", "--no-recommends"];
    let installed: Vec<_> = packages.iter().map(|package| format!("{}={}", package.name, package.version)).collect();
    let _ =
        zypper(&join_args(&[&["--pkg-cache-dir", &old.to_string_lossy()], &download[..]].concat(), &installed), old)
            .await;

    // The metadata gets a cache of its own, because the repositories keep their names.
    let [sources, metadata, files] = [sources, &sources.join("cache"), new].map(|path| path.display().to_string());
    let places = ["--reposd-dir", &sources, "--cache-dir", &metadata, "--pkg-cache-dir", &files];
    let wanted: Vec<_> = packages.iter().map(|package| format!("{}={number}", package.name)).collect();
    zypper(&join_args(&[&places[..], &download].concat(), &wanted), new).await
}

/// The files were verified as they were downloaded, and a repository may sign only its metadata.
pub async fn install_with_zypper(files: &[String], folder: &Path) -> Result<()> {
    let install = ["--no-remote", "--no-refresh", "install", "--force", "--oldpackage", "--allow-unsigned-rpm"];
    zypper(&join_args(&install, files), folder).await
}

/// Runs zypper with a copy of its configuration that does not apply package locks.
async fn zypper(arguments: &[&str], folder: &Path) -> Result<()> {
    let (disk, copy) = (Disk::system(), Path::new(paths::ROLL).join("zypp.conf"));
    let own = disk.read_lossy(ZYPP_CONFIG)?.unwrap_or_default();
    disk.write(&copy, &format!("{own}\n[main]\nlocksfile.apply = false\n"), 0o600)?;
    let mut zypper = command("zypper", &[&["--non-interactive"], arguments].concat(), folder);
    zypper.env("ZYPP_CONF", &copy).env("ZYPP_LOCK_TIMEOUT", "120");
    system::output_of(zypper, "zypper", TIMEOUT).await.map(drop)
}
