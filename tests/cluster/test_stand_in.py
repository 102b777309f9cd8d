"""The stand-in: a second API server serves while a lone control plane's is replaced."""

import signal
from collections.abc import Callable

import pytest

from bases import AUDIT_LOG, NEW, OLD
from driver import APPLY, FAILED, KUBELET_CONFIG, REFUSED, Lab, Run
from interruptions import (
    CONTROLLERS,
    STARTING,
    SWAPPING,
    apply_until,
    draw,
    finish,
    wait_until_serving,
)
from kubelab.layout import API_PORT, address
from kubelab.probe import Report, probe
from observe import nothing_changes, wait_until_no_stand_in_is_left
from oracle import Oracle
from roll_events import ROLL_LIMIT_S

STAND_IN = "--stand-in"
KEEP_ETCD = "--etcd-upgrade=false"


def probe_everywhere(lab: Lab, action: Callable[[], int]) -> list[Report]:
    """Writes through the load balancer, and through the Service from both nodes."""
    reports: list[Report] = []

    def from_nodes(*nodes: str) -> int:
        if not nodes:
            return action()
        reports.append(probe(lab, lambda: from_nodes(*nodes[1:]), nodes[0]))
        return reports[-1].status

    outside = probe(lab, lambda: from_nodes("w1", "cp1"))
    print(*reports, outside, sep="\n")
    return [*reports, outside]


@pytest.mark.alone
def test_api_stays_up_for_every_client_where_etcd_stays(fresh: Lab) -> None:
    with nothing_changes(fresh):
        preview = fresh.kubewinch(*APPLY, "--dry-run").succeeded()
    assert "start a stand-in" in preview.stdout
    reports = probe_everywhere(fresh, lambda: fresh.kubewinch(*APPLY, KEEP_ETCD).succeeded().status)
    assert {(one.lost_writes, one.unavailable_s) for one in reports} == {(0, 0)}
    fresh.assert_runs(NEW)
    wait_until_no_stand_in_is_left(fresh)


def test_end_equals_kubeadms_where_etcd_changes_too(kubeadm: Oracle, fresh: Lab) -> None:
    reports = probe_everywhere(fresh, lambda: fresh.kubewinch(*APPLY).succeeded().status)
    assert {one.lost_writes for one in reports} == {0}
    wait_until_no_stand_in_is_left(fresh)
    finish(fresh, kubeadm)


def test_release_that_cannot_start_restarts_nothing(fresh: Lab) -> None:
    def apply() -> int:
        result = fresh.kubewinch(*APPLY, fresh.crashing_api_server())
        assert "Everything" in result.failed(FAILED, within=120)
        return result.status

    pids = ("pidof", "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
    before = fresh.on("cp1", *pids)
    assert {one.lost_writes for one in probe_everywhere(fresh, apply)} == {0}
    wait_until_no_stand_in_is_left(fresh)
    assert (fresh.on("cp1", *pids), fresh.served_version()) == (before, f"v{OLD}")


def test_usual_swap_runs_where_no_connection_reaches_the_stand_in(fresh: Lab) -> None:
    # The redirect leaves connections to 127.0.0.1 alone, and this rule sends the node's own there.
    match = ("-p", "tcp", "-d", address("cp1"), "--dport", API_PORT)
    to_loopback = ("-j", "DNAT", "--to-destination", f"127.0.0.1:{API_PORT}")
    fresh.on("cp1", "iptables", "-t", "nat", "-I", "OUTPUT", *match, *to_loopback)
    error = fresh.kubewinch(*APPLY, STAND_IN).failed(FAILED, within=120)
    assert "did not reach the stand-in" in error
    wait_until_no_stand_in_is_left(fresh)
    assert "the swap runs without one" in fresh.kubewinch(*APPLY).succeeded().stderr
    fresh.assert_runs(NEW)
    wait_until_no_stand_in_is_left(fresh)


def test_usual_swap_runs_where_a_stand_in_of_the_present_manifest_fails_too(fresh: Lab) -> None:
    # A folder in the place of the stand-in's audit log makes every stand-in exit.
    fresh.on("cp1", "mkdir", AUDIT_LOG.replace("api.log", "stand-in-api.log"))
    assert "the swap runs without one" in fresh.start_roll().wait().succeeded().stderr
    fresh.assert_runs(NEW)
    wait_until_no_stand_in_is_left(fresh)


def test_server_that_could_not_start_again_is_left_running(fresh: Lab) -> None:
    before = fresh.on("cp1", "pidof", "kube-apiserver")
    fresh.write("/etc/audit/policy.yaml", "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: 7\n")
    assert "/etc/audit/policy.yaml" in fresh.kubewinch(*APPLY).failed(FAILED, within=180)
    wait_until_no_stand_in_is_left(fresh)
    assert fresh.on("cp1", "pidof", "kube-apiserver") == before


def test_controllers_that_cannot_start_are_found_before_any_change(fresh: Lab) -> None:
    config = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": "/etc/kubernetes/scheduler.conf"},
        "profiles": [{"plugins": {"score": {"enabled": [{"name": "NoSuchPlugin"}]}}}],
    }
    volume = {"name": "own", "hostPath": {"path": fresh.write("/root/scheduler.yaml", config)}}
    mount = {"name": "own", "mountPath": "/etc/own.yaml"}

    def append(name: str, *values: tuple[str, object]) -> None:
        patch = [{"op": "add", "path": f"/spec/{path}/-", "value": one} for path, one in values]
        fresh.write(f"/root/patches/{name}+json.yaml", patch)

    append("kube-controller-manager", ("containers/0/command", "--controllers=no-such-loop"))
    append(
        "kube-scheduler",
        ("volumes", volume),
        ("containers/0/volumeMounts", mount),
        ("containers/0/command", "--config=/etc/own.yaml"),
    )
    before = fresh.containers("cp1"), fresh.manifest("kube-apiserver")
    error = fresh.kubewinch(*APPLY, STAND_IN, "--patches=/root/patches").failed(REFUSED, within=120)
    assert "[TrialStart] kube-controller-manager" in error
    assert "no-such-loop" in error
    assert "[TrialStart] kube-scheduler" in error
    assert "NoSuchPlugin" in error
    assert (fresh.containers("cp1"), fresh.manifest("kube-apiserver")) == before


