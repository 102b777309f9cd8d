//! Downloads and installs the Kubernetes packages with apt or dnf. Each minor version has its own repository.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::process::Command;

use super::{Disk, system};
use crate::error::{Context, Error, Result};
use crate::model::{Package, PackageManager, Version, paths};

/// Long enough for a slow link. apt and dnf end a stalled download themselves.
const TIMEOUT: Duration = Duration::from_secs(30 * 60);

async fn run(binary: &str, arguments: &[&str], folder: &Path) -> Result<String> {
    let mut command = Command::new(binary);
    command.args(arguments).current_dir(folder).envs([
        ("DEBIAN_FRONTEND", "noninteractive"),
        ("NEEDRESTART_SUSPEND", "1"),
        ("LC_ALL", "C"),
    ]);
    system::output_of(command, binary, TIMEOUT).await
}

/// Returns the deb or rpm package that owns a file, if any.
pub async fn owner(file: &Path) -> Option<Package> {
    let (file, root) = (file.to_str()?, Path::new("/"));
    if let Ok(found) = run("dpkg-query", &["--search", file], root).await {
        let name = found.lines().rfind(|line| !line.starts_with("diversion"))?.split(':').next()?;
        let shown = run("dpkg-query", &["--show", "--showformat=${Version} ${Status}", name], root).await.ok()?;
        let (version, status) = shown.split_once(' ')?;
        return Some(Package {
            manager: PackageManager::Apt,
            name: name.into(),
            version: version.into(),
            held: status.starts_with("hold"),
        });
    }
    let found =
        run("rpm", &["--query", "--file", "--queryformat=%{NAME} %{VERSION}-%{RELEASE}", file], root).await.ok()?;
    let (name, version) = found.split_once(' ')?;
    Some(Package { manager: PackageManager::Dnf, name: name.into(), version: version.into(), held: false })
}

fn repository_files(manager: PackageManager) -> Result<Vec<PathBuf>> {
    let is_apt = manager == PackageManager::Apt;
    let mut files = Disk::system().list(if is_apt { "/etc/apt/sources.list.d" } else { "/etc/yum.repos.d" })?;
    files.extend(is_apt.then(|| PathBuf::from("/etc/apt/sources.list")));
    let is_known = |ending: &std::ffi::OsStr| ["list", "sources", "repo"].iter().any(|known| ending == *known);
    files.retain(|file| file.is_file() && file.extension().is_some_and(is_known));
    Ok(files)
}

/// Rewrites repository URLs of the `old` minors to the `new` one. CRI-O's URLs look alike, and are left alone.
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
    let folder = Path::new(paths::ROLL).join(format!("packages-{version}/{part}"));
    std::fs::create_dir_all(&folder).context(folder.display()).map(|()| folder)
}

/// Downloads the packages of this version, using a copy of the repository files so that the node's own are unchanged
/// until the install. It also tries to download the installed versions, for a rollback. A failure of that is ignored,
/// because their repository may be gone.
pub async fn download(packages: &[Package], version: &Version) -> Result<()> {
    let Some(manager) = packages.first().map(|package| package.manager) else { return Ok(()) };
    let (disk, [sources, new, old]) = (Disk::system(), ["sources", "new", "old"].map(|part| staging(version, part)));
    let (sources, new, old) = (sources?, new?, old?);
    for file in repository_files(manager)? {
        let text = with_minor(&disk.require(&file)?, installed_minor(packages)..=version.minor(), version.minor());
        disk.write(sources.join(file.file_name().unwrap_or_default()), &text, 0o644)?;
    }
    let number = version.to_string().split_off(1);
    let outcome = match manager {
        PackageManager::Apt => download_debs(packages, &number, &sources, &new, &old).await,
        PackageManager::Dnf => download_rpms(packages, &number, &sources, &new, &old).await,
    };
    outcome.map_err(|error| {
        error
            .within(format!("cannot download the packages of {version}"))
            .hint("check the Kubernetes repository of that minor, and its signing key")
    })
}

fn join_args<'a>(base_args: &[&'a str], more: &'a [String]) -> Vec<&'a str> {
    base_args.iter().copied().chain(more.iter().map(String::as_str)).collect()
}

