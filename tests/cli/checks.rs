//! Each decision of each check, on the captured cluster with one thing changed.

use serde_json::{Value, json};

use crate::{add_flag, edit_container, edit_yaml, edited, kubewinch, manifest, push, replace, store_arg};

pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
const NAMESPACE: &str = "/api/v1/namespaces/kube-system";

/// The findings of one check in `upgrade plan`, each as `severity: message`.
pub fn findings(check: &str, words: &str, edit: impl FnOnce(&mut Value)) -> Vec<String> {
    let capture = edited(edit);
    let run = kubewinch(&format!("upgrade plan {words} -o json --from {}", capture.path().display()));
    let plan: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{}", run.stderr));
    let found = plan["findings"].as_array().unwrap().iter().filter(|finding| finding["check"] == check);
    found.map(|one| format!("{}: {}", one["severity"].as_str().unwrap(), one["message"].as_str().unwrap())).collect()
}

/// One check, and the arguments of `upgrade plan`.
pub struct Check(pub &'static str, pub &'static str);

impl Check {
    pub fn named(name: &'static str) -> Self {
        Self(name, "v1.34.3")
    }

    #[track_caller]
    pub fn finds(&self, severity: &str, text: &str, edit: impl FnOnce(&mut Value)) {
        let found = findings(self.0, self.1, edit);
        assert!(found.iter().any(|one| one.starts_with(severity) && one.contains(text)), "{found:#?}");
    }

    /// Asserts that there is no blocker and no warning.
    #[track_caller]
    pub fn accepts(&self, edit: impl FnOnce(&mut Value)) {
        let found = findings(self.0, self.1, edit);
        assert!(!found.iter().any(|one| one.starts_with("blocker") || one.starts_with("warning")), "{found:#?}");
    }
}

/// Sets the fact at a JSON pointer, whose last key may be new.
pub fn set(pointer: &'static str, value: impl Into<Value>) -> impl FnOnce(&mut Value) {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    move |facts| facts.pointer_mut(parent).unwrap()[key] = value.into()
}

pub fn edit_kubelet_config(facts: &mut Value, field: &str, value: Value) {
    edit_yaml(&mut facts["node"]["files"][KUBELET_CONFIG], |config| config[field] = value);
}

pub fn start_kubelet_with(facts: &mut Value, flags: &str) {
    let line = format!("/usr/bin/kubelet --kubeconfig=/etc/kubernetes/kubelet.conf {flags}");
    let words: Vec<_> = line.split(' ').collect();
    facts["node"]["kubelet"]["unit"] = json!({"Ok": {"execStart": words, "environment": {}}});
}

fn add_etcd_member(facts: &mut Value, edit: impl FnOnce(&mut Value)) {
    let members = &mut facts["node"]["etcd"]["members"]["Ok"];
    let mut member = members[0].clone();
    member["name"] = "cp2".into();
    edit(&mut member);
    push(members, member);
}

fn add_api_server(facts: &mut Value, version: Value) {
    push(&mut facts["cluster"]["apiServers"], json!({"node": "cp2", "address": "10.77.0.12:6443", "version": version}));
}

#[test]
fn a_stock_cluster_has_no_blocker_no_warning_and_nothing_unchecked() {
    let run = kubewinch("upgrade plan v1.34.3 -o json --from testdata/capture");
    let plan: Value = serde_json::from_str(&run.stdout).unwrap();
    assert!(plan["findings"].as_array().unwrap().iter().all(|finding| finding["severity"] == "advice"), "{plan:#}");
}

#[test]
fn a_fact_that_could_not_be_read_is_reported_as_unchecked() {
    let (error, reason) = (json!({"Err": "403 Forbidden"}), json!("403 Forbidden"));
    for (check, pointer, value) in [
        ("ControlPlaneNodesReady", "/cluster/nodes", &error),
        ("KubeletVersionSkew", "/cluster/nodes", &error),
        ("KubeletVersionSkew", "/node/kubelet/installedError", &reason),
        ("ControlPlaneHealth", "/cluster/pods", &error),
        ("ControlPlaneHealth", "/node/ailing/etcd", &json!({"unknown": reason})),
        ("ComponentFlags", "/cluster/pods", &error),
        ("VersionSkew", "/cluster/pods", &error),
        ("AdmissionWebhooks", "/cluster/admission", &error),
        ("AdmissionWebhooks", "/cluster/policiesError", &reason),
        ("DisruptionBudgets", "/cluster/blockedBudgets", &error),
        ("RemovedAPIs", "/cluster/apiUsesUnread", &json!([reason])),
        ("ImagePull", "/node/system/imagesError", &reason),
    ] {
        Check::named(check).finds("unchecked", "403 Forbidden", set(pointer, value.clone()));
    }
    Check::named("Clock").finds("unchecked", "Date", set("/node/system/clockOffsetSeconds", Value::Null));
    Check::named("DiskSpace").finds("unchecked", "snapshot", set("/node/etcd/members", error.clone()));
    Check::named("EtcdUpgradePath").finds("unchecked", "unknown", set("/node/etcd/members", error));
    Check::named("SystemVerification").finds("unchecked", "nothing on the nodes", set("/node", Value::Null));
}

