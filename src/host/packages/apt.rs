//! Packages on Debian and Ubuntu.

use std::path::Path;

use futures::future::join_all;

use super::{Staging, TIMEOUT, command, join_args, run};
use crate::error::{Error, Result};
use crate::host::system;
use crate::model::{Package, PackageManager};

/// Returns the package that owns each file, if one does. All are searched at once, since a search reads dpkg's whole
/// database.
pub async fn owners(files: &[&str]) -> Vec<Option<Package>> {
    let search = command("dpkg-query", &[&["--search"], files].concat(), Path::new("/"));
    // The exit status is ignored, because it is a failure if any one file has no owner.
    let found = system::run_to_end(search, "dpkg-query", TIMEOUT).await.map(|output| output.stdout).unwrap_or_default();
    let found = String::from_utf8_lossy(&found);
    join_all(files.iter().map(async |file| installed(owner_name(&found, file)?).await)).await
}

fn owner_name<'a>(search_output: &'a str, file: &str) -> Option<&'a str> {
    let mut owners = search_output.lines().filter_map(|line| line.strip_suffix(file)?.strip_suffix(": "));
    owners
        .rfind(|owner| !owner.starts_with("diversion by ") && !owner.starts_with("local diversion "))?
        .split(':')
        .next()
}

async fn installed(name: &str) -> Option<Package> {
    let shown = run("dpkg-query", &["--show", "--showformat=${Version} ${Status}", name], Path::new("/")).await.ok()?;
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

#[cfg(test)]
#[test]
fn each_file_of_one_search_gets_its_own_owner() {
    let output = "kubelet: /usr/bin/kubelet\n\
        diversion by wrapper from: /usr/bin/kubectl\ndiversion by wrapper to: /usr/bin/kubectl.real\n\
        kubectl:amd64: /usr/bin/kubectl\n\
        local diversion from: /usr/bin/kubeadm\nlocal diversion to: /usr/bin/kubeadm.distrib\n";
    let files = ["/usr/bin/kubelet", "/usr/bin/kubectl", "/usr/bin/kubeadm", "/bin/kubelet"];
    assert_eq!(files.map(|file| owner_name(output, file)), [Some("kubelet"), Some("kubectl"), None, None]);
}
