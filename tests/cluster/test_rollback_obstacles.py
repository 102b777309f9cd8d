"""What stands in a rollback's way: settings, journals, budgets, and an API that cannot write."""

import json
import re

import yaml

from bases import NEW, OLD, SUFFIX
from driver import APPLY, FAILED, KUBELET_CONFIG, REFUSED, STATE_DIR, Lab, Result
from faults import ban_kube_proxy
from kubelab.process import wait_for
from kubelab.workstation import deploy
from observe import nothing_changes
from roll_events import ROLL_LIMIT_S, findings


def roll_back(lab: Lab, *flags: str) -> Result:
    return lab.cluster("rollback", "--yes", "--force", *flags).wait()


def test_settings_of_the_new_minor_and_an_unreadable_journal_block_the_preview(fresh: Lab) -> None:
    lab = fresh
    lab.start_roll().wait().succeeded()
    # Kubernetes 1.34 has added each of these.
    config = lab.stored_config()
    gate = {"name": "feature-gates", "value": "SchedulerAsyncAPICalls=true"}
    flag = {"name": "coordinated-leadership-retry-period", "value": "2s"}
    config["scheduler"] = {"extraArgs": [gate]}
    config["apiServer"]["extraArgs"].append(flag)
    lab.store_config(config)
    lab.sync().succeeded()
    kubelet = lab.read_yaml(KUBELET_CONFIG, "w1") | {"featureGates": {"EnvFiles": True}}
    lab.write(KUBELET_CONFIG, kubelet, "w1")
    proxy = yaml.safe_load(lab.get("cm/kube-proxy")["data"]["config.conf"])
    proxy["featureGates"] = {"HostnameOverride": True}
    lab.set_data("kube-proxy", {"config.conf": yaml.safe_dump(proxy)})
    (journal,) = lab.path("cp1", f"{STATE_DIR}/journals").glob(f"*-v{NEW}.json")

    lab.settle()
    with nothing_changes(lab):
        error = roll_back(lab).failed(REFUSED, within=60)
    for expected in (
        f"kube-scheduler v{OLD} has no feature gate SchedulerAsyncAPICalls, .* extraArgs",
        f"kube-apiserver v{OLD} has no flag --coordinated-leadership-retry-period",
        f"w1.*kubelet v{OLD} has no feature gate EnvFiles, .* {KUBELET_CONFIG}",
        f"kube-proxy v{OLD} has no feature gate HostnameOverride",
    ):
        assert re.search(expected, error), expected
    assert "4 blockers" in error

    waived = ("--dry-run", "--ignore-preflight-errors=all")
    roll_back(lab, *waived).succeeded()
    journal.write_text(journal.read_text()[:1000])
    assert f"{journal.name} is damaged" in roll_back(lab, *waived).failed(REFUSED, within=60)


def test_roll_and_rollback_stop_before_a_kube_proxy_whose_pods_are_refused(fresh: Lab) -> None:
    lab, refused = fresh, re.compile(r"(?s)AddonPods.*kube-proxy .*Policy 'images'")

    def proxies() -> str:
        pods = ("get", "pods", "-n", "kube-system", "--selector=k8s-app=kube-proxy")
        return lab.kubectl(*pods, "-o", "name")

    before = proxies()
    ban_kube_proxy(lab, NEW)
    assert refused.search(lab.start_roll().wait().failed(FAILED, REFUSED, within=ROLL_LIMIT_S))
    assert proxies() == before
    unchecked = lab.start_roll("--ignore-preflight-errors=AddonPods").wait()
    assert "kube-proxy does not roll out" in unchecked.failed(FAILED, within=ROLL_LIMIT_S)
    assert set(lab.kubelets().values()) == {OLD}
    ban_kube_proxy(lab, OLD)
    lab.kubectl("rollout", "status", "-n", "kube-system", "ds/kube-proxy", "--timeout=3m")
    lab.start_roll().wait().succeeded()

    before = proxies()
    assert refused.search(roll_back(lab).failed(FAILED, REFUSED, within=ROLL_LIMIT_S))
    assert proxies() == before
    lab.kubectl("delete", "validatingadmissionpolicybinding/images")
    roll_back(lab).succeeded()
    assert set(lab.kubelets().values()) == {OLD}
    (proxy,) = lab.get("ds/kube-proxy")["spec"]["template"]["spec"]["containers"]
    assert proxy["image"].endswith(f":v{OLD}")


