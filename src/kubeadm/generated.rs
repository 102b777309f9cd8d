//! What a release's own kubeadm has generated for this cluster and node. It takes the place of the built-in tables.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::Value;

use crate::error::{Error, Result};
use crate::model::json::JsonExt;
use crate::model::{Component, Image, ObjectRef};
use crate::yaml;

/// The kinds of object that an upgrade creates if they are missing, and otherwise only adds permissions to.
const GRANT_KINDS: [&str; 5] = ["ServiceAccount", "Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"];

#[derive(Clone, Debug, Default)]
pub struct Generated {
    /// The kubeadm's path, unless a roll uploaded it.
    pub kubeadm: Option<PathBuf>,
    /// The kubelet binary of the same release, if there is one on this host.
    pub kubelet: Option<PathBuf>,
    pub images: Vec<String>,
    /// The static pods, without proxy variables or patches. Empty on a worker.
    pub pods: BTreeMap<Component, Value>,
    /// The API objects, by the phase that writes them, such as `addon/coredns`.
    pub objects: BTreeMap<String, Vec<Value>>,
    /// `None` on a workstation, and for a kubeadm before 1.32.
    pub node: Option<NodeFiles>,
    /// What that kubeadm's upgrade would also do, and kubewinch does not. Each completes "kubeadm would ...".
    pub not_done: Vec<String>,
}

/// The kubelet's files, as `kubeadm upgrade node` leaves them.
#[derive(Clone, Debug, Default)]
pub struct NodeFiles {
    pub config: Value,
    /// The instance configuration, if this kubeadm keeps the CRI socket in one.
    pub instance_config: Option<Value>,
    /// The names of the flags that it takes out of kubeadm-flags.env.
    pub removed_flags: Vec<String>,
}

impl Generated {
    /// The tag of the image whose repository ends in this name.
    pub fn tag(&self, name: &str) -> Option<&str> {
        let mut images = self.images.iter().map(|image| Image::parse(image));
        images.find(|image| image.repository.rsplit('/').next() == Some(name)).map(|image| image.tag())
    }

    pub fn object(&self, wanted: &ObjectRef) -> Option<&Value> {
        self.objects.values().flatten().find(|object| ObjectRef::of(object) == *wanted)
    }

    /// The YAML document under one key of a ConfigMap.
    pub fn document(&self, config_map: &str, key: &str) -> Option<Value> {
        let text = self.object(&ObjectRef::config_map(config_map))?["data"][key].as_str()?;
        let mut document = yaml::parse(text, key).ok()?;
        document.drop_nulls();
        Some(document)
    }

    /// The RBAC objects and ServiceAccounts of one phase, or `None` if kubeadm was not asked about it.
    pub fn grants(&self, phase: &str) -> Option<Vec<Value>> {
        Some(self.objects.get(phase)?.iter().filter(|object| is_grant(object)).cloned().collect())
    }
}

pub fn is_grant(object: &Value) -> bool {
    GRANT_KINDS.contains(&object.text("/kind"))
}

/// Parses the output of `kubeadm config images list`.
pub fn parse_images(printed: &str) -> Result<Vec<String>> {
    let images: Vec<_> = printed.lines().map(str::trim).filter(|line| !line.is_empty()).map(str::to_owned).collect();
    let is_image = |line: &String| !line.contains(char::is_whitespace) && !Image::parse(line).suffix.is_empty();
    if !images.iter().all(is_image) || !images.iter().any(|image| image.contains("/kube-apiserver:")) {
        return Err(Error::failed("it printed something other than a list of images"));
    }
    Ok(images)
}

