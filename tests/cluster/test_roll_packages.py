"""`upgrade cluster` on a node with pinned deb or rpm packages, and one repository per minor."""

import pytest

from bases import NEW, OLD
from driver import FAILED, REFUSED, Lab
from kubelab.layout import minor
from kubelab.process import run
from package_managers import Apt, Dnf, Dnf5, Zypper, serve_repositories, url_of


@pytest.mark.parametrize(
    "manager", [Apt(), Dnf(), Dnf5(), Zypper()], ids=lambda m: type(m).__name__
)
def test_packages_are_staged_rolled_back_and_upgraded(fresh: Lab, manager: Apt | Dnf) -> None:
    def assert_at(version: str) -> None:
        manager.assert_holds(fresh, version)
        assert f"/v1.{minor(version)}/" in fresh.path("w1", manager.sources).read_text()
        assert version in fresh.on("w1", "kubelet", "--version")

    serve_repositories(fresh)
    manager.set_up(fresh)
    assert f"packages of v{NEW}" in fresh.start_roll().wait().failed(REFUSED, within=120)
    fresh.assert_runs(OLD)
    assert_at(OLD)

    manager.publish(fresh, NEW)
    if isinstance(manager, Apt):
        with fresh.temporarily(manager.keyring, manager.expired_key, "w1"):
            assert "key has expired" in fresh.start_roll().wait().failed(REFUSED, within=120)

    guard = fresh.refuse_new_kubelet("w1")
    error = fresh.start_roll().wait().failed(FAILED, within=420)
    assert "not on my node" in error
    assert "put over" not in error
    assert_at(OLD)

    fresh.path("w1", guard).unlink()
    fresh.on("w1", "systemctl", "daemon-reload")
    fresh.start_roll().wait().succeeded()
    assert fresh.kubelets()["w1"] == NEW
    assert_at(NEW)

    run("rm", "-r", fresh.state / "repositories")
    fresh.cluster("rollback", "--yes", "--force").wait().succeeded()
    assert_at(OLD)


def test_sync_puts_back_a_kubelet_package_that_the_hook_has_moved(fresh: Lab) -> None:
    apt = Apt()
    serve_repositories(fresh)
    apt.set_up(fresh)
    apt.publish(fresh, NEW)
    url = f"{url_of(NEW)}kubelet-{NEW}.deb"
    move = f"curl -fsSo /tmp/k.deb {url} && dpkg -i /tmp/k.deb && apt-mark hold kubelet"
    hooks = fresh.hooks(on_node=f"{move} && systemctl restart kubelet")
    only_w1 = "--node-selector=!node-role.kubernetes.io/control-plane"
    fresh.sync(hooks, "--all-nodes", only_w1).succeeded()
    apt.assert_holds(fresh, OLD)
    assert (fresh.kubelets()["w1"], fresh.marks()) == (OLD, {})
