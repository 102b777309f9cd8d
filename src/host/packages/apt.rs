//! Packages on Debian and Ubuntu.

use std::path::Path;

use super::{Staging, join_args, run};
use crate::error::{Error, Result};
use crate::model::{Package, PackageManager};

pub async fn owner(file: &str) -> Option<Package> {
    let root = Path::new("/");
    let found = run("dpkg-query", &["--search", file], root).await.ok()?;
    let name = found.lines().rfind(|line| !line.starts_with("diversion"))?.split(':').next()?;
    let shown = run("dpkg-query", &["--show", "--showformat=${Version} ${Status}", name], root).await.ok()?;
    let (version, status) = shown.split_once(' ')?;
    let held = status.starts_with("hold");
    Some(Package { manager: PackageManager::Apt, name: name.into(), version: version.into(), held })
}

pub async fn download(packages: &[Package], number: &str, Staging { sources, new, old }: &Staging) -> Result<()> {
    let installed: Vec<_> = packages.iter().map(|package| format!("{}={}", package.name, package.version)).collect();
    let _ = run("apt-get", &join_args(&["download", "-oAPT::Sandbox::User=root"], &installed), old).await;

    let mut options = vec![
        format!("-oDir::Etc::SourceParts={}", sources.display()),
        format!("-oDir::Cache::Archives={}", new.display()),
    ];
    options.extend(
        ["-oDir::Etc::SourceList=/dev/null", "-oAPT::Get::List-Cleanup=0", "-oDPkg::Lock::Timeout=120"]
            .map(String::from),
    );
    // A failed update is reported only if the packages are then missing, since it may concern another repository.
    let refreshed = run("apt-get", &join_args(&["update"], &options), new).await;
    let mut wanted = Vec::new();
    for Package { name, .. } in packages {
        let listed = run("apt-cache", &join_args(&["madison", name], &options), new).await?;
        let mut versions = listed.lines().filter_map(|line| line.split('|').nth(1)).map(str::trim);
        let found = versions.find(|version| version.split('-').next() == Some(number));
        let missing =
            || refreshed.clone().err().unwrap_or_else(|| Error::failed(format!("no repository has {name} {number}")));
        wanted.push(format!("{name}={}", found.ok_or_else(missing)?));
    }
    let base_args = [
        "install",
        "--yes",
        "--download-only",
        "--reinstall",
        "--no-remove",
        "--allow-change-held-packages",
        "--allow-downgrades",
    ];
    run("apt-get", &join_args(&base_args, &[options, wanted].concat()), new).await.map(drop)
}

pub async fn install(packages: &[Package], files: &[String], folder: &Path) -> Result<()> {
    let base_args =
        ["install", "--yes", "--reinstall", "--no-remove", "--allow-change-held-packages", "--allow-downgrades"];
    let options = ["-oDPkg::Lock::Timeout=120", "-oDPkg::Options::=--force-confold", "-oAPT::Sandbox::User=root"];
    let installed = run("apt-get", &join_args(&[&base_args[..], &options].concat(), files), folder).await;
    let held: Vec<_> = packages.iter().filter(|package| package.held).map(|package| package.name.clone()).collect();
    if !held.is_empty() {
        run("apt-mark", &join_args(&["hold"], &held), folder).await?;
    }
    installed.map(drop)
}