def test_kubelet_that_would_reject_its_configuration_is_not_restarted(fresh: Lab) -> None:
    def kubelets() -> object:
        return [
            (fresh.on(node, "pidof", "kubelet"), fresh.read_yaml(KUBELET_CONFIG, node))
            for node in fresh.nodes()
        ]

    def assert_stops_at_the_trial(run: Run) -> None:
        before = kubelets()
        error = run.wait().failed(REFUSED, within=ROLL_LIMIT_S)
        assert "[TrialStart] kubelet" in error
        assert "-1 must not be a negative number" in error
        assert (kubelets(), fresh.marks()) == (before, {})

    fresh.edit_kubelet_config(eventBurst=-1)
    assert_stops_at_the_trial(fresh.start_sync(STAND_IN))
    fresh.edit_kubelet_config(eventBurst=7)
    fresh.sync(STAND_IN).succeeded()
    patch = fresh.patches("kubeletconfiguration.yaml", {"registryBurst": -1})
    assert_stops_at_the_trial(fresh.start_roll(STAND_IN, patch))


def test_roll_and_sync_use_it_too(fresh: Lab) -> None:
    assert "start a stand-in" in fresh.start_roll(STAND_IN).wait().succeeded().stdout
    for node in fresh.nodes():
        log = fresh.on(node, "journalctl", "--unit=kubewinch-roll")
        assert "restart the kubelet" in log
        assert "TrialStart" not in log
    config = fresh.stored_config()
    config["apiServer"].setdefault("extraArgs", []).append({"name": "v", "value": "1"})
    fresh.store_config(config)
    reports = probe_everywhere(fresh, lambda: fresh.sync(STAND_IN).succeeded().status)
    assert {one.lost_writes for one in reports} == {0}
    assert "--v=1" in fresh.container("kube-apiserver")["command"]
    wait_until_no_stand_in_is_left(fresh)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", ["kill", "halt"])
def test_node_recovers_unaided_and_nothing_stays(
    kubeadm: Oracle, fresh: Lab, fault: str, seed: int
) -> None:
    for happened, delay in draw(fresh, f"stand-in {fault} {seed}", STARTING, SWAPPING, CONTROLLERS):
        run = apply_until(fresh, happened, delay)
        if fault == "kill":
            run.send(signal.SIGKILL)
            run.wait()
        else:
            fresh.halt("cp1")
            run.wait()
            fresh.boot("cp1")
        wait_until_serving(fresh)
        wait_until_no_stand_in_is_left(fresh)
    finish(fresh, kubeadm)
