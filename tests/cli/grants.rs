//! What an upgrade does about kubeadm's roles and bindings that the cluster lacks.

use serde_json::{Value, json};

use crate::{edited, kubewinch};

const ANONYMOUS: &str = "namespaces/kube-public/rolebindings/kubeadm:bootstrap-signer-clusterinfo";
const KUBELET_CONFIG: &str = "namespaces/kube-system/rolebindings/kubeadm:kubelet-config";
const TOKENS: &str = "system:bootstrappers:kubeadm:default-node-token";

/// Sets one list of an object, or with `None` deletes the object. Returns the RBAC diffs and the notes of the upgrade.
fn planned(words: &str, path: &str, list: Option<(&str, Value)>) -> (String, String) {
    let capture = edited(|facts| {
        let (objects, path) = (&mut facts["objects"], format!("/apis/rbac.authorization.k8s.io/v1/{path}"));
        match list {
            Some((name, items)) => objects.get_mut(&path).unwrap()[name] = items,
            None => drop(objects.as_object_mut().unwrap().remove(&path).unwrap()),
        }
    });
    let run = kubewinch(&format!("upgrade diff {words} -o json --from {}", capture.path().display()));
    let diff: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{}", run.stderr));
    let changes = diff["changes"].as_array().unwrap().iter().filter(|one| one["subject"].to_string().contains("Role"));
    (changes.map(Value::to_string).collect(), diff["leftAlone"].to_string())
}

#[test]
fn a_removed_grant_for_joining_stays_removed_and_is_listed() {
    let nodes = json!([{"apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": "system:nodes"}]);
    for (path, list, note) in [
        (ANONYMOUS, None, "RoleBinding kube-public/kubeadm:bootstrap-signer-clusterinfo, which was removed"),
        (ANONYMOUS, Some(("subjects", Value::Null)), "the subject system:anonymous of RoleBinding"),
        ("clusterrolebindings/kubeadm:node-autoapprove-bootstrap", None, "kubeadm:node-autoapprove-bootstrap"),
        ("clusterroles/kubeadm:get-nodes", None, "ClusterRole kubeadm:get-nodes"),
        ("clusterroles/kubeadm:get-nodes", Some(("rules", json!([]))), "rule in ClusterRole kubeadm:get-nodes"),
        ("namespaces/kube-system/roles/kube-proxy", None, "Role kube-system/kube-proxy"),
        (KUBELET_CONFIG, Some(("subjects", nodes)), TOKENS),
    ] {
        let (changes, notes) = planned("v1.34.3", path, list);
        assert!(changes.is_empty() && notes.contains(note), "{path}: {changes} {notes}");
    }
}

#[test]
fn a_grant_that_the_cluster_needs_is_made_again() {
    for path in [
        "clusterrolebindings/kubeadm:node-autoapprove-certificate-rotation",
        "clusterrolebindings/kubeadm:node-proxier",
        "clusterroles/system:coredns",
        "namespaces/kube-system/roles/kubeadm:nodes-kubeadm-config",
    ] {
        let (changes, notes) = planned("v1.34.3", path, None);
        assert!(changes.contains(path.rsplit('/').next().unwrap()) && !notes.contains("removed"), "{path}: {notes}");
    }
    let (changes, notes) = planned("v1.34.3", KUBELET_CONFIG, None);
    assert!(changes.contains("system:nodes") && !changes.contains(TOKENS) && notes.contains(TOKENS), "{changes}");
}

#[test]
fn a_grant_that_is_new_in_the_target_is_made_and_a_reset_brings_back_a_removed_one() {
    let (changes, _) = planned("v1.34.8", ANONYMOUS, None);
    assert!(changes.contains("kubeadm:apiserver-kubelet-client") && !changes.contains("anonymous"), "{changes}");
    assert!(planned("v1.34.3 --reset-local-edits", ANONYMOUS, None).0.contains("system:anonymous"));
}
