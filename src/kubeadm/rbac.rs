//! The RBAC roles and bindings that kubeadm manages.

use serde_json::{Value, json};

use super::release::{Change, Release};
use crate::model::json::JsonExt;

const GROUP: &str = "rbac.authorization.k8s.io";
const TOKENS: &str = "system:bootstrappers:kubeadm:default-node-token";
const NODES: &str = "system:nodes";
const SYSTEM: &str = "kube-system";
const CLUSTER_WIDE: &str = "";

fn object(kind: &str, namespace: &str, name: &str) -> Value {
    let mut object = json!({"apiVersion": format!("{GROUP}/v1"), "kind": kind, "metadata": {"name": name}});
    if namespace == CLUSTER_WIDE {
        object["kind"] = format!("Cluster{kind}").into();
    } else {
        object["metadata"]["namespace"] = namespace.into();
    }
    object
}

fn role(namespace: &str, name: &str, rules: Value) -> Value {
    let mut role = object("Role", namespace, name);
    role["rules"] = rules;
    role
}

fn binding(namespace: &str, name: &str, role: &str, subjects: &[Value]) -> Value {
    let mut binding = object("RoleBinding", namespace, name);
    binding["roleRef"] = json!({"apiGroup": GROUP, "kind": object("Role", namespace, role)["kind"], "name": role});
    binding["subjects"] = subjects.into();
    binding
}

fn subject(kind: &str, name: &str) -> Value {
    json!({"apiGroup": GROUP, "kind": kind, "name": name})
}

fn group(name: &str) -> Value {
    subject("Group", name)
}

fn account(name: &str) -> Value {
    json!({"kind": "ServiceAccount", "name": name, "namespace": SYSTEM})
}

fn service_account(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": SYSTEM}})
}

fn config_map_reader(namespace: &str, name: &str, config_map: &str, subjects: &[Value]) -> Vec<Value> {
    let rule = json!({"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [config_map], "verbs": ["get"]});
    vec![role(namespace, name, json!([rule])), binding(namespace, name, name, subjects)]
}

pub fn kubeadm_config() -> Vec<Value> {
    config_map_reader(SYSTEM, "kubeadm:nodes-kubeadm-config", "kubeadm-config", &[group(TOKENS), group(NODES)])
}

pub fn kubelet_config() -> Vec<Value> {
    config_map_reader(SYSTEM, "kubeadm:kubelet-config", "kubelet-config", &[group(NODES), group(TOKENS)])
}

pub fn bootstrap(release: &Release) -> Vec<Value> {
    let grant = |name: &str, role: &str, subject| binding(CLUSTER_WIDE, &format!("kubeadm:{name}"), role, &[subject]);
    let requests = "system:certificates.k8s.io:certificatesigningrequests";
    let mut objects = vec![
        role(CLUSTER_WIDE, "kubeadm:get-nodes", json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}])),
        grant("get-nodes", "kubeadm:get-nodes", group(TOKENS)),
        grant("kubelet-bootstrap", "system:node-bootstrapper", group(TOKENS)),
        grant("node-autoapprove-bootstrap", &format!("{requests}:nodeclient"), group(TOKENS)),
        grant("node-autoapprove-certificate-rotation", &format!("{requests}:selfnodeclient"), group(NODES)),
    ];
    let anyone = [subject("User", "system:anonymous")];
    objects.extend(config_map_reader("kube-public", "kubeadm:bootstrap-signer-clusterinfo", "cluster-info", &anyone));
    objects.extend(release.has(Change::KubeletClientBinding).then(kubelet_client_binding));
    objects
}

pub fn kubelet_client_binding() -> Value {
    let user = subject("User", "kube-apiserver-kubelet-client");
    binding(CLUSTER_WIDE, "kubeadm:apiserver-kubelet-client", "system:kubelet-api-admin", &[user])
}

pub fn coredns() -> Vec<Value> {
    let rules = json!([
        {"apiGroups": [""], "resources": ["endpoints", "services", "pods", "namespaces"], "verbs": ["list", "watch"]},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
    ]);
    vec![
        role(CLUSTER_WIDE, "system:coredns", rules),
        binding(CLUSTER_WIDE, "system:coredns", "system:coredns", &[account("coredns")]),
        service_account("coredns"),
    ]
}

pub fn kube_proxy() -> Vec<Value> {
    let proxier = binding(CLUSTER_WIDE, "kubeadm:node-proxier", "system:node-proxier", &[account("kube-proxy")]);
    let mut objects = vec![service_account("kube-proxy"), proxier];
    objects.extend(config_map_reader(SYSTEM, "kube-proxy", "kube-proxy", &[group(TOKENS)]));
    objects
}

/// Returns every object that any known release manages.
pub fn all() -> Vec<Value> {
    [kubeadm_config(), kubelet_config(), bootstrap(&Release::newest()), coredns(), kube_proxy()].concat()
}

/// Returns the live object plus the rules and subjects of `wanted` that it lacks. What an operator added is kept.
pub fn with_missing_grants(live: &Value, wanted: &Value) -> Value {
    let mut object = live.clone();
    for list in ["rules", "subjects"] {
        let present = live[list].items("");
        let missing = wanted[list].items("").iter().filter(|item| !present.iter().any(|other| covers(other, item)));
        let all: Vec<Value> = present.iter().chain(missing).cloned().collect();
        if all.len() > present.len() {
            object[list] = all.into();
        }
    }
    object
}

/// Whether an existing rule or subject includes everything in the wanted one.
fn covers(present: &Value, wanted: &Value) -> bool {
    let narrower = wanted["resourceNames"].is_null() && !present["resourceNames"].is_null();
    let includes = |(key, value): (&String, &Value)| match value {
        Value::Array(items) => items.iter().all(|item| present[key].items("").contains(item)),
        _ => present[key] == *value,
    };
    !narrower && wanted.as_object().into_iter().flatten().all(includes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operators_subjects_and_wider_rules_stay() {
        let [role, binding] = <[Value; 2]>::try_from(kubelet_config()).unwrap();
        let mut wider = role.clone();
        wider["rules"][0]["verbs"] = json!(["get", "watch"]);
        assert_eq!(with_missing_grants(&wider, &role), wider);

        let mut edited = binding.clone();
        edited["subjects"] = json!([group("auditors"), group(NODES)]);
        assert_eq!(
            with_missing_grants(&edited, &binding)["subjects"],
            json!([group("auditors"), group(NODES), group(TOKENS)])
        );
    }
}