def budget(lab: Lab, name: str) -> tuple[int, int]:
    """How many of a budget's pods are ready, and how many it expects."""
    status = json.loads(lab.kubectl("get", f"pdb/{name}", "-o", "json"))["status"]
    return status["currentHealthy"], status["expectedPods"]


def test_budgets_are_foreseen_and_neither_an_ignored_nor_a_broken_one_holds_a_drain(
    fresh: Lab,
) -> None:
    lab, ignoring = fresh, "--ignore-budgets=default/web"
    deploy(lab, "web", replicas=2, min_available=2)
    wait_for("the budget's status", lambda: budget(lab, "web") == (2, 2), 60)
    preview = lab.start_roll("--dry-run").wait().failed(REFUSED, within=60)
    assert "default/web allows no eviction even when all its pods are ready" in preview
    assert ignoring in preview
    rolled = lab.start_roll(f"{ignoring},default/wbe", "-o", "json").wait().succeeded()
    found = findings(rolled, "DisruptionBudgets")
    assert re.search(
        r"do not exist: default/wbe\n.*deleted instead of evicted.*default/web-", found
    )

    # The application breaks: its pods keep running, and fail their readiness probes.
    lab.kubectl("patch", "pdb/web", "-p", json.dumps({"spec": {"minAvailable": 1}}))
    lab.kubectl("rollout", "status", "deployment/web", "--timeout=2m")
    broken = lab.kubectl("get", "pods", "--selector=app=web", "-o", "name").split()
    for pod in broken:
        lab.kubectl("exec", pod, "--", "/bin/busybox", "rm", "/w/index.html")
    wait_for("the budget's status", lambda: budget(lab, "web") == (0, 2), 60)

    # Any other roll is held up.
    held = lab.sync("--all-nodes", "--drain-timeout=15s")
    assert f"may block the drain of w1{SUFFIX}: default/web " in held.stderr
    error = held.failed(FAILED, within=ROLL_LIMIT_S)
    assert all(f"{pod.replace('pod/', 'default/')}: not ready" in error for pod in broken)
    assert (ignoring in error, "coredns" in error) == (True, False)

    lab.kubectl("rollout", "status", "-n", "kube-system", "deployment/coredns", "--timeout=2m")
    back = roll_back(lab, "--drain-timeout=90s", "-o", "json").succeeded()
    found = findings(back, "DisruptionBudgets")
    assert re.fullmatch(r"these pods are not ready, so they are deleted .*default/web-.*", found)
    assert set(broken).isdisjoint(lab.kubectl("get", "pods", "-o", "name").split())
    assert set(lab.kubelets().values()) == {OLD}


def test_node_goes_back_although_the_api_cannot_store_the_lease(fresh: Lab) -> None:
    lab = fresh
    lab.kubewinch(*APPLY).succeeded()
    leases = {"apiGroups": ["coordination.k8s.io"], "apiVersions": ["*"], "resources": ["leases"]}
    webhook = {
        "name": "dead.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": "https://127.0.0.1:9/"},
        "rules": [leases | {"operations": ["CREATE", "UPDATE"]}],
        "matchConditions": [{"name": "ours", "expression": "object.metadata.name == 'kubewinch'"}],
    }
    lab.apply(
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "dead"},
            "webhooks": [webhook],
        }
    )
    lab.settle()
    result = lab.kubewinch("upgrade", "rollback", "--yes", "--force").succeeded()
    assert "cannot take the Lease: 500" in result.stderr
    lab.assert_is_back_at(OLD)
    assert lab.stored_config()["kubernetesVersion"] == f"v{OLD}"
