//! Reads kubeconfigs. Errors never quote their content, because they hold keys and tokens.

use std::path::{Path, PathBuf};

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;

use crate::error::{Error, Result};
use crate::host::Disk;
use crate::model::json::JsonExt;
use crate::model::paths;
use crate::yaml;

/// A kubeconfig file, and the context to use in place of its current one.
#[derive(Clone, Debug, Default)]
pub struct KubeconfigRef {
    pub path: PathBuf,
    pub context: Option<String>,
}

impl KubeconfigRef {
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), context: None }
    }

    /// Uses `--kubeconfig`, else `$KUBECONFIG`, else a control plane's admin.conf, else `~/.kube/config`.
    /// Of several files in `$KUBECONFIG`, it takes the first that defines the context.
    pub fn of_the_user(path: Option<PathBuf>, context: Option<String>) -> Self {
        let listed = std::env::var_os("KUBECONFIG").unwrap_or_default();
        let listed: Vec<_> = std::env::split_paths(&listed).filter(|path| !path.as_os_str().is_empty()).collect();
        let has_context = |path: &&PathBuf| {
            context.is_some() && Self { path: (*path).clone(), context: context.clone() }.read().is_ok()
        };
        let named = || listed.iter().find(has_context).or(listed.first()).cloned();
        let admin = || Some(PathBuf::from(paths::ADMIN_CONF)).filter(|path| std::fs::File::open(path).is_ok());
        let home = || std::env::home_dir().unwrap_or_default().join(".kube/config");
        Self { path: path.or_else(named).or_else(admin).unwrap_or_else(home), context }
    }

    pub fn read(&self) -> Result<Document> {
        let text = Disk::system().require(&self.path).map_err(|error| {
            error.hint("name a kubeconfig with --kubeconfig; the ones in /etc/kubernetes can be read only by root")
        })?;
        let mut document = Document::parse(&self.path, &text)?;
        if let Some(context) = &self.context {
            let names: Vec<_> = document.value.items("/contexts").iter().map(|entry| entry.text("/name")).collect();
            if !names.contains(&context.as_str()) {
                return Err(Error::invalid(format!("{} has no context named {context:?}", self.path.display()))
                    .hint(format!("its contexts are: {}", names.join(", "))));
            }
            document.value["current-context"] = context.as_str().into();
        }
        Ok(document)
    }
}

/// A parsed kubeconfig. Its methods use the cluster and user of the current context.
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

    /// Returns the path in a field, resolving a relative one against the kubeconfig's directory.
    pub fn file(&self, kind: &str, field: &str) -> Option<PathBuf> {
        let name = Some(self.get(kind, field)).filter(|name| !name.is_empty())?;
        Some(self.path.parent().unwrap_or(Path::new("")).join(name))
    }

    /// Returns the text with one field changed. Comments and layout are preserved if the old value is unique in the
    /// text. Otherwise the YAML may have to be serialised again.
    pub fn with(&self, text: &str, kind: &str, field: &str, new: &str) -> String {
        let mut value = self.value.clone();
        if let Some(slot) = value.pointer_mut(&format!("{}/{field}", self.current(kind))) {
            *slot = new.into();
        }
        let edited = text.replacen(self.get(kind, field), new, 1);
        if yaml::parse(&edited, "").is_ok_and(|parsed| parsed == value) { edited } else { yaml::to_string(&value) }
    }
}

/// Returns the client's settings, and the name of the context that they come from.
pub async fn load(kubeconfig: &KubeconfigRef) -> Result<(kube::Config, String)> {
    let (path, mut document) = (&kubeconfig.path, kubeconfig.read()?);
    let context = document.value.text("/current-context").to_owned();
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
        return Err(unusable("its context leads to no server"));
    }
    let parsed: Kubeconfig = serde_path_to_error::deserialize(document.value)
        .map_err(|error| unusable(&format!("{} has the wrong form", error.path())))?;
    kube::Config::from_custom_kubeconfig(parsed, &KubeConfigOptions::default())
        .await
        .map(|config| (config, context))
        .map_err(|_| unusable("its server address or certificate authority cannot be read"))
}
