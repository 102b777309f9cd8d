"""Three control planes with stacked etcd, behind a load balancer."""

import re
import signal
from dataclasses import dataclass, field

import pytest

from bases import HA, NEW, OLD
from driver import APPLY, FAILED, MANIFESTS, REFUSED, Lab
from interruptions import API_SERVER, apply_until, change_of
from kubelab.kubeadm import LAB_ETCD
from kubelab.probe import Report, probe
from kubelab.process import wait_for
from observe import nothing_changes

pytestmark = pytest.mark.alone
NODE = ("upgrade", "node", LAB_ETCD)
CONTROLLERS = ("kube-controller-manager", "kube-scheduler")


@dataclass
class Roll:
    initial_cluster_flags: dict[str, list[str]]
    addons: list[dict[str, str]] = field(default_factory=list)
    """The add-ons' image tags before the first run, and after each run."""
    report: Report = field(init=False)


def initial_cluster_flags(lab: Lab) -> dict[str, list[str]]:
    commands = {node: lab.container("etcd", node)["command"] for node in ("cp2", "cp3")}
    return {n: [w for w in words if "--initial-cluster" in w] for n, words in commands.items()}


def is_balanced_to(lab: Lab, node: str) -> bool:
    log = (lab.state / "haproxy.log").read_text()
    return re.findall(rf"Server api/{node} is (UP|DOWN)", log)[-1:] != ["DOWN"]


@pytest.fixture(scope="module")
def roll(lab: Lab) -> Roll:
    lab.fresh(HA)
    seen = Roll(initial_cluster_flags(lab), [lab.addon_tags()])

    def upgrade() -> int:
        for node, argv in (("cp1", (*APPLY, LAB_ETCD)), ("cp2", NODE), ("cp3", NODE)):
            lab.kubewinch(*argv, node=node).succeeded()
            seen.addons.append(lab.addon_tags())
        return 0

    seen.report = probe(lab, upgrade)
    return seen


@pytest.mark.usefixtures("roll")
def test_every_control_plane_is_upgraded(lab: Lab) -> None:
    for node in lab.control_planes():
        lab.assert_runs(NEW, node)
        assert lab.running_tags("etcd", node) == ["3.6.5-0"]
    health = lab.etcdctl("endpoint", "health", "--cluster")
    assert [member["health"] for member in health] == [True] * 3


def test_addons_are_upgraded_once_after_the_last_control_plane(lab: Lab, roll: Roll) -> None:
    old = {"coredns": "v1.12.0", "kube-proxy": f"v{OLD}"}
    assert roll.addons == [old, old, old, {"coredns": "v1.12.1", "kube-proxy": f"v{NEW}"}]
    assert lab.get("ds/kube-proxy")["metadata"]["generation"] == 2


def test_joined_members_keep_their_initial_cluster(lab: Lab, roll: Roll) -> None:
    assert "--initial-cluster-state=existing" in roll.initial_cluster_flags["cp3"]
    assert initial_cluster_flags(lab) == roll.initial_cluster_flags


def test_no_write_is_lost(roll: Roll) -> None:
    assert roll.report.lost_writes == 0


def test_no_write_waits_more_than_two_seconds(roll: Roll) -> None:
    assert roll.report.longest_write_s <= 2


def test_degraded_etcd_is_refused_naming_the_node(lab: Lab) -> None:
    lab.fresh(HA)
    lab.path("cp3", f"{MANIFESTS}/etcd.yaml").unlink()
    wait_for("cp3's etcd to stop", lambda: not lab.containers("cp3", "etcd"))
    # Until the load balancer drops cp3, the test's own requests can reach its API server and hang.
    wait_for("the load balancer to drop cp3", lambda: not is_balanced_to(lab, "cp3"))
    # cp3 is left out because its own components now fail and restart.
    with nothing_changes(lab, nodes=["cp1", "cp2"]):
        result = lab.kubewinch(*APPLY, LAB_ETCD)
    assert "cp3" in result.failed(REFUSED, within=15)


def test_run_on_another_control_plane_is_refused_naming_the_holder(lab: Lab) -> None:
    lab.fresh(HA)
    first = lab.spawn("cp1", "kubewinch", *APPLY, LAB_ETCD)
    first.run_until(lambda: bool(lab.snapshots()))
    second = lab.kubewinch(*APPLY, LAB_ETCD, node="cp2")
    first.wait().succeeded()
    assert "cp1" in second.failed(REFUSED)
    lab.assert_runs(OLD, "cp2")


def test_controllers_that_stop_with_the_api_server_return_after_a_failure_or_a_kill(
    lab: Lab,
) -> None:
    lab.fresh(HA)
    manifests = [lab.path("cp1", f"{MANIFESTS}/{name}.yaml") for name in CONTROLLERS]
    before = [path.read_text() for path in manifests]
    lab.kubewinch(*APPLY, LAB_ETCD, lab.crashing_api_server()).failed(FAILED, within=180)
    assert [path.read_text() for path in manifests] == before
    lab.assert_is_back_at(OLD)
    lab.settle()

    def running() -> list[list[str]]:
        return [lab.running_tags(name) for name in CONTROLLERS]

    run = apply_until(lab, change_of(lab, API_SERVER), 0, LAB_ETCD)
    run.send(signal.SIGKILL)
    run.wait()
    wait_for("the controllers to stop", lambda: running() == [[], []])
    wait_for("the old controllers to return", lambda: running() == [[f"v{OLD}"]] * 2)
    lab.kubewinch(*APPLY, LAB_ETCD).succeeded()
    lab.assert_runs(NEW)
