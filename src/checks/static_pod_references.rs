//! Checks for static pods that name an API object. From 1.34 the kubelet drops such a pod, where it used to run it
//! without a mirror pod.

use serde_json::Value;

use super::{CheckContext, Findings, Severity};
use crate::kubeadm::release::{Change, Release};
use crate::model::json::JsonExt;

const GATE: &str = "PreventStaticPodAPIReferences";
/// The fields, at any depth of a Pod's spec, that name an API object.
const REFERENCES: &str = "serviceAccountName serviceAccount imagePullSecrets resourceClaims secretRef secretKeyRef \
    configMapRef configMapKeyRef configMap secret csi glusterfs persistentVolumeClaim ephemeral azureFile \
    serviceAccountToken clusterTrustBundle podCertificate";
/// These hold the user's own keys, which are not fields.
const FREE_FORM: [&str; 4] = ["nodeSelector", "matchLabels", "options", "resources"];

pub fn check(context: &CheckContext, findings: &mut Findings) {
    let Some((node, kubelet)) = context.node().zip(context.new_kubelet()) else { return };
    let drops = |release: &Release, config: &Value| {
        release.has(Change::NoStaticPodReferences) && config["featureGates"][GATE] != false
    };
    let release = context.kubelet_release();
    if !drops(&release, &kubelet.effective.config) {
        return;
    }
    let running = node.kubelet.reported.as_ref().map(Release::nearest);
    let drops_now = running.is_some_and(|running| drops(&running, &node.kubelet_settings().effective.config));
    for (path, pod) in context.static_pods() {
        let Some(field) = reference_in(&pod["spec"]) else { continue };
        let (name, version) = (pod.text("/metadata/name"), &release.version);
        let is_dropped_already = drops_now && context.file(path) == node.file(path);
        findings.add(
            if is_dropped_already { Severity::Warning } else { Severity::Blocker },
            format!("kubelet {version} does not run the static pod {name}, because {} has {field}", path.display()),
            "remove that field: a static pod cannot use API objects, so mount what it needs from the host",
        );
    }
}

fn reference_in(value: &Value) -> Option<&str> {
    match value {
        Value::Array(items) => items.iter().find_map(reference_in),
        Value::Object(fields) => {
            fields.iter().filter(|(name, _)| !FREE_FORM.contains(&name.as_str())).find_map(|(name, inner)| {
                let is_set = inner.is_object() || !inner.text("").is_empty() || !inner.items("").is_empty();
                if is_set && REFERENCES.split(' ').any(|field| field == name) {
                    Some(name.as_str())
                } else {
                    reference_in(inner)
                }
            })
        }
        _ => None,
    }
}
