"""1.35 and 1.36, on a real etcd 3.6 and containerd 2 or CRI-O. They need LAB_PARTS."""

import json
from pathlib import Path

import pytest

import oracle
from bases import AT_1_34, AT_1_35, CRI_O, HA_AT_1_33, NEW, V1_35, V1_36
from driver import FAILED, REFUSED, WORK_LEFT, Lab, daemon_set
from kubelab.earlier import kubewinch_without_tables_after
from kubelab.layout import minor
from kubelab.probe import Report, probe
from kubelab.process import wait_for
from observe import State, assert_same, cluster_state, nothing_changes
from roll_events import ROLL_LIMIT_S

STARTS_A_STAND_IN = "start a stand-in"
BUILDS = pytest.mark.parametrize("last_table", [None, minor(NEW)], ids=["tables", "no-tables"])


def build(lab: Lab, last_table: int | None) -> Path:
    """A build whose tables end early is the best evidence about the releases still to come."""
    return kubewinch_without_tables_after(last_table) if last_table else lab.binary


def roll(lab: Lab, version: str, *flags: str, binary: Path | None = None) -> tuple[str, Report]:
    """Rolls with no waiver while a client writes. Returns what was printed, and what it saw."""
    output = []

    def run() -> int:
        output.append(lab.start_roll(*flags, version=version, binary=binary).wait(900).succeeded())
        return 0

    report = probe(lab, run)
    print(report)
    assert (report.writes > 0, report.lost_writes) == (True, 0)
    assert (set(lab.kubelets().values()), lab.marks()) == ({version}, {})
    assert "not done" not in output[0].output
    return output[0].output, report


def etcd_minors(lab: Lab) -> list[str]:
    members = lab.etcdctl("endpoint", "status", "--cluster")
    return [member["Status"]["version"].rsplit(".", 1)[0] for member in members]


def without_initial_cluster(state: State) -> State:
    """kubeadm rewrites these flags as if each member were alone, and kubewinch keeps them."""
    for name, pod in state["manifests"].items():
        if name.endswith("etcd.yaml"):
            words = pod["spec"]["containers"][0]["command"]
            words[:] = [word for word in words if not word.startswith("--initial-cluster")]
    return state


def sync_a_flag(lab: Lab, *flags: str) -> None:
    """Replaces the API server through a sync, and asserts that a stand-in serves meanwhile."""
    config = lab.stored_config()
    config["apiServer"]["extraArgs"] = [{"name": "event-ttl", "value": "2h"}]
    lab.store_config(config)

    def sync() -> int:
        assert STARTS_A_STAND_IN in lab.sync(*flags).succeeded().stdout
        return 0

    report = probe(lab, sync)
    print(report)
    log = lab.on("cp1", "journalctl", "--unit=kubewinch-roll")
    assert ("no stand-in" in log, "TrialStart" in log, report.lost_writes) == (False, False, 0)
    assert "--event-ttl=2h" in lab.container("kube-apiserver")["command"]


def restore_the_newest_snapshot(lab: Lab) -> None:
    listed = json.loads(lab.cluster("snapshots", "-o", "json").wait().succeeded().stdout)
    lab.kubectl("create", "configmap", "after-the-snapshot")
    lab.cluster("restore", listed["snapshots"][0]["snapshot"], "--yes").wait().succeeded()
    assert not lab.kubectl("get", "configmap/after-the-snapshot", "--ignore-not-found")
    lab.settle()


@BUILDS
def test_each_hop_from_1_34_ends_as_kubeadms(lab: Lab, last_table: int | None) -> None:
    expected, binary = oracle.load_rolls(lab, AT_1_34), build(lab, last_table)
    lab.fresh(AT_1_34)
    assert "containerd://2." in lab.kubectl("get", "nodes", "-o", "wide")
    for version in AT_1_34.targets:
        output, _ = roll(lab, version, binary=binary)
        is_tried = last_table is None
        assert (STARTS_A_STAND_IN in output, "built-in tables" in output) == (is_tried, is_tried)
        lab.settle()
        assert_same(cluster_state(lab), expected[version])


@pytest.mark.alone
@BUILDS
def test_three_members_go_from_1_33_to_1_36_in_one_command(
    lab: Lab, last_table: int | None
) -> None:
    expected, binary = oracle.load_rolls(lab, HA_AT_1_33), build(lab, last_table)
    lab.fresh(HA_AT_1_33)
    assert etcd_minors(lab) == ["3.5"] * 3
    roll(lab, V1_36, binary=binary)
    assert etcd_minors(lab) == ["3.6"] * 3
    lab.settle()
    assert_same(*map(without_initial_cluster, (cluster_state(lab), expected[V1_36])))


