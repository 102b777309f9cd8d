"""Settings with which a control plane's pod would lose data, or would not be admitted."""

from bases import SUFFIX
from driver import APPLY, ETCD_TLS, MANIFESTS, REFUSED, Lab, daemon_set
from kubelab.layout import address
from observe import nothing_changes

IGNORE_ALL = "--ignore-preflight-errors=all"


def test_no_command_restarts_etcd_with_force_new_cluster_or_a_moved_log(fresh: Lab) -> None:
    with fresh.restoring("kubeadm-config"):
        config = fresh.stored_config()
        config["etcd"]["local"]["extraArgs"] = [{"name": "wal-dir", "value": "/var/lib/etcd/fast"}]
        fresh.store_config(config)
        with nothing_changes(fresh):
            assert "--wal-dir" in fresh.sync(IGNORE_ALL).failed(REFUSED, within=60)

    snapshot = "/root/snapshot.db"
    fresh.on("cp1", "etcdctl", *ETCD_TLS, "snapshot", "save", snapshot)
    # With the kubelet stopped, the running etcd stays as it is while its manifest has the flag.
    fresh.on("cp1", "systemctl", "stop", "kubelet")
    pod = fresh.manifest("etcd")
    pod["spec"]["containers"][0]["command"].append("--force-new-cluster")
    fresh.write(f"{MANIFESTS}/etcd.yaml", pod)
    etcd = fresh.containers("cp1", "etcd")
    restore = ("restore", str(fresh.path("cp1", snapshot)), "--yes", IGNORE_ALL)
    for result in (
        fresh.kubewinch(*APPLY, "--skip-phases=preflight"),
        fresh.sync("--all-nodes", "--reboot=always", IGNORE_ALL),
        fresh.cluster(*restore).wait(),
    ):
        assert "--force-new-cluster" in result.failed(REFUSED, within=60)
    assert fresh.containers("cp1", "etcd") == etcd


def test_daemon_set_that_holds_a_port_of_the_new_manifests_is_named(fresh: Lab) -> None:
    container = {
        "name": "relay",
        "image": "busybox:1",
        "args": ["sleep", "1d"],
        "ports": [{"containerPort": 10259, "hostIP": address("cp1")}],
    }
    pod = {
        "hostNetwork": True,
        "nodeSelector": {"kubernetes.io/hostname": f"cp1{SUFFIX}"},
        "tolerations": [{"operator": "Exists"}],
        "containers": [container],
    }
    fresh.apply(daemon_set("metrics-relay", pod))
    fresh.kubectl("rollout", "status", "daemonset/metrics-relay", "--timeout=2m")
    with nothing_changes(fresh):
        error = fresh.start_roll().wait().failed(REFUSED, within=60)
    assert "kube-scheduler declares host port 10259" in error
    assert "of DaemonSet metrics-relay" in error
