"""`upgrade cluster --soak`, and its two ends: `cluster commit` and `cluster rollback`."""

import json
import shutil

import pytest

from bases import NEW, OLD, SIX_NODES, SUFFIX
from driver import APPLY, COMPONENTS, REFUSED, WORK_LEFT, Lab
from kubelab import kubeadm
from kubelab.kubeadm import LAB_ETCD
from kubelab.probe import probe
from observe import assert_same, cluster_state, nothing_changes
from roll_events import events, started

JSON = ("-o", "json")
ONLY_CONTROL_PLANES = "--node-selector=node-role.kubernetes.io/control-plane"


def soak(lab: Lab) -> None:
    result = lab.start_roll("--soak", LAB_ETCD, *JSON).wait()
    assert result.status == WORK_LEFT, result.output
    assert events(result, "summary")[0]["result"] == "soaking"


def assert_soaks(lab: Lab, node: str = "cp1") -> None:
    lab.assert_runs(NEW, node)
    for component in COMPONENTS:
        assert "--emulated-version=1.33" in lab.on(node, "pgrep", "-af", f"^{component} ")
    status = lab.roll_status()
    assert (status["state"], status["wayBack"]["needsForce"]) == ("soaking", False)
    assert set(lab.kubelets().values()) == {OLD}
    assert lab.stored_config()["kubernetesVersion"] == lab.addon_tags()["kube-proxy"] == f"v{OLD}"


@pytest.mark.alone
def test_soak_rollback_soak_and_commit_end_as_a_direct_roll_does(lab: Lab) -> None:
    lab.fresh(SIX_NODES)
    lab.start_roll(LAB_ETCD).wait(900).succeeded()
    direct = cluster_state(lab)
    lab.fresh(SIX_NODES)
    before = cluster_state(lab)

    def there_and_back_and_there() -> int:
        soak(lab)
        assert_soaks(lab, "cp3")
        back = lab.cluster("rollback", "--yes", *JSON).wait().succeeded()
        assert started(back, "control-plane") == ["cp3", "cp2", "cp1"]
        assert_same(cluster_state(lab), before)
        soak(lab)
        return lab.cluster("commit", "--yes", LAB_ETCD).wait(900).succeeded().status

    report = probe(lab, there_and_back_and_there)
    print(report)
    assert_same(cluster_state(lab), direct)
    assert (report.lost_writes, report.longest_write_s <= 2) == (0, True)


def test_soak_lasts_through_a_sync_a_reboot_and_a_join(fresh: Lab) -> None:
    lab, etcd = fresh, fresh.manifest("etcd")
    assert "nothing to commit" in lab.cluster("commit", "--yes").wait().failed(REFUSED)
    soak(lab)
    assert json.loads(lab.kubectl("get", "--raw", "/version"))["emulationMinor"] == "33"
    with nothing_changes(lab):
        refused = (lab.kubewinch(*APPLY), lab.kubewinch("upgrade", "node"), lab.start_roll().wait())
        assert all("kubewinch cluster commit" in one.failed(REFUSED, within=60) for one in refused)
        assert "emulated-version" not in lab.cluster("sync", "--check").wait().succeeded().stdout

    config = lab.stored_config()
    config["scheduler"] = {"extraArgs": [{"name": "v", "value": "3"}]}
    lab.store_config(config)
    lab.sync("--all-nodes", "--reboot=always", ONLY_CONTROL_PLANES).succeeded()
    assert_soaks(lab)
    assert "--v=3" in lab.container("kube-scheduler")["command"]
    assert lab.manifest("etcd") == etcd

    lab.cluster("rollback", "--yes").wait().succeeded()
    lab.assert_runs(OLD)
    assert "--v=3" in lab.container("kube-scheduler")["command"]
    lab.cluster("sync", "--check").wait().succeeded()

    soak(lab)
    kubeadm.create_node(lab, "cp2", OLD)
    lab.boot("cp2")
    shutil.copytree(lab.path("cp1", "/etc/audit"), lab.path("cp2", "/etc/audit"))
    kubeadm.join(lab, "cp2", SUFFIX)
    lab.settle()
    lab.assert_runs(OLD, "cp2")
    preview = lab.cluster("rollback", "--dry-run", *JSON).wait().succeeded()
    assert [leg["nodes"] for leg in events(preview, "plan")[0]["legs"]] == [[f"cp1{SUFFIX}"]]
    lab.cluster("commit", "--yes", LAB_ETCD).wait().succeeded()
    for node in ("cp1", "cp2"):
        lab.assert_runs(NEW, node)
        assert "emulated" not in json.dumps([lab.manifest(one, node) for one in COMPONENTS])
    assert (set(lab.kubelets().values()), lab.roll_status()["state"]) == ({NEW}, "done")
