"""Preflight checks find and name each blocker before the first change."""

import base64
import gzip
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from bases import NEW, OLD, SUFFIX
from driver import APPLY, DRY_RUN, KUBELET_CONFIG, MANIFESTS, REFUSED, Lab, kubeadm_document
from kubelab.layout import released
from kubelab.process import attempt, wait_for
from kubelab.workstation import RELEASE_URL, deploy
from observe import assert_same, nothing_changes

pytestmark = pytest.mark.quick


def findings(lab: Lab, version: str = NEW) -> list[Any]:
    plan = lab.kubewinch("upgrade", "plan", f"v{version}", "-o", "json").succeeded().stdout
    return list(json.loads(plan)["findings"])


def found(lab: Lab, check: str, severity: str, version: str = NEW) -> str:
    matching = (
        one
        for one in findings(lab, version)
        if (one["check"], one["severity"]) == (check, severity)
    )
    return "\n".join(one["message"] for one in matching)


def last_lines_of_refusal(lab: Lab, *more: str) -> str:
    with nothing_changes(lab, own_state=True):
        return "\n".join(lab.kubewinch(*DRY_RUN, *more).failed(REFUSED).splitlines()[-5:])


@contextmanager
def configured(lab: Lab, **fields: object) -> Iterator[None]:
    with lab.restoring("kubeadm-config"):
        lab.store_config(lab.stored_config() | fields)
        yield


@contextmanager
def existing(lab: Lab, *objects: object) -> Iterator[None]:
    lab.apply(*objects)
    try:
        yield
    finally:
        lab.kubectl("delete", "-f", "-", stdin="\n".join(map(json.dumps, objects)))


def test_default_cluster_has_no_blockers_or_warnings(shared: Lab) -> None:
    assert [one for one in findings(shared) if one["severity"] != "advice"] == []
    assert shared.kubewinch("upgrade", "plan", f"v{NEW}", "--strict").succeeded().stderr == ""


@pytest.mark.parametrize(
    ("component", "name", "value", "culprit"),
    [
        ("scheduler", "no-such-flag", "1", "--no-such-flag"),
        (
            "controllerManager",
            "feature-gates",
            "PodDisruptionConditions=true",
            "PodDisruptionConditions",
        ),
        ("scheduler", "feature-gates", "SidecarContainers=false", "locks the feature gate"),
        ("apiServer", "enable-admission-plugins", "PodSecurityPolicy", "PodSecurityPolicy"),
    ],
)
def test_setting_that_the_target_rejects(
    shared: Lab, component: str, name: str, value: str, culprit: str
) -> None:
    with configured(shared, **{component: {"extraArgs": [{"name": name, "value": value}]}}):
        assert culprit in last_lines_of_refusal(shared)


def test_kubelet_flag_that_a_later_release_rejects(shared: Lab) -> None:
    """A flag in kubeadm-flags.env is migrated; one in the operator's own file is a blocker."""
    assert "pod-infra" not in found(shared, "ComponentFlags", "blocker", "1.35.0")
    with shared.temporarily(
        "/etc/default/kubelet", "KUBELET_EXTRA_ARGS=--pod-infra-container-image=x\n"
    ):
        assert "/etc/default/kubelet" in found(shared, "ComponentFlags", "blocker", "1.35.0")
    is_v1 = not shared.on("cp1", "stat", "-fc", "%T", "/sys/fs/cgroup").startswith("cgroup2")
    assert ("cgroup v1" in found(shared, "SystemVerification", "blocker", "1.35.0")) == is_v1
    assert "partial" in found(shared, "ComponentFlags", "unchecked", "1.37.0")


def test_shared_resolv_conf_that_this_node_lacks(shared: Lab) -> None:
    with shared.restoring("kubelet-config"):
        text = shared.get("cm/kubelet-config")["data"]["kubelet"]
        shared.set_data("kubelet-config", {"kubelet": text + "resolvConf: /etc/absent.conf\n"})
        assert "/etc/absent.conf" in shared.kubewinch("upgrade", "node", node="w1").failed(REFUSED)


def test_pod_disruption_budget_that_would_block_a_drain(shared: Lab) -> None:
    deploy(shared, "lone", replicas=1, min_available=1)
    try:
        wait_for(
            "the PodDisruptionBudget's status",
            lambda: found(shared, "DisruptionBudgets", "warning"),
        )
        assert "default/lone allows no eviction of lone-" in found(
            shared, "DisruptionBudgets", "warning"
        )
    finally:
        shared.kubectl("delete", "deployment,pdb,service", "lone", "--cascade=foreground")


