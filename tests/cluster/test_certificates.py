"""Certificates that cannot be renewed, must not be renewed, or have expired."""

import certificates
from bases import NEW, OLD
from certificates import LEAVES
from driver import APPLY, FAILED, PKI, REFUSED, Lab
from kubelab.layout import address

EXPIRED = ("apiserver.crt", "apiserver-etcd-client.crt", "etcd/server.crt", "admin.conf")


def renewed_by(lab: Lab, *argv: str) -> set[str]:
    before = certificates.read_all(lab)
    lab.kubewinch(*argv).succeeded()
    return {leaf for leaf, now in certificates.read_all(lab).items() if now != before[leaf]}


def test_certificates_of_a_ca_without_its_key_are_not_renewed(fresh: Lab) -> None:
    fresh.path("cp1", f"{PKI}/ca.key").unlink()
    assert renewed_by(fresh, *APPLY) == {leaf for leaf, ca in LEAVES.items() if ca != "ca"}
    fresh.assert_runs(NEW)
    assert "--cluster-signing-key-file=" in fresh.container("kube-controller-manager")["command"]


def test_renewal_and_the_etcd_upgrade_can_be_switched_off(fresh: Lab) -> None:
    etcd = fresh.containers("cp1", "etcd")
    flags = ("--certificate-renewal=false", "--etcd-upgrade=false")
    assert renewed_by(fresh, *APPLY, *flags) == set()
    fresh.assert_runs(NEW)
    assert fresh.containers("cp1", "etcd") == etcd


def test_expired_certificates_are_diagnosed_and_repaired_without_the_api(fresh: Lab) -> None:
    for leaf in (*EXPIRED, "scheduler.conf"):
        certificates.expire(fresh, leaf)
    # Reboot, because established connections keep working after their certificates expire.
    fresh.halt("cp1")
    fresh.boot("cp1")

    error = fresh.kubewinch(*APPLY).failed(FAILED, REFUSED, within=30)
    assert "expired" in error
    assert "certs renew" in error
    table = fresh.kubewinch("certs", "check-expiration").stdout.lower().splitlines()
    expired = "\n".join(line for line in table if "expired" in line)
    assert "apiserver-etcd-client" in expired
    assert "scheduler.conf" in expired
    assert "front-proxy-client" not in expired

    assert renewed_by(fresh, "certs", "renew") >= {*EXPIRED, "scheduler.conf"}
    assert all(certificates.verifies(fresh, leaf) for leaf in LEAVES)
    fresh.settle()
    fresh.assert_runs(OLD)
    served = certificates.served(fresh, f"{address('cp1')}:6443")
    assert served == certificates.read(fresh, "apiserver.crt")
    fresh.kubewinch(*APPLY).succeeded()
    fresh.assert_runs(NEW)
