//! What the target stops running or supporting is found beforehand.

use serde_json::{Value, json};

use crate::checks::findings;
use crate::edit_yaml;

fn of_chart(target: &str, kube_version: &str) -> Vec<String> {
    let found = json!([{"release": "cattle-system/ui", "chart": "rancher-2.12.1", "kubeVersion": kube_version}]);
    findings("HelmCharts", target, |facts| facts["cluster"]["chartConstraints"]["found"] = found)
}

#[track_caller]
fn assert_one(found: &[String], severity: &str, text: &str) {
    assert!(matches!(found, [one] if one.starts_with(severity) && one.contains(text)), "{found:#?}");
}

#[test]
fn a_chart_whose_kube_version_excludes_the_target_is_a_blocker() {
    assert_one(&of_chart("v1.34.3", "< 1.34.0-0"), "blocker", "cattle-system/ui has the chart rancher-2.12.1");
    assert_one(&of_chart("v1.33.5", "1.30 - 1.33.4"), "blocker", "excludes v1.33.5");
    assert_one(&of_chart("v1.35.0", "1.33.x || 1.34.x"), "blocker", "excludes v1.35.0");
    assert_one(&of_chart("v1.35.0", "1.33.x || 1.35.x"), "blocker", "excludes v1.34.");
    assert_one(&of_chart("v1.34.3", "<1.30"), "warning", "already does v1.33.4");
    assert_one(&of_chart("v1.34.3", "latest"), "unchecked", "is not a version constraint");
    assert_eq!([of_chart("v1.34.3", ">=1.25.0-0"), of_chart("v1.33.4", "<1.30")].concat(), [""; 0]);
}

/// Asserts that a check says so if its fact is incomplete, or missing as in an older capture.
fn assert_unread_is_unchecked(check: &str, fact: &str) {
    let forbidden = |facts: &mut Value| facts["cluster"][fact]["unread"] = json!(["403 Forbidden"]);
    assert_one(&findings(check, "v1.36.0", forbidden), "unchecked", "403 Forbidden");
    let older = |facts: &mut Value| drop(facts["cluster"].as_object_mut().unwrap().remove(fact).unwrap());
    assert_one(&findings(check, "v1.36.0", older), "unchecked", "were not read");
}

#[test]
fn helm_releases_that_were_not_read_are_unchecked() {
    assert_unread_is_unchecked("HelmCharts", "chartConstraints");
}

#[derive(Clone, Copy, PartialEq)]
enum Gate {
    Unset,
    InConfigMap,
    OnThisNode,
    /// On another node, where the pod runs.
    Elsewhere,
}

fn of_git_repo(oldest_kubelet: &str, target: &str, gate: Gate) -> Vec<String> {
    findings("GitRepoVolumes", target, |facts| {
        facts["cluster"]["nodes"]["Ok"][1]["kubelet"] = oldest_kubelet.into();
        facts["cluster"]["gitRepoVolumes"]["found"] =
            json!([{"place": "Pod a/b", "isRunning": gate == Gate::Elsewhere}]);
        let config = match gate {
            Gate::InConfigMap => {
                &mut facts["objects"]["/api/v1/namespaces/kube-system/configmaps/kubelet-config"]["data"]["kubelet"]
            }
            Gate::OnThisNode => &mut facts["node"]["files"]["/var/lib/kubelet/config.yaml"],
            _ => return,
        };
        edit_yaml(config, |config| config["featureGates"] = json!({"GitRepoVolumeDriver": true}));
    })
}

#[test]
fn git_repo_volumes_block_a_kubelets_move_to_1_33_unless_the_gate_is_on() {
    assert_one(&of_git_repo("v1.32.3", "v1.34.3", Gate::Unset), "blocker", "gitRepo volumes of Pod a/b");
    assert_one(&of_git_repo("v1.32.3", "v1.34.3", Gate::OnThisNode), "warning", "as this one does");
    assert_eq!(of_git_repo("v1.32.3", "v1.34.3", Gate::InConfigMap), [""; 0]);
    assert_eq!(of_git_repo("v1.33.4", "v1.35.0", Gate::Elsewhere), [""; 0]);
}

#[test]
fn git_repo_volumes_that_work_today_block_1_36_whatever_the_gate() {
    for gate in [Gate::InConfigMap, Gate::OnThisNode, Gate::Elsewhere] {
        assert_one(&of_git_repo("v1.33.4", "v1.36.0", gate), "blocker", "Pod a/b");
    }
    assert_one(&of_git_repo("v1.32.3", "v1.36.0", Gate::Unset), "blocker", "Pod a/b");
    assert_one(&of_git_repo("v1.33.4", "v1.36.0", Gate::Unset), "warning", "already off");
}

#[test]
fn workloads_that_were_not_read_are_unchecked() {
    assert_unread_is_unchecked("GitRepoVolumes", "gitRepoVolumes");
}
