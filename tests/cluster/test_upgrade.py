"""One upgrade of a control plane and a worker, and everything that must hold afterwards."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

import certificates
from bases import NEW, SINGLE
from certificates import LEAVES, Certificate
from driver import APPLY, MANIFESTS, STATE_DIR, Lab
from kubelab.layout import address
from kubelab.packages import trixie
from kubelab.probe import Report, probe
from kubelab.process import run, wait_for
from observe import SECTIONS, State, assert_same, audited_writes, cluster_state, nothing_changes
from oracle import Oracle

pytestmark = pytest.mark.quick


@dataclass(frozen=True)
class Upgrade:
    old_certificates: dict[str, Certificate]
    report: Report
    state: State


@pytest.fixture(scope="module")
def upgrade(kubeadm: Oracle, lab: Lab) -> Upgrade:
    lab.fresh(SINGLE)
    old_certificates = certificates.read_all(lab)
    assert lab.run_state() == "none"

    def apply() -> int:
        return lab.kubewinch("upgrade", "apply", f"v{NEW}", stdin="y\n").succeeded().status

    report = probe(lab, apply)
    lab.assert_runs(NEW)
    lab.kubewinch("upgrade", "node", node="w1").succeeded()
    lab.settle()
    return Upgrade(old_certificates, report, cluster_state(lab))


@pytest.mark.parametrize("section", SECTIONS)
def test_result_equals_kubeadms(kubeadm: Oracle, upgrade: Upgrade, section: str) -> None:
    assert kubeadm.state[section]
    assert_same(upgrade.state[section], kubeadm.state[section])


def test_no_acknowledged_write_is_lost(upgrade: Upgrade) -> None:
    assert upgrade.report.writes > 0
    assert upgrade.report.lost_writes == 0


@pytest.mark.parametrize("leaf", LEAVES)
def test_renewed_certificate_keeps_its_identity(lab: Lab, upgrade: Upgrade, leaf: str) -> None:
    old, new = upgrade.old_certificates[leaf], certificates.read(lab, leaf)
    assert new.identity == old.identity
    assert new.expiry > old.expiry
    assert abs(new.expiry - datetime.now(UTC) - timedelta(days=365)) < timedelta(hours=1)
    assert certificates.verifies(lab, leaf)


@pytest.mark.usefixtures("upgrade")
@pytest.mark.parametrize(
    ("leaf", "port"), [("apiserver.crt", 6443), ("etcd/server.crt", 2379), ("etcd/peer.crt", 2380)]
)
def test_renewed_certificate_is_served(lab: Lab, leaf: str, port: int) -> None:
    assert certificates.served(lab, f"{address('cp1')}:{port}") == certificates.read(lab, leaf)


@pytest.mark.usefixtures("upgrade")
def test_run_leaves_a_private_snapshot_that_etcd_can_restore(lab: Lab) -> None:
    [snapshot] = lab.snapshots()
    assert lab.path("cp1", STATE_DIR).stat().st_mode & 0o777 == 0o700
    restored = lab.state / "restored"
    run(trixie("etcdutl"), "snapshot", "restore", snapshot, f"--data-dir={restored}")
    assert b"/registry/configmaps/kube-system/" in (restored / "member/snap/db").read_bytes()


@pytest.mark.usefixtures("upgrade")
def test_run_is_done_and_has_cleaned_up(lab: Lab) -> None:
    assert lab.run_state() == "done"
    assert not lab.path("cp1", "/etc/kubernetes/tmp").exists()
    assert not lab.kubectl("get", "-n", "kube-system", "lease/kubewinch", "--ignore-not-found")


def assert_nothing_to_do(lab: Lab, node: str, *argv: str) -> None:
    with nothing_changes(lab), audited_writes(lab) as writes:
        assert "Nothing to change" in lab.kubewinch(*argv, node=node).succeeded().output
    assert [write for write in writes if "/leases" not in write] == []


@pytest.mark.usefixtures("upgrade")
@pytest.mark.parametrize(
    ("node", "argv"),
    [("cp1", APPLY), ("cp1", ("upgrade", "node")), ("w1", ("upgrade", "node"))],
    ids=["apply", "node-on-control-plane", "node-on-worker"],
)
def test_second_run_does_nothing(lab: Lab, node: str, argv: tuple[str, ...]) -> None:
    assert_nothing_to_do(lab, node, *argv)


@pytest.mark.usefixtures("upgrade")
def test_absent_empty_and_defaulted_values_are_no_change(lab: Lab) -> None:
    """kubernetes/kops#13320: an empty value against an absent one rolled every node."""
    config = lab.stored_config() | {"featureGates": {}, "scheduler": {"extraArgs": []}}
    config["apiServer"]["certSANs"] = None
    lab.store_config(config)

    pod, old = lab.manifest("kube-scheduler"), lab.containers("cp1", "kube-scheduler")
    pod["spec"] |= {"dnsPolicy": "ClusterFirst", "restartPolicy": "Always", "tolerations": []}
    pod["spec"]["containers"][0] |= {"env": [], "args": None, "imagePullPolicy": "IfNotPresent"}
    # The kubelet may treat this edit as a change, so restart the pod now, before the test's run.
    lab.path("cp1", f"{MANIFESTS}/kube-scheduler.yaml").unlink()
    wait_for("the scheduler to stop", lambda: not lab.containers("cp1", "kube-scheduler"))
    lab.write(f"{MANIFESTS}/kube-scheduler.yaml", pod)
    wait_for("a new scheduler", lambda: lab.containers("cp1", "kube-scheduler") - old)
    lab.settle()

    assert_nothing_to_do(lab, "cp1", *APPLY)
