"""External etcd is checked and never changed."""

from bases import ETCD_CLIENT_PORTS, EXTERNAL_ETCD, NEW
from driver import APPLY, FAILED, MANIFESTS, PKI, Lab


def test_upgrade_with_one_endpoint_down_leaves_etcd_alone(lab: Lab) -> None:
    def etcd() -> tuple[str, dict[str, bytes]]:
        files = lab.path("cp1", "/etc/etcd").rglob("*.*")
        process = lab.on("cp1", "systemctl", "show", "--property=MainPID", "etcd")
        return process, {str(path): path.read_bytes() for path in files}

    lab.fresh(EXTERNAL_ETCD)
    lab.write(ETCD_CLIENT_PORTS, "ETCD_LISTEN_CLIENT_URLS=https://0.0.0.0:2379\n")
    # Killed, since a graceful stop would wait for the API server's watches.
    lab.on("cp1", "systemctl", "kill", "--signal=KILL", "etcd")
    lab.on("cp1", "systemctl", "restart", "etcd")
    lab.settle()
    before = etcd()

    lab.kubewinch("upgrade", "plan", f"v{NEW}").succeeded()
    lab.kubewinch(*APPLY).succeeded()
    lab.assert_runs(NEW)
    assert etcd() == before
    assert not lab.path("cp1", f"{MANIFESTS}/etcd.yaml").exists()
    assert not lab.path("cp1", f"{PKI}/etcd").exists()

    error = lab.start_roll("--reboot=always").wait().failed(FAILED, within=300)
    assert "it was not rebooted: [EtcdQuorum]" in error
    assert etcd() == before
