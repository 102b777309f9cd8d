//! The RBAC roles and bindings that kubeadm manages.

use serde_json::{Value, json};

use super::release::{Change, Release};
use crate::model::ObjectRef;
use crate::model::json::JsonExt;

const GROUP: &str = "rbac.authorization.k8s.io";
const TOKENS: &str = "system:bootstrappers:kubeadm:default-node-token";
const ANONYMOUS: &str = "system:anonymous";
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
    let anyone = [subject("User", ANONYMOUS)];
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
    of_release(&Release::newest())
}

fn of_release(release: &Release) -> Vec<Value> {
    [kubeadm_config(), kubelet_config(), bootstrap(release), coredns(), kube_proxy()].concat()
}

/// The roles and bindings that only `kubeadm join` needs, with just the rules and subjects that serve it. They are those
/// of the oldest release, so a cluster that lacks one has had it removed, and a later release's are never among them.
fn only_for_joining() -> Vec<Value> {
    let objects = of_release(&Release::all().next().expect("the table is not empty"));
    let is_joining = |subject: &Value| [TOKENS, ANONYMOUS].contains(&subject.text("/name"));
    let joining_part = |object: &Value| {
        let mut part = object.clone();
        if object["subjects"].is_array() {
            part["subjects"] = object.items("/subjects").iter().filter(|one| is_joining(one)).cloned().collect();
            return Some(part);
        }
        let binding = objects.iter().find(|other| other["roleRef"]["name"] == object["metadata"]["name"])?;
        binding.items("/subjects").iter().all(is_joining).then_some(part)
    };
    objects.iter().filter_map(joining_part).collect()
}

/// Takes out of `wanted` what the operator has removed and the cluster works without, and describes each such grant.
/// Returns no object if none of its grants is left.
pub fn without_removed_grants(live: Option<&Value>, mut wanted: Value) -> (Option<Value>, Vec<String>) {
    let (name, mut notes) = (ObjectRef::of(&wanted), Vec::new());
    let Some(optional) = only_for_joining().into_iter().find(|object| ObjectRef::of(object) == name) else {
        return (Some(wanted), notes);
    };
    let list = if optional["subjects"].is_array() { "subjects" } else { "rules" };
    let is_present = |item: &Value| live.is_some_and(|live| live[list].items("").iter().any(|one| covers(one, item)));
    let mut kept = wanted[list].items("").to_vec();
    for removed in optional[list].items("").iter().filter(|item| !is_present(item)) {
        // A later release may have widened or narrowed the rule.
        if kept.extract_if(.., |item| covers(item, removed) || covers(removed, item)).count() > 0 {
            notes.push(match (live, removed["name"].as_str()) {
                (None, _) if kept.is_empty() => name.to_string(),
                (_, Some(subject)) => format!("the subject {subject} of {name}"),
                (_, None) => format!("kubeadm's rule in {name}"),
            });
        }
    }
    let is_left = notes.is_empty() || !kept.is_empty();
    wanted[list] = kept.into();
    (is_left.then_some(wanted), notes)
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
    fn a_grant_that_is_new_in_the_target_is_made_beside_one_that_was_removed() {
        let wanted = |subjects: &[Value]| binding(CLUSTER_WIDE, "kubeadm:get-nodes", "kubeadm:get-nodes", subjects);
        let (left, notes) = without_removed_grants(None, wanted(&[group(TOKENS), group("new")]));
        assert_eq!((left, notes.len()), (Some(wanted(&[group("new")])), 1));

        let new = binding(CLUSTER_WIDE, "kubeadm:new", "new", &[group(TOKENS)]);
        assert_eq!(without_removed_grants(None, new.clone()), (Some(new), Vec::new()));
    }

    #[test]
    fn a_removed_rule_does_not_come_back_in_a_wider_form() {
        let rules = json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list"]}]);
        let (left, notes) = without_removed_grants(None, role(CLUSTER_WIDE, "kubeadm:get-nodes", rules));
        assert_eq!((left, notes), (None, vec!["ClusterRole kubeadm:get-nodes".to_owned()]));
    }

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