#[test]
fn an_ignored_blocker_becomes_a_warning() {
    let skewed = set("/node/system/clockOffsetSeconds", 600);
    Check("Clock", "v1.34.3 --ignore-preflight-errors=clock").finds("warning", "600 s ahead", skewed);
}

#[test]
fn version_skew_covers_downgrades_pre_releases_and_other_api_servers() {
    Check("VersionSkew", "v1.32.3").finds("blocker", "a minor older", |_| {});
    Check("VersionSkew", "v1.33.1").finds("warning", "downgrade", |_| {});
    Check("VersionSkew", "v1.34.0-rc.1").finds("blocker", "release candidate", |_| {});
    Check("VersionSkew", "v1.34.0-rc.1 --allow-release-candidate-upgrades").accepts(|_| {});
    Check("VersionSkew", "v1.34.0-beta.0 --allow-release-candidate-upgrades").finds("blocker", "pre-release", |_| {});
    Check("VersionSkew", "v1.34.0-beta.0 --allow-experimental-upgrades").accepts(|_| {});
    Check::named("VersionSkew").finds("blocker", "cp2", |facts| add_api_server(facts, json!({"Ok": "v1.32.3"})));
}

#[test]
fn a_kubelet_may_be_three_minors_older_and_never_newer() {
    let (check, worker) = (Check::named("KubeletVersionSkew"), "/cluster/nodes/Ok/1/kubelet");
    check.accepts(set(worker, "v1.31.0"));
    check.finds("blocker", "more than 3 minors older", set(worker, "v1.30.9"));
    check.finds("blocker", "newer than v1.34.3", set(worker, "v1.35.0"));
    check.finds("warning", "ahead of the control plane", set(worker, "v1.34.0"));
    check.finds("warning", "unknown", set(worker, ""));
    check.finds("blocker", "after the next restart", set("/node/kubelet/installed", "v1.35.0"));
}

#[test]
fn only_a_control_plane_has_to_be_ready() {
    let check = Check::named("ControlPlaneNodesReady");
    check.finds("blocker", "cp1", set("/cluster/nodes/Ok/0/ready", false));
    check.accepts(set("/cluster/nodes/Ok/1/ready", false));
}

#[test]
fn an_unhealthy_server_blocks_and_an_unhealthy_controller_warns() {
    let (check, unhealthy) = (Check::named("ControlPlaneHealth"), json!({"unhealthy": "status 500"}));
    check.finds("blocker", "status 500", set("/node/ailing/kube-apiserver", unhealthy.clone()));
    check.finds("warning", "status 500", set("/node/ailing/kube-scheduler", unhealthy));
    check.finds("blocker", "different image", set("/node/ailing/kube-scheduler", "other-image"));
    check.finds("blocker", "kubelet is not running", set("/node/kubelet/running", json!([])));
    check.finds("blocker", "cp2 does not answer", |facts| add_api_server(facts, json!({"Err": "refused"})));
}

#[test]
fn the_manifests_folder_holds_each_pod_once_and_the_kubelet_watches_it() {
    let check = Check::named("StaticPodManifest");
    check.finds("blocker", "also defines etcd", |facts| *manifest(facts, "copy") = manifest(facts, "etcd").clone());
    check.finds("warning", "is not a Pod", |facts| *manifest(facts, "notes") = "hello".into());
    check.accepts(|facts| *manifest(facts, "vip") = "{kind: Pod, metadata: {name: kube-vip}}".into());
    check.finds("blocker", "does not define", |facts| replace(manifest(facts, "etcd"), "kube-system", "default"));
    check.finds("blocker", "/srv/pods", |facts| edit_kubelet_config(facts, "staticPodPath", json!("/srv/pods")));
}

