//! Kubernetes' own packages, through apt or dnf. Each minor has its own repository.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::error::{Context, Error, Result};
use crate::fleet::protocol::FOLDER;
use crate::host::{Disk, system};
use crate::model::Version;

const TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Manager {
    Apt,
    Dnf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Package {
    manager: Manager,
    pub name: String,
    version: String,
    held: bool,
}

async fn run(program: &str, arguments: &[&str], folder: &Path) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).current_dir(folder).envs([
        ("DEBIAN_FRONTEND", "noninteractive"),
        ("NEEDRESTART_SUSPEND", "1"),
        ("LC_ALL", "C"),
    ]);
    system::output_of(command, program, TIMEOUT).await
}

pub async fn owner(file: &Path) -> Option<Package> {
    let (file, root) = (file.to_str()?, Path::new("/"));
    if let Ok(found) = run("dpkg-query", &["--search", file], root).await {
        let name = found.lines().rfind(|line| !line.starts_with("diversion"))?.split(':').next()?;
        let shown = run("dpkg-query", &["--show", "--showformat=${Version} ${Status}", name], root).await.ok()?;
        let (version, status) = shown.split_once(' ')?;
        return Some(Package {
            manager: Manager::Apt,
            name: name.into(),
            version: version.into(),
            held: status.starts_with("hold"),
        });
    }
    let found =
        run("rpm", &["--query", "--file", "--queryformat=%{NAME} %{VERSION}-%{RELEASE}", file], root).await.ok()?;
    let (name, version) = found.split_once(' ')?;
    Some(Package { manager: Manager::Dnf, name: name.into(), version: version.into(), held: false })
}

impl Manager {
    fn repository_files(self) -> Result<Vec<PathBuf>> {
        let disk = Disk::system();
        let mut files = disk.list(if self == Self::Apt { "/etc/apt/sources.list.d" } else { "/etc/yum.repos.d" })?;
        files.extend((self == Self::Apt).then(|| PathBuf::from("/etc/apt/sources.list")));
        files.retain(|file| {
            file.is_file()
                && file
                    .extension()
                    .is_some_and(|ending| ["list", "sources", "repo"].iter().any(|known| ending == *known))
        });
        Ok(files)
    }
}

/// Points the repositories of these minors at another. CRI-O's are laid out alike, and are not ours to move.
fn with_minor(text: &str, old: std::ops::RangeInclusive<u64>, new: u64) -> String {
    let moved = |line: &str| {
        old.clone().fold(line.to_owned(), |line, minor| line.replace(&format!("/v1.{minor}/"), &format!("/v1.{new}/")))
    };
    text.split_inclusive('\n').map(|line| if line.contains("cri-o") { line.to_owned() } else { moved(line) }).collect()
}

fn installed_minor(packages: &[Package]) -> u64 {
    packages.iter().filter_map(|package| package.version.split('.').nth(1)?.parse().ok()).min().unwrap_or(0)
}

fn staging(version: &Version, part: &str) -> Result<PathBuf> {
    let folder = Path::new(FOLDER).join(format!("packages-{version}/{part}"));
    std::fs::create_dir_all(&folder).context(folder.display()).map(|()| folder)
}

/// Downloads through a copy of the repository settings, so that the node's own stay as they are until the install.
/// The installed packages are fetched too, for going back. Their repository may be gone, which stops nothing.
pub async fn download(packages: &[Package], version: &Version) -> Result<()> {
    let Some(manager) = packages.first().map(|package| package.manager) else { return Ok(()) };
    let (disk, [sources, new, old]) = (Disk::system(), ["sources", "new", "old"].map(|part| staging(version, part)));
    let (sources, new, old) = (sources?, new?, old?);
    for file in manager.repository_files()? {
        let text = with_minor(&disk.require(&file)?, installed_minor(packages)..=version.minor(), version.minor());
        disk.write(sources.join(file.file_name().unwrap_or_default()), &text, 0o644)?;
    }
    let number = version.to_string().split_off(1);
    let outcome = match manager {
        Manager::Apt => download_debs(packages, &number, &sources, &new, &old).await,
        Manager::Dnf => download_rpms(packages, &number, &sources, &new, &old).await,
    };
    outcome.map_err(|error| {
        error
            .within(format!("cannot download the packages of {version}"))
            .hint("check the Kubernetes repository of that minor, and its signing key")
    })
}

fn words<'a>(fixed: &[&'a str], more: &'a [String]) -> Vec<&'a str> {
    fixed.iter().copied().chain(more.iter().map(String::as_str)).collect()
}

