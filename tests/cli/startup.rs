//! Settings with which a component or a static pod would not start, at the target or at a hop on the way to it.

use serde_json::{Value, json};

use crate::checks::{Check, KUBELET_CONFIG, edit_kubelet_config, findings, set, start_kubelet_with};
use crate::{add_flag, edit_container, manifest, store_arg};

#[test]
fn a_gate_that_another_needs_blocks_from_1_35_unless_that_one_is_off_too() {
    let (check, dependent) = (Check("FeatureGates", "v1.35.6"), "GracefulNodeShutdownBasedOnPodPriority");
    let turn_off =
        |facts: &mut Value| edit_kubelet_config(facts, "featureGates", json!({"GracefulNodeShutdown": false}));
    check.finds("blocker", dependent, turn_off);
    Check::named("FeatureGates").accepts(turn_off);
    check.accepts(|facts| {
        turn_off(facts);
        start_kubelet_with(
            facts,
            &format!("--config={KUBELET_CONFIG} --feature-gates={dependent}=false,WindowsGracefulNodeShutdown=false"),
        );
    });
    // Another component's setting does not help.
    check.finds("blocker", "kubelet v1.35.6", |facts| {
        turn_off(facts);
        store_arg(facts, "/apiServer", "feature-gates", &format!("{dependent}=false"));
    });
    check.finds("blocker", "without APIServerIdentity", |facts| {
        store_arg(facts, "/apiServer", "feature-gates", "APIServerIdentity=false,StorageVersionAPI=true");
    });
}

#[test]
fn a_stale_minimum_compatibility_version_is_judged_as_an_emulated_one() {
    let store = |minor: &'static str| {
        move |facts: &mut Value| store_arg(facts, "/apiServer", "min-compatibility-version", minor)
    };
    let found = |minor| findings("ComponentFlags", "v1.36.3", store(minor)).join("\n");
    assert!(found("1.32").contains("v1.36.3 rejects --min-compatibility-version=1.32"));
    assert!(!found("1.33").contains("v1.36.3 rejects"));
}

fn add_static_pod(facts: &mut Value, mut spec: Value) {
    spec["hostNetwork"] = true.into();
    *manifest(facts, "extra") = json!({"kind": "Pod", "metadata": {"name": "extra"}, "spec": spec}).to_string().into();
}

#[test]
fn a_static_pod_that_names_an_api_object_blocks_a_kubelet_that_would_drop_it() {
    let check = Check::named("StaticPodReferences");
    for (field, spec) in [
        ("serviceAccountName", json!({"serviceAccountName": "vip"})),
        ("imagePullSecrets", json!({"imagePullSecrets": [{"name": "registry"}]})),
        ("secretKeyRef", json!({"initContainers": [{"env": [{"valueFrom": {"secretKeyRef": {"name": "s"}}}]}]})),
        ("serviceAccountToken", json!({"volumes": [{"projected": {"sources": [{"serviceAccountToken": {}}]}}]})),
    ] {
        check.finds("blocker", field, |facts| add_static_pod(facts, spec));
    }
    let with_account = |facts: &mut Value| add_static_pod(facts, json!({"serviceAccountName": "vip"}));
    check.accepts(|facts| add_static_pod(facts, json!({"serviceAccountName": "", "nodeSelector": {"secret": "yes"}})));
    Check("StaticPodReferences", "v1.33.5").accepts(with_account);
    check.accepts(|facts| {
        with_account(facts);
        edit_kubelet_config(facts, "featureGates", json!({"PreventStaticPodAPIReferences": false}));
    });
    check.finds("warning", "extra", |facts| {
        with_account(facts);
        facts["node"]["kubelet"]["reported"] = "v1.34.0".into();
    });
}

#[test]
fn a_host_port_that_a_new_manifest_declares_must_be_free() {
    let check = Check::named("HostPorts");
    let with_port =
        |port: Value| move |facts: &mut Value| add_static_pod(facts, json!({"containers": [{"ports": [port]}]}));
    check.finds("blocker", "static pod extra", with_port(json!({"containerPort": 10257, "hostIP": "10.77.0.11"})));
    check.accepts(with_port(json!({"containerPort": 10257, "protocol": "UDP"})));
    let relay = json!({"Ok": [["the pod m/a of DaemonSet relay", [{"number": 10259, "protocol": "TCP"}]]]});
    check.finds("blocker", "DaemonSet relay", set("/node/hostPorts", relay.clone()));
    Check("HostPorts", "v1.33.5").accepts(set("/node/hostPorts", relay));
    check.finds("unchecked", "403", set("/node/hostPorts", json!({"Err": "403"})));
}

#[test]
fn anonymous_access_cannot_be_turned_off_under_the_kubelets_http_probes() {
    let check = Check::named("ApiServerProbes");
    check.finds("blocker", "401", |facts| store_arg(facts, "/apiServer", "anonymous-auth", "false"));
    check.accepts(|facts| {
        store_arg(facts, "/apiServer", "anonymous-auth", "false");
        edit_container(facts, "kube-apiserver", |container| {
            for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
                container[probe] = json!({"tcpSocket": {"port": 6443}});
            }
        });
    });
}

#[test]
fn a_danger_to_etcds_data_blocks_and_cannot_be_ignored() {
    let check = Check("EtcdData", "v1.34.3 --ignore-preflight-errors=all");
    check.finds("blocker", "--force-new-cluster", |facts| add_flag(facts, "etcd", "--force-new-cluster"));
    check.finds("blocker", "--force-new-cluster", |facts| store_arg(facts, "/etcd/local", "force-new-cluster", "true"));
    check.finds("blocker", "--wal-dir", |facts| store_arg(facts, "/etcd/local", "wal-dir", "/var/lib/etcd/fast"));
    check.accepts(|facts| add_flag(facts, "etcd", "--wal-dir=/var/lib/etcd/fast"));
}

#[test]
fn what_blocks_only_a_later_hop_is_found_before_the_first() {
    // etcd 3.7 comes with the fourth hop, and has no experimental flag.
    let add = |facts: &mut Value| add_flag(facts, "etcd", "--experimental-compaction-batch-limit=9");
    Check("ComponentFlags", "v1.37.0").finds("blocker", "--experimental-compaction-batch-limit", add);
    Check("ComponentFlags", "v1.36.3").accepts(add);
    let repeated = findings("ComponentFlags", "v1.36.3", |facts| add_flag(facts, "kube-scheduler", "--no-such-flag"));
    assert_eq!(repeated.iter().filter(|one| one.contains("--no-such-flag")).count(), 1, "{repeated:#?}");
}

#[test]
fn a_patch_that_does_not_fit_a_later_hops_manifest_blocks() {
    // kubeadm 1.36 no longer mounts the FlexVolume folder.
    let patch = json!([{"op": "test", "path": "/spec/volumes/2/name", "value": "flexvolume-dir"}]);
    let patches = crate::patches("kube-controller-manager+json.json", &patch);
    let found = |version| findings("LaterHop", &format!("{version} --patches {}", patches.path().display()), |_| {});
    assert!(found("v1.35.6").is_empty());
    assert!(found("v1.36.3")[0].starts_with("blocker: the hop to v1.36.3"));
}