#[test]
fn every_stacked_etcd_member_must_be_healthy_but_only_one_external_endpoint() {
    let check = Check::named("EtcdHealth");
    let add_dead_member = |facts: &mut Value| add_etcd_member(facts, |one| one["status"] = json!({"Err": "refused"}));
    check.finds("blocker", "does not answer", set("/node/etcd/members", json!({"Err": "refused"})));
    check.finds("blocker", "NOSPACE", set("/node/etcd/members/Ok/0/status/Ok/alarms", json!(["NOSPACE"])));
    check.finds("warning", "1500 ms", set("/node/etcd/readMillis", 1500));
    check.finds("blocker", "cp2", add_dead_member);
    check.finds("warning", "cp2", |facts| {
        add_dead_member(facts);
        facts["node"]["etcd"]["local"] = Value::Null;
    });
}

#[test]
fn etcd_skips_no_minor_and_several_members_need_3_5_20_before_3_6() {
    let (check, version) = (Check::named("EtcdUpgradePath"), "/node/etcd/members/Ok/0/status/Ok/version");
    check.finds("blocker", "cannot skip", set(version, "v3.4.23"));
    check.finds("blocker", "below 3.5.20", |facts| add_etcd_member(facts, |_| {}));
    check.finds("advice", "3.5.32", |_| {});
    assert!(findings(check.0, check.1, set(version, "v3.5.32")).is_empty());
}

#[test]
fn a_flag_or_value_that_the_target_rejects_blocks_wherever_it_is_set() {
    let check = Check::named("ComponentFlags");
    check.finds("blocker", "extraArgs", |facts| store_arg(facts, "/scheduler", "no-such-flag", "1"));
    for flag in [
        "--runtime-config=networking.k8s.io/v1alpha1=true",
        "--runtime-config=api/all=true,networking.k8s.io/v1alpha1/servicecidrs",
        "--show-hidden-metrics-for-version=1.32",
        "--emulated-version=1.30",
    ] {
        check.finds("blocker", flag.split('=').next().unwrap(), |facts| add_flag(facts, "kube-apiserver", flag));
    }
    for flag in ["--runtime-config=api/all=true,networking.k8s.io/v1beta1=true", "--emulated-version=1.33"] {
        check.accepts(|facts| add_flag(facts, "kube-apiserver", flag));
    }
    Check("ComponentFlags", "v1.37.0").finds("unchecked", "partial", |_| {});
}

#[test]
fn etcd_3_6_is_never_given_a_setting_twice() {
    let (check, old) = (Check::named("ComponentFlags"), "experimental-initial-corrupt-check");
    check.finds("blocker", "InitialCorruptCheck", |facts| store_arg(facts, "/etcd/local", old, "true"));
    check.finds("blocker", "--watch-progress-notify-interval", |facts| {
        store_arg(facts, "/etcd/local", "experimental-watch-progress-notify-interval", "5s");
    });
    for (name, text) in [("ETCD_EXPERIMENTAL_INITIAL_CORRUPT_CHECK", old), ("ETCD_SNAPSHOT_COUNT", "as a variable")] {
        let variables = json!([{"name": name, "value": "1"}]);
        check.finds("blocker", text, |facts| edit_container(facts, "etcd", |etcd| etcd["env"] = variables));
    }
    check.finds("blocker", "--enable-v2", |facts| add_flag(facts, "etcd", "--enable-v2=true"));
}

#[test]
fn a_removed_gate_a_locked_gate_and_an_unknown_plugin_block() {
    let gate =
        |setting: &'static str| move |facts: &mut Value| store_arg(facts, "/apiServer", "feature-gates", setting);
    let check = Check::named("FeatureGates");
    check.finds("blocker", "no feature gate", gate("PodDisruptionConditions=true"));
    check.finds("blocker", "locks", gate("NodeSwap=false"));
    check.accepts(gate("NodeSwap=true"));
    Check("FeatureGates", "v1.36.3").finds("blocker", "TopologyAwareHints", gate("TopologyAwareHints=true"));
    Check::named("AdmissionPlugins").finds("blocker", "PodSecurityPolicy", |facts| {
        store_arg(facts, "/apiServer", "enable-admission-plugins", "NodeRestriction,PodSecurityPolicy");
    });
}