def test_unavailable_webhook_and_denying_policy(shared: Lab) -> None:
    api = "admissionregistration.k8s.io/v1"
    rules = [
        {
            "apiGroups": ["apps"],
            "apiVersions": ["*"],
            "operations": ["UPDATE"],
            "resources": ["daemonsets"],
        }
    ]
    hook = {
        "name": "guard.corp.example",
        "rules": rules,
        "sideEffects": "None",
        "clientConfig": {"service": {"namespace": "default", "name": "guard"}},
        "admissionReviewVersions": ["v1"],
    }
    named = {"apiVersion": api, "metadata": {"name": "guard"}}
    with existing(shared, named | {"kind": "ValidatingWebhookConfiguration", "webhooks": [hook]}):
        assert "guard.corp.example" in last_lines_of_refusal(shared)

    policy = {
        "matchConstraints": {"resourceRules": rules},
        "validations": [{"expression": "false"}],
    }
    binding = {"policyName": "guard", "validationActions": ["Deny"]}
    kind = "ValidatingAdmissionPolicy"
    with existing(
        shared,
        named | {"kind": kind, "spec": policy},
        named | {"kind": f"{kind}Binding", "spec": binding},
    ):
        touch = ("annotate", "-n", "kube-system", "ds/kube-proxy", "a=b", "--dry-run=server")
        wait_for("the policy to act", lambda: attempt(*shared.kubectl_argv(*touch)).returncode)
        assert "policy guard may reject" in shared.kubewinch(*DRY_RUN).succeeded().stderr
        with nothing_changes(shared):
            assert "ValidatingAdmissionPolicy 'guard'" in shared.kubewinch(*APPLY).failed(REFUSED)


def test_helm_release_with_a_removed_api(shared: Lab) -> None:
    manifest = (
        "---\napiVersion: admissionregistration.k8s.io/v1beta1\nkind: ValidatingAdmissionPolicy\n"
    )
    release = base64.b64encode(gzip.compress(json.dumps({"manifest": manifest}).encode())).decode()
    metadata = {
        "name": "sh.helm.release.v1.rules.v1",
        "labels": {"owner": "helm", "status": "deployed", "name": "rules"},
    }
    with existing(
        shared,
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata,
            "stringData": {"release": release},
        },
    ):
        assert "Helm release default/rules" in found(shared, "RemovedAPIs", "blocker")


def test_plan_needs_no_schedulable_node(shared: Lab) -> None:
    shared.kubectl("cordon", f"cp1{SUFFIX}", f"w1{SUFFIX}")
    try:
        shared.kubewinch("upgrade", "plan", f"v{NEW}", "--strict").succeeded()
    finally:
        shared.kubectl("uncordon", f"cp1{SUFFIX}", f"w1{SUFFIX}")


def test_plan_on_a_workstation_says_what_it_could_not_check(shared: Lab) -> None:
    plan = (
        "upgrade",
        "plan",
        f"--kubeconfig={shared.kubeconfig}",
        f"--release-source={RELEASE_URL}",
    )
    text = shared.spawn("", str(shared.binary), *plan).wait().succeeded().stdout
    assert "Not checked" in text
    assert f"upgrade apply v{NEW}" in text


def test_flags_may_be_mixed_with_a_config_file_and_win(shared: Lab) -> None:
    document = kubeadm_document("UpgradeConfiguration", apply={"dryRun": True, "etcdUpgrade": True})
    config = shared.write("/root/mixed.yaml", document)
    flags = (
        "--force",
        "--etcd-upgrade=false",
        "--certificate-renewal=true",
        "--v=5",
        "--skip-headers",
    )
    with nothing_changes(shared, own_state=True):
        output = shared.kubewinch(*APPLY, "--config", config, *flags).succeeded().stdout
    assert "replace kube-apiserver\n" in output


def test_missing_images_are_listed_when_pulling_is_off(shared: Lab) -> None:
    config = shared.write(
        "/root/offline.yaml",
        kubeadm_document("UpgradeConfiguration", apply={"imagePullPolicy": "Never"}),
    )
    error = shared.kubewinch("upgrade", "apply", "v1.34.1", "--dry-run", "--config", config).failed(
        REFUSED
    )
    assert "kube-apiserver:v1.34.1" in error


def test_mirror_repository_without_the_coredns_path(shared: Lab) -> None:
    with configured(shared, imageRepository="10.77.0.1:5000/absent"), nothing_changes(shared):
        assert "dns.imageRepository" in shared.kubewinch(*APPLY).failed(REFUSED, within=45)


@pytest.mark.parametrize("how", ["disabled", "no ConfigMap"])
def test_add_on_that_was_opted_out_of(shared: Lab, how: str) -> None:
    with configured(shared, proxy={"disabled": how == "disabled"}), shared.restoring("kube-proxy"):
        if how != "disabled":
            shared.kubectl("delete", "-n", "kube-system", "cm/kube-proxy")
        output = shared.kubewinch(*DRY_RUN).succeeded().stdout
    assert "kube-proxy, which is absent or disabled" in output
    assert "DaemonSet" not in output


