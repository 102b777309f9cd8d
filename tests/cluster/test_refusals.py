"""Bad input and unsafe conditions fail within seconds, with a cause, a hint and no change."""

import pytest

from bases import SUFFIX
from driver import APPLY, FAILED, INVALID, REFUSED, Lab
from observe import nothing_changes

pytestmark = pytest.mark.quick
SECRET = "abcdef.0123456789abcdef"


def refused(lab: Lab, statuses: tuple[int, ...], *argv: str) -> str:
    with nothing_changes(lab):
        result = lab.kubewinch(*argv)
    assert SECRET not in result.output
    return result.failed(*statuses)


def test_unreachable_api(shared: Lab) -> None:
    kubeconfig = shared.read_yaml("/etc/kubernetes/admin.conf")
    kubeconfig["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:6444"
    path = shared.write("/root/unreachable.conf", kubeconfig)
    assert "127.0.0.1:6444" in refused(shared, (FAILED, REFUSED), *APPLY, "--kubeconfig", path)


def test_malformed_kubeconfig(shared: Lab) -> None:
    path = shared.write("/root/malformed.conf", f"users:\n- user:\n    token: [{SECRET}\n")
    assert path in refused(shared, (FAILED, INVALID), *APPLY, "--kubeconfig", path)


@pytest.mark.parametrize("name", ["kubeadm-config", "kubelet-config"])
def test_missing_configmap(shared: Lab, name: str) -> None:
    with shared.restoring(name):
        shared.kubectl("delete", "-n", "kube-system", f"cm/{name}")
        assert name in refused(shared, (INVALID,), *APPLY)


@pytest.mark.parametrize(
    ("name", "key"), [("kubeadm-config", "ClusterConfiguration"), ("kubelet-config", "kubelet")]
)
def test_malformed_configmap(shared: Lab, name: str, key: str) -> None:
    with shared.restoring(name):
        shared.set_data(name, {key: f"token: [{SECRET}\n"})
        assert name in refused(shared, (INVALID,), *APPLY)


@pytest.mark.parametrize("flag", ["--config", "--patches"])
def test_missing_path(shared: Lab, flag: str) -> None:
    assert "/root/absent" in refused(shared, (INVALID,), *APPLY, flag, "/root/absent")


@pytest.mark.parametrize(
    "body",
    [f"bootstrapTokens:\n- token: [{SECRET}\n", f"nodeRegistration: {SECRET}\n"],
    ids=["syntax", "type"],
)
def test_malformed_config_file(shared: Lab, body: str) -> None:
    header = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n"
    path = shared.write("/root/malformed.yaml", header + body)
    assert path in refused(shared, (INVALID,), *APPLY, "--config", path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("kube-apiserver.yaml", f"metadata:\n  annotations:\n    token: [{SECRET}\n"),
        ("kube-scheduler+json.yaml", f"- {{op: replace, path: /spec/absent/x, value: {SECRET}}}\n"),
        ("etcd+unknown.yaml", "metadata: {}\n"),
    ],
    ids=["syntax", "does-not-apply", "unknown-type"],
)
def test_malformed_patch(shared: Lab, name: str, text: str) -> None:
    folder = f"/root/malformed-{name.split('.')[0]}"
    shared.write(f"{folder}/{name}", text)
    assert name in refused(shared, (INVALID,), *APPLY, "--patches", folder)


def test_cluster_configuration_that_differs_from_the_stored_one(shared: Lab) -> None:
    scheduler = {"extraArgs": [{"name": "kube-api-burst", "value": "77"}]}
    path = shared.write("/root/differs.yaml", shared.stored_config() | {"scheduler": scheduler})
    error = refused(shared, (INVALID,), *APPLY, "--config", path)
    assert "kube-api-burst" in error
    assert "--reconfigure" in error


def test_skipped_minor(shared: Lab) -> None:
    assert "1.34" in refused(shared, (REFUSED,), "upgrade", "apply", "v1.35.0", "--yes")


def test_unknown_minor(shared: Lab) -> None:
    assert "1.99" in refused(shared, (FAILED, REFUSED), "upgrade", "apply", "v1.99.0", "--yes")


def test_image_that_cannot_be_pulled(shared: Lab) -> None:
    with nothing_changes(shared):
        result = shared.kubewinch("upgrade", "apply", "v1.34.99", "--yes")
    # The images that do exist are pulled meanwhile.
    assert ":v1.34.99" in result.failed(REFUSED, within=45)


def test_without_root(shared: Lab) -> None:
    nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    with nothing_changes(shared):
        result = shared.spawn("cp1", *nobody, "kubewinch", *APPLY).wait()
    assert "root" in result.failed(REFUSED)


def test_disk_too_full_for_the_snapshot(shared: Lab) -> None:
    shared.on("cp1", "mount", "--mkdir", "-t", "tmpfs", "-o", "size=256k", "tmpfs", "/run/small")
    try:
        assert "/run/small" in refused(shared, (REFUSED,), *APPLY, "--backup-dir=/run/small")
    finally:
        shared.on("cp1", "umount", "/run/small")


def test_node_that_is_gone(shared: Lab) -> None:
    """kubernetes/kubeadm#1801: kubeadm polled a NotFound for ever."""
    shared.stop_sharing()
    for node, argv in (("w1", ("upgrade", "node")), ("cp1", APPLY)):
        shared.kubectl("delete", "node", node + SUFFIX)
        error = shared.kubewinch(*argv, "--dry-run", node=node).failed(FAILED, REFUSED, within=3)
        for expected in (node + SUFFIX, "kubelet", "host name"):
            assert expected in error