#[test]
fn the_kubelet_is_judged_by_the_file_that_it_reads() {
    let use_own_file = |facts: &mut Value, text: &str| {
        facts["node"]["files"]["/etc/kubernetes/kubelet-config.yaml"] = text.into();
        start_kubelet_with(facts, "--config=/etc/kubernetes/kubelet-config.yaml");
    };
    let check = Check::named("FeatureGates");
    check.finds("blocker", "/etc/kubernetes/kubelet-config.yaml", |facts| {
        use_own_file(facts, "featureGates: {NodeSwap: false}");
    });
    check.accepts(|facts| {
        use_own_file(facts, "maxPods: 100");
        edit_kubelet_config(facts, "featureGates", json!({"NodeSwap": false}));
    });
    let said = crate::dry_run(|facts| use_own_file(facts, "maxPods: 100"));
    assert!(said.starts_with("status: 0") && said.contains("/etc/kubernetes/kubelet-config.yaml"), "{said}");
}

#[test]
fn cgroup_v1_blocks_1_35_unless_a_field_or_a_flag_allows_it() {
    let check = Check("SystemVerification", "v1.35.0");
    check.finds("blocker", "cgroup v1", |_| {});
    check.accepts(set("/node/system/cgroupV2", true));
    check.accepts(|facts| edit_kubelet_config(facts, "failCgroupV1", json!(false)));
    check.accepts(|facts| start_kubelet_with(facts, "--config=/var/lib/kubelet/config.yaml --fail-cgroupv1=false"));
    Check::named("SystemVerification").finds("blocker", "no bus", set("/node/kubelet/unit", json!({"Err": "no bus"})));
}

#[test]
fn selinux_and_ipvs_are_pointed_out_on_the_way_to_the_releases_that_change_them() {
    Check("SystemVerification", "v1.37.0").finds("warning", "SELinux", set("/node/system/hasSelinux", true));
    Check::named("SystemVerification").accepts(set("/node/system/hasSelinux", true));
    Check("ComponentFlags", "v1.35.0").finds("advice", "ipvs", |facts| {
        let config_map = &mut facts["objects"]["/api/v1/namespaces/kube-system/configmaps/kube-proxy"];
        edit_yaml(&mut config_map["data"]["config.conf"], |config| config["mode"] = "ipvs".into());
    });
}

#[test]
fn the_kubelets_files_must_exist_and_its_unknown_fields_warn() {
    let check = Check::named("KubeletConfiguration");
    check.finds("warning", "maxPodz", |facts| edit_kubelet_config(facts, "maxPodz", json!(1)));
    check.finds("blocker", "/etc/absent.conf", |facts| {
        edit_kubelet_config(facts, "resolvConf", json!("/etc/absent.conf"));
        push(&mut facts["node"]["missing"], "/etc/absent.conf");
    });
}

#[test]
fn the_kubelet_must_have_room_for_its_static_pods() {
    let check = Check::named("KubeletConfiguration");
    let with = |field: &'static str, value: Value, flags: &'static str| {
        move |facts: &mut Value| {
            facts["node"]["kubelet"]["capacity"] = json!({"cpu": "2", "memory": "4Gi"});
            start_kubelet_with(facts, &format!("--config={KUBELET_CONFIG} {flags}"));
            edit_kubelet_config(facts, field, value);
        }
    };
    // kubeadm's four pods request 250m, 200m, 100m and 100m, and etcd 100Mi.
    check.accepts(with("maxPods", json!(4), "--v=1"));
    check.finds("blocker", "allocatable pods", with("maxPods", json!(3), "--v=1"));
    check.accepts(with("maxPods", json!(3), "--max-pods=50"));
    check.accepts(with("systemReserved", json!({"cpu": "1350m", "memory": "3996Mi"}), "--v=1"));
    check.finds("blocker", "allocatable cpu", with("systemReserved", json!({"cpu": "1351m"}), "--v=1"));
    check.accepts(with("systemReserved", json!({"cpu": "1351m"}), "--reserved-cpus=0"));
    check.finds("blocker", "allocatable memory", with("kubeReserved", json!({"memory": "3997Mi"}), "--v=1"));
}

