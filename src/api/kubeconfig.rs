//! Reading kubeconfigs. They hold keys and tokens, so no error here quotes one.

use std::path::{Path, PathBuf};

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::model::json::JsonExt;
use crate::yaml;

/// A kubeconfig, seen through its current context.
pub struct Document {
    path: PathBuf,
    value: Value,
}

impl Document {
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        Ok(Self { path: path.to_owned(), value: yaml::parse(text, &path.to_string_lossy())? })
    }

    /// The JSON pointer of the current context's `cluster` or `user`.
    fn current(&self, kind: &str) -> String {
        let named = |kind: &str, name: &str| {
            let entries = self.value.items(&format!("/{kind}s"));
            let index = entries.iter().position(|entry| entry["name"] == name).unwrap_or(entries.len());
            format!("/{kind}s/{index}/{kind}")
        };
        let context = named("context", self.value.text("/current-context"));
        named(kind, self.value.text(&format!("{context}/{kind}")))
    }

    pub fn get(&self, kind: &str, field: &str) -> &str {
        self.value.text(&format!("{}/{field}", self.current(kind)))
    }

    /// The file that a field names, which may be relative to the kubeconfig.
    pub fn file(&self, kind: &str, field: &str) -> Option<PathBuf> {
        let name = Some(self.get(kind, field)).filter(|name| !name.is_empty())?;
        Some(self.path.parent().unwrap_or(Path::new("")).join(name))
    }

    /// The text with one field changed. Comments and layout stay wherever the old value is unique.
    pub fn with(&self, text: &str, kind: &str, field: &str, new: &str) -> String {
        let mut value = self.value.clone();
        if let Some(slot) = value.pointer_mut(&format!("{}/{field}", self.current(kind))) {
            *slot = new.into();
        }
        let edited = text.replacen(self.get(kind, field), new, 1);
        if yaml::parse(&edited, "").is_ok_and(|parsed| parsed == value) { edited } else { yaml::to_string(&value) }
    }
}

/// `$KUBECONFIG`, else a control plane's admin.conf, else `~/.kube/config`.
pub fn of_the_user() -> PathBuf {
    let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
    let named = std::env::split_paths(&listed).find(|path| !path.as_os_str().is_empty());
    let admin =
        || Some(PathBuf::from(crate::model::paths::ADMIN_CONF)).filter(|path| std::fs::File::open(path).is_ok());
    named.or_else(admin).unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".kube/config"))
}

pub async fn load(path: &Path) -> Result<kube::Config> {
    let text = crate::host::Disk::system().require(path).map_err(|error| {
        error.hint("name a kubeconfig with --kubeconfig; the ones in /etc/kubernetes can be read only by root")
    })?;
    let mut document = Document::parse(path, &text)?;
    let files = [
        ("cluster", "certificate-authority"),
        ("user", "client-certificate"),
        ("user", "client-key"),
        ("user", "tokenFile"),
    ];
    for (kind, field) in files {
        let pointer = format!("{}/{field}", document.current(kind));
        if let (Some(file), Some(slot)) = (document.file(kind, field), document.value.pointer_mut(&pointer)) {
            *slot = file.to_string_lossy().into();
        }
    }
    let unusable = |fault: &str| {
        Error::invalid(format!("{} is not a usable kubeconfig: {fault}", path.display()))
            .hint("restore it from a backup, or name another with --kubeconfig")
    };
    if document.get("cluster", "server").is_empty() {
        return Err(unusable("its current context leads to no server"));
    }
    let parsed: Kubeconfig = serde_path_to_error::deserialize(document.value)
        .map_err(|error| unusable(&format!("{} has the wrong form", error.path())))?;
    kube::Config::from_custom_kubeconfig(parsed, &KubeConfigOptions::default())
        .await
        .map_err(|_| unusable("its server address or certificate authority cannot be read"))
}
