//! Runs kubeadm in a scratch root: a temporary directory that it enters with chroot. The directory holds no key and no
//! credential, so kubeadm can change neither the node nor the cluster.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;
use tokio::process::Command;

use crate::error::{Context, Error, Result};
use crate::host::{Disk, system};

/// One call takes a fraction of a second. This allows for a slow machine, which takes long to load so large a binary.
pub const TIMEOUT: Duration = Duration::from_secs(60);
/// Where `kubeadm init --dry-run` looks for its admin.conf.
pub const DRY_RUN_FOLDER: &str = "/dry-run";

/// The text of files, by their paths inside the scratch root.
pub type Files = BTreeMap<PathBuf, String>;

pub struct Scratch(TempDir);

impl Scratch {
    pub fn new<'a>(files: &Files, folders: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let root = tempfile::Builder::new()
            .prefix("kubewinch-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir();
        let scratch = Self(root.context(format!("cannot make a folder in {}", std::env::temp_dir().display()))?);
        let write = || {
            folders
                .into_iter()
                .chain(["/tmp"])
                .try_for_each(|folder| std::fs::create_dir_all(scratch.locate(folder)))?;
            for (path, text) in files {
                std::fs::create_dir_all(scratch.locate(path.with_file_name("")))?;
                std::fs::write(scratch.locate(path), text)?;
            }
            Ok::<_, std::io::Error>(())
        };
        write().context(scratch.0.path().display())?;
        Ok(scratch)
    }

    fn locate(&self, inside: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(inside.as_ref().strip_prefix("/").unwrap_or(inside.as_ref()))
    }

    /// Runs kubeadm, and parses what it prints. It gets none of this process's variables but PATH, because it would
    /// copy proxy settings into the manifests.
    pub async fn run<T>(&self, kubeadm: &Path, line: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        let mut command = Command::new(kubeadm);
        command.args(line.split(' ')).arg("--rootfs").arg(self.0.path()).current_dir(self.0.path()).env_clear();
        command
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("KUBEADM_INIT_DRYRUN_DIR", DRY_RUN_FOLDER);
        let name = format!("`kubeadm {}`", line.split(" --").next().unwrap_or(line));
        parse(&system::output_of(command, &name, TIMEOUT).await?).map_err(|error| error.within(name))
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Result<String> {
        let missing = || Error::failed(format!("it wrote no {}", path.as_ref().display()));
        Disk::system().read(self.locate(&path))?.ok_or_else(missing)
    }

    /// Every file in the scratch root.
    pub fn files(&self) -> Result<Files> {
        let (mut files, mut folders) = (Files::new(), vec![PathBuf::from("/")]);
        while let Some(folder) = folders.pop() {
            for path in Disk::system().list(self.locate(&folder))? {
                let inside = folder.join(path.file_name().unwrap_or_default());
                match path.symlink_metadata() {
                    Ok(found) if found.is_dir() => folders.push(inside),
                    Ok(found) if found.is_file() => {
                        files.extend(Disk::system().read_lossy(&path)?.map(|text| (inside, text)))
                    }
                    _ => _ = files.insert(inside, String::new()),
                }
            }
        }
        Ok(files)
    }
}