async fn download_debs(packages: &[Package], number: &str, sources: &Path, new: &Path, old: &Path) -> Result<()> {
    let installed: Vec<_> = packages.iter().map(|package| format!("{}={}", package.name, package.version)).collect();
    let _ = run("apt-get", &words(&["download", "-oAPT::Sandbox::User=root"], &installed), old).await;

    let mut options = vec![
        format!("-oDir::Etc::SourceParts={}", sources.display()),
        format!("-oDir::Cache::Archives={}", new.display()),
    ];
    options.extend(
        ["-oDir::Etc::SourceList=/dev/null", "-oAPT::Get::List-Cleanup=0", "-oDPkg::Lock::Timeout=120"]
            .map(String::from),
    );
    // Another repository's fault matters only if it hides our packages.
    let refreshed = run("apt-get", &words(&["update"], &options), new).await;
    let mut wanted = Vec::new();
    for Package { name, .. } in packages {
        let listed = run("apt-cache", &words(&["madison", name], &options), new).await?;
        let mut versions = listed.lines().filter_map(|line| line.split('|').nth(1)).map(str::trim);
        let found = versions.find(|version| version.split('-').next() == Some(number));
        let missing =
            || refreshed.clone().err().unwrap_or_else(|| Error::failed(format!("no repository has {name} {number}")));
        wanted.push(format!("{name}={}", found.ok_or_else(missing)?));
    }
    let fixed = [
        "install",
        "--yes",
        "--download-only",
        "--reinstall",
        "--no-remove",
        "--allow-change-held-packages",
        "--allow-downgrades",
    ];
    run("apt-get", &words(&fixed, &[options, wanted].concat()), new).await.map(drop)
}

async fn download_rpms(packages: &[Package], number: &str, sources: &Path, new: &Path, old: &Path) -> Result<()> {
    let mut installed: Vec<_> =
        packages.iter().map(|package| format!("{}-{}", package.name, package.version)).collect();
    installed.push(format!("--destdir={}", old.display()));
    let _ = dnf(&["reinstall", "--downloadonly"], &installed, old).await;

    let mut wanted: Vec<_> = packages.iter().map(|package| format!("{}-{number}", package.name)).collect();
    wanted.extend([format!("--setopt=reposdir={}", sources.display()), format!("--destdir={}", new.display())]);
    dnf(&["install", "--refresh", "--downloadonly"], &wanted, new).await
}

/// Kubernetes' own instructions hold its packages by excluding them, and some operators by a version lock.
async fn dnf(action: &[&str], more: &[String], folder: &Path) -> Result<()> {
    let past_holds = ["--assumeyes", "--disableexcludes=all", "--disableplugin=versionlock"];
    // Otherwise the first install would delete every other package that has been staged.
    let keep = ["--setopt=keepcache=True"];
    run("dnf", &words(&[action, &past_holds, &keep].concat(), more), folder).await.map(drop)
}

pub async fn install(packages: &[Package], version: &Version) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    install_from(packages, &staging(version, "new")?).await?;
    move_repositories(packages, installed_minor(packages)..=version.minor(), version.minor())
}

pub async fn restore(packages: &[Package], attempted: &Version) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    move_repositories(packages, attempted.minor()..=attempted.minor(), installed_minor(packages))?;
    install_from(packages, &staging(attempted, "old")?).await
}

fn move_repositories(packages: &[Package], old: std::ops::RangeInclusive<u64>, new: u64) -> Result<()> {
    let disk = Disk::system();
    for file in packages[0].manager.repository_files()? {
        let text = disk.require(&file)?;
        let moved = with_minor(&text, old.clone(), new);
        if moved != text {
            disk.write(&file, &moved, 0o644)?;
        }
    }
    Ok(())
}

async fn install_from(packages: &[Package], folder: &Path) -> Result<()> {
    let files = Disk::system().list(folder)?.into_iter().map(|file| file.display().to_string());
    let files: Vec<_> = files.filter(|file| file.ends_with(".deb") || file.ends_with(".rpm")).collect();
    if files.is_empty() {
        return Err(Error::failed("no package file was staged"));
    }
    if packages[0].manager == Manager::Dnf {
        dnf(&["install", "--disablerepo=*"], &files, folder).await?;
    } else {
        let fixed =
            ["install", "--yes", "--reinstall", "--no-remove", "--allow-change-held-packages", "--allow-downgrades"];
        let options = ["-oDPkg::Lock::Timeout=120", "-oDPkg::Options::=--force-confold", "-oAPT::Sandbox::User=root"];
        let installed = run("apt-get", &words(&[&fixed[..], &options].concat(), &files), folder).await;
        let held: Vec<_> = packages.iter().filter(|package| package.held).map(|package| package.name.clone()).collect();
        if !held.is_empty() {
            run("apt-mark", &words(&["hold"], &held), folder).await?;
        }
        installed?;
    }
    run("systemctl", &["daemon-reload"], folder).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kubernetes_repository_moves() {
        let text = "deb https://pkgs.k8s.io/core:/stable:/v1.33/deb/ /\ndeb https://mirror/isv:/cri-o:/stable:/v1.33/deb/ /\ndeb https://x/v1.2/ /";
        assert_eq!(with_minor(text, 32..=34, 34), text.replacen("1.33", "1.34", 1));
    }
}
