"""Upgrades under conditions that have made real users' upgrades fail."""

import os
import re
import signal
import time

import certificates
from bases import NEW, OLD, THREE_BEHIND
from driver import APPLY, MANIFESTS, PKI, REFUSED, Lab
from faults import ban_kube_proxy
from kubelab.kubeadm import node_names
from kubelab.process import wait_for
from observe import nothing_changes

LINK = "../../../srv/kube-scheduler.yaml"


def test_refused_mirror_pods_no_default_route_and_a_linked_manifest(fresh: Lab) -> None:
    """Combines independent conditions, including a kubelet client certificate with no group."""
    fresh.on(
        "cp1",
        "sh",
        "-c",
        f"mv {MANIFESTS}/kube-scheduler.yaml /srv && ln -s {LINK} {MANIFESTS}",
    )
    fresh.edit_pod("kube-apiserver", lambda pod: pod["metadata"].pop("annotations"))
    fresh.settle()
    fresh.kubectl("label", "namespace/kube-system", "pod-security.kubernetes.io/enforce=baseline")
    # The lab's pod network runs over the default route, where a CNI plugin has routes of its own.
    fresh.on("cp1", "ip", "route", "add", "10.244.0.0/16", "via", "10.77.0.1")
    fresh.on("cp1", "ip", "route", "del", "default")
    client = f"{PKI}/apiserver-kubelet-client"
    subject = (
        "-subj",
        "/CN=kube-apiserver-kubelet-client",
        "-addext",
        "extendedKeyUsage=clientAuth",
    )
    signer = (
        "-CA",
        f"{PKI}/ca.crt",
        "-CAkey",
        f"{PKI}/ca.key",
        "-addext",
        "basicConstraints=CA:FALSE",
    )
    fresh.on(
        "cp1",
        "openssl",
        "req",
        "-x509",
        "-key",
        f"{client}.key",
        *subject,
        *signer,
        "-out",
        f"{client}.crt",
    )
    addresses = re.compile(r"--(advertise-address|etcd-servers)=")
    before = list(filter(addresses.match, fresh.container("kube-apiserver")["command"]))

    with nothing_changes(fresh):
        assert "[AddonPods]" in fresh.kubewinch(*APPLY).failed(REFUSED)
    result = fresh.kubewinch(*APPLY, "--skip-phases=addon/kube-proxy").succeeded()
    assert "[MirrorPods]" in result.stderr
    fresh.assert_runs(NEW)
    assert list(filter(addresses.match, fresh.container("kube-apiserver")["command"])) == before
    assert fresh.on("cp1", "readlink", f"{MANIFESTS}/kube-scheduler.yaml") == f"{LINK}\n"
    assert "ok" in fresh.kubectl(
        "get", "--raw", f"/api/v1/nodes/{node_names(fresh)[1]}/proxy/healthz"
    )


def test_policy_that_refuses_kube_proxys_pods_stops_an_upgrade_and_a_rollback(fresh: Lab) -> None:
    def refusal(*arguments: str) -> str:
        with nothing_changes(fresh):
            return fresh.kubewinch(*arguments).failed(REFUSED)

    refused = re.compile(r"\[AddonPods\] kube-proxy .*ValidatingAdmissionPolicy 'images'")
    ban_kube_proxy(fresh, NEW)
    assert refused.search(refusal(*APPLY))
    ban_kube_proxy(fresh, OLD)
    fresh.kubewinch(*APPLY).succeeded()
    fresh.kubectl("rollout", "status", "-n", "kube-system", "ds/kube-proxy", "--timeout=2m")
    fresh.settle()
    assert refused.search(refusal("upgrade", "rollback", "--yes", "--force"))


def test_upgrade_succeeds_with_slow_etcd_and_a_hung_load_balancer(fresh: Lab) -> None:
    old = fresh.containers("cp1", "kube-apiserver")
    balancer = int((fresh.state / "haproxy.pid").read_text())
    run = fresh.spawn("cp1", "kubewinch", *APPLY, "--etcd-upgrade=false")
    run.run_until(lambda: not old <= fresh.containers("cp1", "kube-apiserver"))
    os.kill(balancer, signal.SIGSTOP)
    try:
        for _ in range(5):
            fresh.on("cp1", "pkill", "-STOP", "-x", "etcd")
            time.sleep(4)
            fresh.on("cp1", "pkill", "-CONT", "-x", "etcd")
            time.sleep(1)
        # Every change is made by then. CoreDNS's new pods need the worker's kubelet, which needs
        # the balancer.
        run.run_until(lambda: run.printed("update DaemonSet kube-system/kube-proxy"))
    finally:
        os.kill(balancer, signal.SIGCONT)
    run.wait().succeeded()
    fresh.assert_runs(NEW)
    assert fresh.stored_config()["kubernetesVersion"] == f"v{NEW}"


def test_expiring_certificate_is_renewed_without_a_restart(fresh: Lab) -> None:
    certificates.expire(fresh, "etcd/server.crt", days=2)
    containers = fresh.containers("cp1")
    fresh.on("cp1", "openssl", "x509", "-in", f"{PKI}/etcd/server.crt", "-checkend", "3600")
    fresh.kubewinch("certs", "renew", "etcd-server").succeeded()
    fresh.on("cp1", "openssl", "x509", "-in", f"{PKI}/etcd/server.crt", "-checkend", "30000000")
    assert certificates.served(fresh, "127.0.0.1:2379") == certificates.read(
        fresh, "etcd/server.crt"
    )
    assert fresh.containers("cp1") == containers


def test_etcd_alarm_is_refused(fresh: Lab) -> None:
    fresh.edit_pod(
        "etcd",
        lambda pod: pod["spec"]["containers"][0]["command"].append("--quota-backend-bytes=1000"),
    )
    wait_for("an alarm", lambda: fresh.etcdctl("alarm", "list").get("alarms"))
    manifests = {path: path.read_text() for path in fresh.path("cp1", MANIFESTS).glob("*.yaml")}
    assert "NOSPACE" in fresh.kubewinch(*APPLY).failed(REFUSED)
    assert {path: path.read_text() for path in manifests} == manifests


def test_callers_and_writers_of_a_removed_api(lab: Lab) -> None:
    lab.share(THREE_BEHIND)
    lab.stop_sharing()
    lab.kubewinch("upgrade", "plan", "v1.32.3", "--strict").succeeded()
    level = {"type": "Limited", "limited": {"limitResponse": {"type": "Reject"}}}
    api = "flowcontrol.apiserver.k8s.io/v1beta3"
    lab.apply(
        {
            "apiVersion": api,
            "kind": "PriorityLevelConfiguration",
            "metadata": {"name": "batch"},
            "spec": level,
        }
    )
    with nothing_changes(lab):
        result = lab.kubewinch("upgrade", "apply", "v1.32.3", "--yes")
    assert f"{api} prioritylevelconfigurations, which a client has called on cp1" in result.failed(
        REFUSED
    )
    assert "through which batch (by kubectl" in result.stderr