def test_missing_kubeadm_config_can_be_supplied(shared: Lab) -> None:
    config = shared.write("/root/supplied.yaml", shared.stored_config())
    with shared.restoring("kubeadm-config"):
        shared.kubectl("delete", "-n", "kube-system", "cm/kubeadm-config")
        output = shared.kubewinch(*DRY_RUN, "--config", config, "--reconfigure").succeeded().stdout
    assert "create ConfigMap kube-system/kubeadm-config" in output


def test_etcd_is_never_downgraded(shared: Lab) -> None:
    with configured(shared, etcd={"local": {"imageTag": "3.5.16-0"}}):
        output = shared.kubewinch(*DRY_RUN).succeeded().stdout
    assert "v3.5.21-0 is newer" in output
    assert "image: registry.k8s.io/etcd" not in output
    assert "InitialCorruptCheck" not in output


def test_kubelet_files_as_an_editor_on_windows_saves_them(shared: Lab) -> None:
    plain = shared.kubewinch("upgrade", "diff", f"v{NEW}").succeeded().stdout
    text = "\ufeff# tuned\r\n" + shared.path("cp1", KUBELET_CONFIG).read_text().replace(
        "\n", "\r\n"
    )
    with shared.temporarily(KUBELET_CONFIG, text):
        assert shared.kubewinch("upgrade", "diff", NEW).succeeded().stdout == plain


def test_kubelets_out_of_skew_are_named(shared: Lab) -> None:
    status = {"nodeInfo": {"kubeletVersion": "v1.30.3"}}
    with existing(
        shared,
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "relic"}, "status": status},
    ):
        assert found(shared, "KubeletVersionSkew", "blocker").endswith("on relic")
    shared.on("cp1", "install", released(NEW, "kubelet"), "/usr/bin/kubelet")
    assert found(shared, "KubeletVersionSkew", "blocker") == ""
    assert "installed kubelet is v1.34.3" in found(
        shared, "KubeletVersionSkew", "blocker", "1.33.13"
    )
    shared.on("cp1", "install", released(OLD, "kubelet"), "/usr/bin/kubelet")


def edit(pod: Any, seed: int) -> None:
    dice, container = random.Random(seed), pod["spec"]["containers"][0]
    name = f"mine-{seed}"
    if dice.random() < 0.7:
        container["command"].append(f"--v={dice.randrange(9)}")
    if dice.random() < 0.5:
        container["command"].remove("--leader-elect=true")
    if dice.random() < 0.5:
        container["env"] = [{"name": "MODE", "value": dice.choice(["on", "0644", "a: b"])}]
    if dice.random() < 0.5:
        container["volumeMounts"].append({"name": name, "mountPath": "/mine"})
        pod["spec"]["volumes"].append({"name": name, "emptyDir": {}})
    container["livenessProbe"]["failureThreshold"] = dice.randrange(9, 99)


def test_kubeadm_reproduces_seeded_edits_from_their_exported_patches(shared: Lab) -> None:
    def generated(*more: str) -> Any:
        return shared.generated_by_kubeadm("kube-scheduler", f"--kubernetes-version={NEW}", *more)

    shared.kubewinch("capture", "/root/seeded").succeeded()
    capture = json.loads(shared.path("cp1", "/root/seeded/capture.json").read_text())
    for seed in range(12):
        local, expected = shared.manifest("kube-scheduler"), generated()
        edit(local, seed)
        edit(expected, seed)
        capture["facts"]["node"]["files"][f"{MANIFESTS}/kube-scheduler.yaml"] = json.dumps(local)
        shared.write("/root/seeded/capture.json", json.dumps(capture))
        folder = f"/root/seeded/patches-{seed}"
        shared.kubewinch(
            "upgrade", "diff", NEW, "--from=/root/seeded", f"--export-patches={folder}"
        ).succeeded()
        assert_same(generated(f"--patches={folder}"), expected)


def test_backup_copy_in_the_manifests_folder_is_a_blocker(shared: Lab) -> None:
    text = shared.path("cp1", f"{MANIFESTS}/kube-scheduler.yaml").read_text()
    # Removing the copy makes the kubelet restart that pod.
    shared.stop_sharing()
    shared.write(f"{MANIFESTS}/kube-scheduler.yaml.bak", text)
    error = shared.kubewinch(*DRY_RUN).failed(REFUSED)
    assert "kube-scheduler.yaml.bak" in "".join(error.splitlines()[-3:])
    assert not shared.path("cp1", "/var/lib/kubewinch").exists()
    shared.kubewinch("upgrade", "plan", f"v{NEW}", "--strict").failed(REFUSED)
    shared.kubewinch(*DRY_RUN, "--ignore-preflight-errors=staticpodmanifest").succeeded()