/// Returns the objects that a `kubeadm init phase … --dry-run` says it would create.
pub fn parse_created_objects(printed: &str) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for action in printed.split("[dryrun] Would perform action ").skip(1).filter(|text| text.starts_with("CREATE ")) {
        let attached = action.split_once("[dryrun] Attached object:\n").map_or("", |(_, rest)| rest);
        // The object ends at kubeadm's next message. Before 1.32 each of its lines starts with a tab.
        let lines = attached.lines().take_while(|line| !line.starts_with('['));
        let text: String = lines.flat_map(|line| [line.strip_prefix('\t').unwrap_or(line), "\n"]).collect();
        let mut object = yaml::parse(&text, "an object that it printed")?;
        object.drop_nulls();
        object.drop_key("", "status");
        if ["/apiVersion", "/kind", "/metadata/name"].iter().any(|pointer| object.text(pointer).is_empty()) {
            return Err(Error::failed("it printed an object with no kind or no name"));
        }
        objects.push(object);
    }
    if objects.is_empty() { Err(Error::failed("it printed no object that it would create")) } else { Ok(objects) }
}

/// Returns the phases in the help text of `kubeadm upgrade apply`, such as `addon` and `addon/coredns`.
pub fn parse_phases(help: &str) -> Result<Vec<String>> {
    let (mut phases, mut parent) = (Vec::new(), "");
    for name in help.split("```").nth(1).unwrap_or_default().lines().filter_map(|line| line.split_whitespace().next()) {
        if name.starts_with('/') {
            phases.push(format!("{parent}{name}"));
        } else {
            parent = name;
            phases.push(name.to_owned());
        }
    }
    if phases.is_empty() { Err(Error::failed("it printed no list of phases")) } else { Ok(phases) }
}

/// Whether `whole` has every field of `part`, with the same values. List items may be in any order.
pub fn contains(whole: &Value, part: &Value) -> bool {
    match part {
        Value::Object(members) => members.iter().all(|(key, member)| contains(&whole[key], member)),
        Value::Array(items) => items.iter().all(|item| whole.items("").iter().any(|other| contains(other, item))),
        _ => whole == part,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD_DRY_RUN: &str = include_str!("../../testdata/kubeadm-output/kube-proxy-v1.30.3.txt");
    const NEW_DRY_RUN: &str = include_str!("../../testdata/kubeadm-output/kube-proxy-v1.34.3.txt");
    const HELP: &str = include_str!("../../testdata/kubeadm-output/apply-help-v1.34.3.txt");

    #[test]
    fn the_objects_of_a_dry_run_are_read_in_both_of_kubeadms_formats() {
        for (printed, version) in [(OLD_DRY_RUN, "v1.30.3"), (NEW_DRY_RUN, "v1.34.3")] {
            let objects = parse_created_objects(printed).unwrap();
            let kinds: Vec<_> = objects.iter().map(|object| object.text("/kind")).collect();
            assert_eq!(
                kinds,
                ["ConfigMap", "DaemonSet", "ServiceAccount", "ClusterRoleBinding", "Role", "RoleBinding"]
            );
            assert!(objects[1].text("/spec/template/spec/containers/0/image").ends_with(version));
            let generated = Generated { objects: [("addon".into(), objects)].into(), ..Generated::default() };
            assert_eq!(generated.document("kube-proxy", "config.conf").unwrap()["kind"], "KubeProxyConfiguration");
        }
    }

    #[test]
    fn phases_are_read_with_their_parts() {
        assert_eq!(
            parse_phases(HELP).unwrap()[2..5],
            ["upload-config", "upload-config/kubeadm", "upload-config/kubelet"]
        );
    }

    #[test]
    fn output_of_an_unknown_form_is_an_error() {
        for printed in ["", "all done", &NEW_DRY_RUN.replace("Attached object", "The object")] {
            assert!(parse_created_objects(printed).is_err() && parse_images(printed).is_err(), "{printed}");
            assert!(parse_phases(printed).is_err());
        }
    }

    #[test]
    fn fuzz_kubeadms_output() {
        crate::fuzz::texts(&[OLD_DRY_RUN, HELP, "r/kube-apiserver:v1\nr/etcd:3"], |printed| {
            assert!(parse_created_objects(printed).into_iter().flatten().all(|object| object["kind"].is_string()));
            let _ = (parse_phases(printed), parse_images(printed));
        });
    }
}