async fn download_debs(packages: &[Package], number: &str, sources: &Path, new: &Path, old: &Path) -> Result<()> {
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

async fn download_rpms(packages: &[Package], number: &str, sources: &Path, new: &Path, old: &Path) -> Result<()> {
    let mut installed: Vec<_> =
        packages.iter().map(|package| format!("{}-{}", package.name, package.version)).collect();
    installed.push(format!("--destdir={}", old.display()));
    let _ = dnf(&["reinstall", "--downloadonly"], &installed, old).await;

    let mut wanted: Vec<_> = packages.iter().map(|package| format!("{}-{number}", package.name)).collect();
    wanted.extend([format!("--setopt=reposdir={}", sources.display()), format!("--destdir={}", new.display())]);
    dnf(&["install", "--refresh", "--downloadonly"], &wanted, new).await
}

/// Runs dnf with `exclude` lines and version locks disabled, because Kubernetes packages are usually pinned with them.
async fn dnf(action: &[&str], more: &[String], folder: &Path) -> Result<()> {
    let ignore_pins = ["--assumeyes", "--disableexcludes=all", "--disableplugin=versionlock"];
    // Keeps the cache, because otherwise the first install would delete every other staged package.
    let keep = ["--setopt=keepcache=True"];
    run("dnf", &join_args(&[action, &ignore_pins, &keep].concat(), more), folder).await.map(drop)
}

pub async fn install(packages: &[Package], version: &Version) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    install_files(packages, &package_files(&staging(version, "new")?)?).await?;
    write_edits(repository_edits(packages, version)?)
}

/// Installs the old packages again. Of the repository files, only `edited` are changed back, or all if it is `None`.
pub async fn restore(packages: &[Package], attempted: &Version, edited: Option<&[PathBuf]>) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let mut reverted = edits(packages, attempted.minor()..=attempted.minor(), installed_minor(packages))?;
    reverted.retain(|edit| edited.is_none_or(|paths| paths.contains(&edit.path)));
    write_edits(reverted)?;
    // Files are chosen by version. If the roll has upgraded this kubelet before, its packages were staged as new.
    let mut staged = package_files(&staging(attempted, "old")?)?;
    if let Some(earlier) = packages[0].version.split('-').next().and_then(|number| number.parse().ok()) {
        staged.extend(package_files(&staging(&earlier, "new")?)?);
    }
    let file_of = |package: &Package| {
        let names = ['_', '-'].map(|separator| format!("/{}{separator}{}", package.name, package.version));
        let found = staged.iter().find(|file| names.iter().any(|name| file.contains(name)));
        found.cloned().ok_or_else(|| Error::failed(format!("{} {} was not staged", package.name, package.version)))
    };
    install_files(packages, &packages.iter().map(file_of).collect::<Result<Vec<_>>>()?).await
}

/// An edit that points the URL in a repository file at another minor version.
pub struct RepositoryEdit {
    pub path: PathBuf,
    pub before: String,
    pub after: String,
}

/// The edits that installing this version makes to the node's repository files.
pub fn repository_edits(packages: &[Package], version: &Version) -> Result<Vec<RepositoryEdit>> {
    edits(packages, installed_minor(packages)..=version.minor(), version.minor())
}

fn edits(packages: &[Package], old: std::ops::RangeInclusive<u64>, new: u64) -> Result<Vec<RepositoryEdit>> {
    let Some(package) = packages.first() else { return Ok(Vec::new()) };
    let mut edits = Vec::new();
    for path in repository_files(package.manager)? {
        let before = Disk::system().require(&path)?;
        let after = with_minor(&before, old.clone(), new);
        edits.extend((after != before).then_some(RepositoryEdit { path, before, after }));
    }
    Ok(edits)
}

fn write_edits(edits: Vec<RepositoryEdit>) -> Result<()> {
    edits.iter().try_for_each(|edit| Disk::system().write(&edit.path, &edit.after, 0o644))
}

fn package_files(folder: &Path) -> Result<Vec<String>> {
    let files = Disk::system().list(folder)?.into_iter().map(|file| file.display().to_string());
    Ok(files.filter(|file| file.ends_with(".deb") || file.ends_with(".rpm")).collect())
}

async fn install_files(packages: &[Package], files: &[String]) -> Result<()> {
    let folder = Path::new(paths::ROLL);
    if files.is_empty() {
        return Err(Error::failed("no package file was staged"));
    }
    if packages[0].manager == PackageManager::Dnf {
        dnf(&["install", "--disablerepo=*"], files, folder).await?;
    } else {
        let base_args =
            ["install", "--yes", "--reinstall", "--no-remove", "--allow-change-held-packages", "--allow-downgrades"];
        let options = ["-oDPkg::Lock::Timeout=120", "-oDPkg::Options::=--force-confold", "-oAPT::Sandbox::User=root"];
        let installed = run("apt-get", &join_args(&[&base_args[..], &options].concat(), files), folder).await;
        let held: Vec<_> = packages.iter().filter(|package| package.held).map(|package| package.name.clone()).collect();
        if !held.is_empty() {
            run("apt-mark", &join_args(&["hold"], &held), folder).await?;
        }
        installed?;
    }
    run("systemctl", &["daemon-reload"], folder).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kubernetes_repository_url_is_rewritten() {
        let text = "deb https://pkgs.k8s.io/core:/stable:/v1.33/deb/ /\ndeb https://mirror/isv:/cri-o:/stable:/v1.33/deb/ /\ndeb https://x/v1.2/ /";
        assert_eq!(with_minor(text, 32..=34, 34), text.replacen("1.33", "1.34", 1));
    }
}