def test_soak_commit_sync_restore_and_rollback_at_1_36(lab: Lab) -> None:
    lab.fresh(AT_1_35)
    assert lab.start_roll("--soak", version=V1_36).wait().status == WORK_LEFT
    assert json.loads(lab.kubectl("get", "--raw", "/version"))["emulationMinor"] == "35"
    lab.cluster("commit", "--yes").wait().succeeded()
    lab.assert_runs(V1_36)
    assert set(lab.kubelets().values()) == {V1_36}
    sync_a_flag(lab)
    restore_the_newest_snapshot(lab)
    lab.sync().succeeded()

    assert "--force" in lab.cluster("rollback", "--yes").wait().failed(REFUSED, within=60)
    report = probe(lab, lambda: lab.cluster("rollback", "--yes", "--force").wait().status)
    assert (report.status, report.lost_writes) == (0, 0)
    lab.assert_is_back_at(V1_35)
    assert set(lab.kubelets().values()) == {V1_35}
    lab.cluster("sync", "--check").wait().succeeded()


def test_daemon_set_that_breaks_under_the_1_36_kubelet_stops_the_roll_at_the_canary(
    lab: Lab,
) -> None:
    """From 1.35 a pod stays ready when its kubelet restarts, until its probe fails."""
    lab.fresh(AT_1_35)
    # The pod's probe fails once the node's kubelet binary is no longer the present one.
    size = lab.path("w1", "/usr/bin/kubelet").stat().st_size
    script = f"test $(/bin/busybox stat -c %s /host/kubelet) = {size} -o -e /host/repaired"
    container = {
        "name": "main",
        "image": "busybox:1",
        "args": ["sleep", "1d"],
        "readinessProbe": {"exec": {"command": ["/bin/busybox", "sh", "-c", script]}},
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
    }
    volumes = [{"name": "host", "hostPath": {"path": "/usr/bin"}}]
    lab.apply(daemon_set("fragile", {"containers": [container], "volumes": volumes}))
    lab.kubectl("rollout", "status", "daemonset/fragile", "--timeout=2m")

    result = lab.start_roll("--drain-timeout=60s", version=V1_36).wait()
    error = result.failed(FAILED, within=ROLL_LIMIT_S)
    assert "of DaemonSet default/fragile is not ready" in error
    assert f"the control plane on cp1 is at v{V1_36}" in error
    assert (lab.kubelets(), lab.marks()) == ({"cp1": V1_35, "w1": V1_36}, {"w1": "ours"})
    lab.write("/usr/bin/repaired", "", "w1")
    roll(lab, V1_36)


def test_what_the_new_release_would_not_run_is_found_before_any_change(lab: Lab) -> None:
    lab.fresh(AT_1_34)
    container = {"name": "main", "image": "busybox:1", "args": ["sleep", "1d"]}
    spec = {"hostNetwork": True, "containers": [container]}
    static = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "vip"}, "spec": spec}
    lab.write("/etc/kubernetes/manifests/vip.yaml", static, "w1")
    wait_for("the static pod", lambda: lab.containers("w1", "main"))
    lab.edit_kubelet_config(featureGates={"GracefulNodeShutdown": False})
    for binary in (lab.binary, build(lab, minor(NEW))):
        with nothing_changes(lab):
            error = lab.start_roll(version=V1_35, binary=binary).wait().failed(REFUSED, within=120)
        assert "GracefulNodeShutdownBasedOnPodPriority is on without GracefulNodeShutdown" in error

    # The kubelet is the oracle: it drops the very pod that the check names.
    static["spec"] = spec | {"serviceAccountName": "default"}
    lab.write("/etc/kubernetes/manifests/vip.yaml", static, "w1")
    lab.on("w1", "systemctl", "restart", "kubelet")
    wait_for("the kubelet to drop it", lambda: not lab.containers("w1", "main"))
    preview = lab.start_roll("--dry-run", version=V1_35).wait()
    assert "[StaticPodReferences] w1: " in preview.output


def test_roll_trials_stand_in_and_restore_on_cri_o(lab: Lab) -> None:
    lab.fresh(CRI_O)
    assert "cri-o://" in lab.kubectl("get", "nodes", "-o", "wide")
    output, _ = roll(lab, V1_36, "--stand-in")
    assert STARTS_A_STAND_IN in output
    sync_a_flag(lab, "--stand-in")
    restore_the_newest_snapshot(lab)
    assert lab.served_version() == f"v{V1_36}"
