//! Gives a child process, such as a hook, the kubeconfig that kubewinch itself has read.
//!
//! Naming the operator's files would not do: their current context may be another, and they can change during a roll.
//! The copy holds credentials, so it is a file in memory, which ends with this process even after a kill.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};
use tempfile::TempDir;

use super::kubeconfig::Document;
use crate::error::{Context, Result};

const LINK: &str = "config";

/// One child's own copy, so that its `kubectl config use-context` affects nobody else. It lasts until it is dropped.
pub struct ChildKubeconfig {
    _memory: File,
    /// Holds a link to the copy. kubectl needs a folder for its lock file, which /proc cannot hold.
    folder: TempDir,
}

impl ChildKubeconfig {
    pub fn of(document: &Document) -> Result<Self> {
        Self::holding(&document.to_merged_text())
            .context("cannot pass the kubeconfig to hooks and --health-check")
            .map_err(|error| error.hint("check that $TMPDIR is writable and that /proc is mounted"))
    }

    fn holding(text: &str) -> io::Result<Self> {
        let mut memory = File::from(memfd_create("kubeconfig", MemfdFlags::CLOEXEC)?);
        memory.set_permissions(Permissions::from_mode(0o600))?;
        memory.write_all(text.as_bytes())?;
        let private = Permissions::from_mode(0o700);
        let folder = tempfile::Builder::new().prefix("kubewinch-kubeconfig-").permissions(private).tempdir()?;
        // The path names this process, and not `self`, so that it also works in a child that closes its descriptors.
        let descriptor = Path::new("/proc/self").canonicalize()?.join(format!("fd/{}", memory.as_raw_fd()));
        symlink(descriptor, folder.path().join(LINK))?;
        Ok(Self { _memory: memory, folder })
    }

    /// The variables that point a child at this copy. Helm would prefer an inherited `HELM_KUBECONTEXT` to it.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let path = self.folder.path().join(LINK).display().to_string();
        [("KUBECONFIG".into(), path), ("HELM_KUBECONTEXT".into(), String::new())].into()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::kubeconfig::KubeconfigRef;
    use crate::host::Disk;

    /// Reads two files that both define `prod`, and whose current context is `dev`. They are then deleted.
    fn chosen_prod() -> (Document, String) {
        let folder = tempfile::tempdir().unwrap();
        let first = "current-context: dev\n\
             contexts: [{name: dev, context: {cluster: dev}}, {name: prod, context: {cluster: prod, user: me}}]\n\
             clusters: [{name: prod, cluster: {server: 'https://prod.example', certificate-authority: ca.crt}}]";
        let second = "clusters: [{name: prod, cluster: {server: 'https://shadowed.example'}}]\n\
             users: [{name: me, user: {token: s3cret, exec: {command: bin/login}}}]";
        let [first, second] = [("a/config", first), ("b/config", second)].map(|(name, text)| {
            Disk::system().write(folder.path().join(name), text, 0o600).unwrap();
            folder.path().join(name)
        });
        let files = KubeconfigRef { path: first, merged_with: vec![second], context: Some("prod".into()) };
        (files.read().unwrap(), folder.path().display().to_string())
    }

    fn output_of(script: &str, kubeconfig: &ChildKubeconfig) -> String {
        let output = std::process::Command::new("sh").args(["-ec", script]).envs(kubeconfig.environment()).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    }

    #[test]
    fn a_child_gets_the_chosen_context_with_absolute_paths_whatever_becomes_of_the_files() {
        let (document, folder) = chosen_prod();
        let text = output_of("cat $KUBECONFIG", &ChildKubeconfig::of(&document).unwrap());
        let seen: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(seen["current-context"], "prod");
        let cluster = json!({"server": "https://prod.example", "certificate-authority": format!("{folder}/a/ca.crt")});
        assert_eq!(seen["clusters"], json!([{"name": "prod", "cluster": cluster}]));
        assert_eq!(seen["users"][0]["user"]["exec"]["command"], format!("{folder}/b/bin/login"));
    }

    #[test]
    fn the_credentials_are_not_on_disk_and_a_childs_edit_reaches_no_other_child() {
        let (document, _) = chosen_prod();
        let [first, second] = [(); 2].map(|()| ChildKubeconfig::of(&document).unwrap());
        assert!(output_of("readlink $(readlink $KUBECONFIG)", &first).starts_with("/memfd:"));
        assert_eq!(output_of("echo edited >$KUBECONFIG; cat $KUBECONFIG", &first), "edited\n");
        assert!(output_of("cat $KUBECONFIG", &second).contains("s3cret"));
    }
}