#[test]
fn a_file_that_a_new_pod_reads_must_exist_and_be_mounted() {
    let check = Check::named("ComponentFiles");
    check.finds("blocker", "does not exist", |facts| push(&mut facts["node"]["missing"], "/etc/audit/policy.yaml"));
    let name_file =
        |path: &'static str| move |facts: &mut Value| store_arg(facts, "/apiServer", "token-auth-file", path);
    check.finds("blocker", "no volume is mounted", name_file("/srv/tokens.csv"));
    check.finds("unchecked", "/etc/audit/tokens.csv", name_file("/etc/audit/tokens.csv"));
}

#[test]
fn a_custom_build_is_not_replaced_with_the_stock_image() {
    Check::named("CustomImages").finds("blocker", "v1.33.4-fips", |facts| {
        replace(manifest(facts, "kube-scheduler"), ":v1.33.4", ":v1.33.4-fips");
    });
}

#[test]
fn a_machine_that_cluster_api_owns_blocks_on_the_node_and_on_a_workstation() {
    let check = Check::named("MachineManager");
    check.finds("blocker", "this node", set("/node/managedBy", "Cluster API"));
    check.finds("blocker", "w1", |facts| {
        facts["node"] = Value::Null;
        facts["cluster"]["nodes"]["Ok"][1]["managedBy"] = "Cluster API".into();
    });
}

#[test]
fn a_removed_api_blocks_if_it_is_called_or_in_a_helm_release() {
    let used = |trace: &str, minor: u64| {
        set("/cluster/apiUses", json!([{"api": "a/v1 Thing", "removedIn": minor, "trace": trace, "place": "here"}]))
    };
    let check = Check::named("RemovedAPIs");
    check.finds("blocker", "has called", used("call", 34));
    check.finds("blocker", "Helm release", used("helm", 34));
    check.finds("warning", "was written", used("write", 34));
    check.accepts(used("call", 35));
}

#[test]
fn a_webhook_blocks_only_if_it_is_down_and_matches_a_planned_write() {
    let hook = |resource: &str, dead_service: Option<&str>| {
        let rule = json!({"apiGroups": ["*"], "resources": [resource], "operations": ["*"]});
        let hook = json!({"name": "policy", "scope": {"rules": [rule]}, "deadService": dead_service});
        set("/cluster/admission", json!({"Ok": [hook]}))
    };
    let check = Check::named("AdmissionWebhooks");
    check.finds("blocker", "has no ready pod", hook("configmaps", Some("a/b")));
    check.finds("unchecked", "may reject", hook("configmaps", None));
    check.accepts(hook("pods", Some("a/b")));
}

#[test]
fn a_blocked_budget_and_pod_security_warn() {
    let budgets = json!({"Ok": [{"name": "default/db", "pods": [["db-0", "w1"]]}]});
    Check::named("DisruptionBudgets").finds("warning", "db-0 on w1", set("/cluster/blockedBudgets", budgets));
    Check::named("MirrorPods").finds("warning", "baseline", enforce("baseline"));
    Check::named("MirrorPods").accepts(enforce("privileged"));
}

fn enforce(level: &'static str) -> impl FnOnce(&mut Value) {
    move |facts| facts["objects"][NAMESPACE]["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = level.into()
}

#[test]
fn pod_security_that_would_leave_a_node_without_kube_proxy_blocks() {
    let check = Check::named("AddonPods");
    check.finds("blocker", "rejects kube-proxy's new pods", enforce("baseline"));
    check.finds("blocker", "restricted", enforce("restricted"));
    check.accepts(enforce("privileged"));
    check.finds("blocker", "kube-proxy", |facts| {
        enforce("baseline")(facts);
        add_api_server(facts, json!({"Ok": "v1.33.4"}));
    });
    check.finds("unchecked", "exempts", |facts| {
        enforce("baseline")(facts);
        add_flag(facts, "kube-apiserver", "--admission-control-config-file=/etc/kubernetes/pki/admission.yaml");
    });
    check.accepts(|facts| {
        enforce("baseline")(facts);
        facts["objects"].as_object_mut().unwrap().retain(|path, _| !path.ends_with("/daemonsets/kube-proxy"));
    });
}

#[test]
fn the_runtime_must_answer_and_hold_the_images_that_are_not_pulled() {
    Check::named("ContainerRuntimeVersion").finds(
        "blocker",
        "no socket",
        set("/node/system/runtimeFault", "no socket"),
    );
    Check("ContainerRuntimeVersion", "v1.35.0").finds("warning", "RuntimeConfig", |_| {});
    Check("ContainerRuntimeVersion", "v1.35.0").accepts(set("/node/system/hasRuntimeConfig", true));
    let config = tempfile::NamedTempFile::new().unwrap();
    let text = "{apiVersion: kubeadm.k8s.io/v1beta4, kind: UpgradeConfiguration, apply: {imagePullPolicy: Never}}";
    std::fs::write(&config, text).unwrap();
    let line = format!("upgrade apply v1.34.3 --dry-run --config {}", config.path().display());
    assert!(crate::transcript(&line, crate::CAPTURE.as_ref()).contains("[ImagePull] pulling is off"));
}

#[test]
fn an_address_that_no_interface_has_warns() {
    Check::named("AdvertiseAddress").finds("warning", "10.77.0.11", set("/node/system/missingAddress", "10.77.0.11"));
}

#[test]
fn each_file_system_needs_room_for_what_is_written_to_it() {
    let leave = |folder: &'static str, mebibytes: u64| {
        move |facts: &mut Value| facts["node"]["system"]["freeBytes"][folder] = (mebibytes << 20).into()
    };
    let check = Check::named("DiskSpace");
    check.finds("blocker", "/etc/kubernetes", leave("/etc/kubernetes", 3));
    check.accepts(leave("/etc/kubernetes", 5));
    check.finds("blocker", "backups", leave("/var/lib/kubewinch/backups", 60));
    check.accepts(leave("/var/lib/kubewinch/backups", 70));
}

