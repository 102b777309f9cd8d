//! Learns what only an upgrade does, by running `kubeadm upgrade node` on copies of the kubelet's files.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use super::api::Write;
use super::scratch::{Files, Scratch};
use crate::error::Result;
use crate::facts::Node;
use crate::kubeadm::generated::NodeFiles;
use crate::kubeadm::kubelet_config::{self, CRI_SOCKET_ANNOTATION, RUNTIME_ENDPOINT};
use crate::kubeadm::kubelet_flags;
use crate::model::json::JsonExt;
use crate::model::paths::{ADMIN_CONF, KUBELET_CONF, KUBELET_CONFIG, KUBELET_FLAGS, KUBELET_INSTANCE_CONFIG};
use crate::model::{Component, ObjectRef};
use crate::yaml;

const BACKUPS: &str = "/etc/kubernetes/tmp";

/// Returns the kubelet's files after the upgrade, and a description of each other change to a file.
pub async fn upgrade(kubeadm: &Path, node: &Node, kubeconfig: &str) -> Result<(NodeFiles, Vec<String>)> {
    let mut before = Files::from([ADMIN_CONF, KUBELET_CONF].map(|path| (path.into(), kubeconfig.to_owned())));
    // This file makes kubeadm take any node for a control plane. On a worker it would need a default route.
    before.insert(Component::ApiServer.manifest(), String::new());
    before.insert(KUBELET_CONFIG.into(), node.file(KUBELET_CONFIG).unwrap_or_default().into());
    before.insert(KUBELET_FLAGS.into(), plain_flags(node.file(KUBELET_FLAGS).unwrap_or_default()));
    before.extend(node.file(KUBELET_INSTANCE_CONFIG).map(|text| (KUBELET_INSTANCE_CONFIG.into(), text.into())));
    let scratch = Scratch::new(&before, [])?;
    let line = "upgrade node --skip-phases=preflight,control-plane,addon";
    scratch.run(kubeadm, line, |_| compare(&before, &scratch.files()?)).await
}

/// Writes each flag as `--name=value`, because kubeadm's parser joins any other word to the next one.
fn plain_flags(text: &str) -> String {
    let plain = |(name, value): (String, String)| {
        let is_plain = !value.is_empty() && !value.contains(|c: char| c.is_whitespace() || c == '"');
        format!("--{name}={}", if is_plain { &value } else { "unused" })
    };
    let words: Vec<_> = kubelet_flags::parse(text).into_iter().map(plain).collect();
    // Some releases of kubeadm fail on an empty list.
    format!("KUBELET_KUBEADM_ARGS=\"{}\"\n", if words.is_empty() { "--v=0".into() } else { words.join(" ") })
}

fn compare(before: &Files, after: &Files) -> Result<(NodeFiles, Vec<String>)> {
    let text = |files: &Files, path: &str| files.get(Path::new(path)).cloned().unwrap_or_default();
    let mut config = kubelet_config::parse(&text(after, KUBELET_CONFIG), "the config.yaml that it wrote")?;
    config.drop_nulls();
    let instance = after.get(Path::new(KUBELET_INSTANCE_CONFIG)).map(|text| yaml::parse(text, KUBELET_INSTANCE_CONFIG));
    let instance_config = instance.transpose()?.filter(|own| own[RUNTIME_ENDPOINT] == config[RUNTIME_ENDPOINT]);

    let [old, new] =
        [before, after].map(|files| BTreeSet::from_iter(kubelet_flags::parse(&text(files, KUBELET_FLAGS))));
    let removed = old.iter().map(|(name, _)| name).filter(|name| new.iter().all(|(kept, _)| kept != *name));
    let added = new.difference(&old).map(|(name, value)| format!("set --{name}={value} in {KUBELET_FLAGS}"));

    let is_followed = |path: &Path| {
        path.starts_with(BACKUPS)
            || [KUBELET_CONFIG, KUBELET_INSTANCE_CONFIG, KUBELET_FLAGS].iter().any(|own| path == *own)
    };
    let paths: BTreeSet<_> = before.keys().chain(after.keys()).collect();
    let changed = paths.into_iter().filter(|path| before.get(*path) != after.get(*path) && !is_followed(path));
    let changed =
        changed.map(|path| format!("{} {}", if after.contains_key(path) { "write" } else { "remove" }, path.display()));
    let files = NodeFiles { config, instance_config, removed_flags: removed.cloned().collect() };
    Ok((files, added.chain(changed).collect()))
}

/// Describes a write to the API, unless it only removes the Node's CRI socket annotation, as kubewinch does too.
pub fn describe(write: &Write, node: &str) -> Option<String> {
    if write.path != ObjectRef::node(node).path() {
        return Some(format!("send {} {}", write.method, write.path));
    }
    let removal = |annotations: Value| json!({"metadata": {"annotations": annotations}});
    let known = [json!({}), removal(Value::Null), removal(json!({CRI_SOCKET_ANNOTATION: null}))];
    (!known.contains(&write.body)).then(|| format!("patch the Node with {}", write.body))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";

    fn files(flags: &str, more: &[(&str, &str)]) -> Files {
        let flags = format!("KUBELET_KUBEADM_ARGS=\"{flags}\"");
        let always = [(KUBELET_CONFIG, CONFIG), (KUBELET_FLAGS, &flags)];
        always.iter().chain(more).map(|(path, text)| (path.into(), (*text).into())).collect()
    }

    #[test]
    fn removed_flags_are_followed_and_other_changes_are_listed() {
        let before = files("--a=1 --b=2", &[("/etc/old", "")]);
        let after = files("--b=2 --c=3", &[("/etc/new", ""), ("/etc/kubernetes/tmp/backup", "")]);
        let (files, not_done) = compare(&before, &after).unwrap();
        assert_eq!(files.removed_flags, ["a"]);
        assert_eq!(not_done, [&format!("set --c=3 in {KUBELET_FLAGS}"), "write /etc/new", "remove /etc/old"]);
    }

    #[test]
    fn an_instance_configuration_counts_only_if_kubeadm_has_used_it() {
        let instance = "containerRuntimeEndpoint: unix:///s";
        let unused = files("", &[(KUBELET_INSTANCE_CONFIG, instance)]);
        let used = files("", &[(KUBELET_INSTANCE_CONFIG, instance), (KUBELET_CONFIG, &format!("{CONFIG}{instance}"))]);
        assert_eq!(
            [&unused, &used].map(|after| compare(&unused, after).unwrap().0.instance_config.is_some()),
            [false, true]
        );
    }

    #[test]
    fn kubeadm_is_shown_only_flags_that_it_can_parse() {
        let plain = plain_flags("KUBELET_KUBEADM_ARGS=\"--rotate-certificates --v 2 --labels='a b'\"");
        assert_eq!(plain, "KUBELET_KUBEADM_ARGS=\"--rotate-certificates=true --v=2 --labels=unused\"\n");
    }
}