#[test]
fn the_clock_may_be_four_minutes_off_but_not_before_a_certificate() {
    let check = Check::named("Clock");
    check.accepts(set("/node/system/clockOffsetSeconds", -240));
    check.finds("blocker", "241 s behind", set("/node/system/clockOffsetSeconds", -241));
    check.finds("blocker", "not valid yet", set("/now", "2020-01-01T00:00:00Z"));
}

#[test]
fn an_expired_certificate_blocks_and_an_expiring_one_warns_unless_it_is_renewed() {
    let (check, soon) = (Check::named("CertificateExpiry"), "2027-12-20T00:00:00Z");
    check.finds("blocker", "admin.conf expired", set("/now", "2028-01-01T00:00:00Z"));
    check.finds("warning", "the CA certificate", set("/now", "2036-12-20T00:00:00Z"));
    check.accepts(set("/now", soon));
    check.finds("warning", "admin.conf expires", |facts| {
        facts["now"] = soon.into();
        facts["node"]["certificates"]["leaves"][0]["renewal"] = "external".into();
    });
    check.finds("blocker", "wrong key", set("/node/certificates/leaves/0/renewal", json!({"broken": "wrong key"})));

    let check = Check::named("KubeletCredential");
    check.finds("blocker", "expired", set("/now", "2028-01-01T00:00:00Z"));
    check.accepts(set("/now", soon));
    check.finds("warning", "embedded", |facts| {
        facts["now"] = soon.into();
        facts["node"]["kubelet"]["credential"]["leaf"]["format"] = "kubeconfig".into();
    });
}

#[test]
fn a_change_that_old_and_new_servers_cannot_share_is_named() {
    let check = Check::named("UnrollableChange");
    for flag in ["encryption-provider-config", "service-account-signing-key-file", "etcd-prefix", "etcd-servers"] {
        check.finds("warning", flag, |facts| store_arg(facts, "/apiServer", flag, "/other"));
    }
    let key = "service-account-private-key-file";
    check.finds("warning", key, |facts| store_arg(facts, "/controllerManager", key, "/other"));
    check.accepts(|facts| store_arg(facts, "/apiServer", "etcd-prefix", "/registry"));
    check.accepts(|facts| store_arg(facts, "/apiServer", "event-ttl", "2h"));
}

#[test]
fn pods_that_mount_a_renewed_file_are_named_unless_the_run_restarts_them() {
    let mounts = |pod: &str, file: &str| {
        set("/node/system/fileMounts", json!({"Ok": [{"pod": pod, "path": format!("/etc/kubernetes/{file}")}]}))
    };
    let check = Check::named("CertificateMounts");
    check.finds("warning", "kube-system/kube-vip", mounts("kube-system/kube-vip", "admin.conf"));
    check.accepts(mounts("kube-system/kube-scheduler-cp1.corp.example", "scheduler.conf"));
    check.finds("unchecked", "no answer", set("/node/system/fileMounts", json!({"Err": "no answer"})));
}
