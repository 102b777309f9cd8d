"""A control plane with its own kernel: cgroup v2, a reboot, and power cuts that drop writes."""

import json
import subprocess
from collections.abc import Iterator
from functools import partial

import pytest

from bases import NEW, OLD
from driver import APPLY, COMPONENTS, MANIFESTS, Lab
from kubelab.base import VIRTUAL_MACHINE
from kubelab.probe import probe
from kubelab.vm import NODE, VirtualMachine
from kubelab.workstation import roll_flags

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def vm(lab: Lab) -> Iterator[VirtualMachine]:
    """Each test needs it at the old version, so the one that ends at the new version is last."""
    with lab.virtual_machine(VIRTUAL_MACHINE) as machine:
        yield machine


def kubewinch(vm: VirtualMachine, *argv: str) -> int:
    print(vm.on(NODE, "sh", "-c", 'exec kubewinch "$@" 2>&1', "sh", *argv))
    return 0


def assert_runs(vm: VirtualMachine, version: str) -> None:
    for component in COMPONENTS:
        process = vm.on(NODE, "pgrep", "-f", f"^{component} ").strip()
        assert f"v{version}" in vm.on(NODE, f"/proc/{process}/exe", "--version")
        assert "0::/kubepods.slice/" in vm.on(NODE, "cat", f"/proc/{process}/cgroup")
    assert json.loads(vm.kubectl("get", "--raw", "/version"))["gitVersion"] == f"v{version}"


def test_upgrade_and_rollback_on_cgroup_v2(vm: VirtualMachine) -> None:
    for argv, version in ((APPLY, NEW), (("upgrade", "rollback", "--yes", "--force"), OLD)):
        report = probe(vm, partial(kubewinch, vm, *argv))
        print(report)
        assert (report.writes > 0, report.lost_writes) == (True, 0)
        assert_runs(vm, version)


def test_lone_control_plane_reboots_inside_its_drain(vm: VirtualMachine, lab: Lab) -> None:
    def boot_id() -> str:
        return vm.on(NODE, "cat", "/proc/sys/kernel/random/boot_id")

    flags = ("--yes", "--all-nodes", "--reboot=always", f"--node-binary={lab.binary}")
    argv = vm.net_argv(lab.binary, "cluster", "sync", *roll_flags(vm), *flags)
    before, report = boot_id(), probe(vm, partial(subprocess.call, argv, timeout=1800))
    print(report)
    assert (report.status, report.lost_writes, boot_id() != before) == (0, 0, True)
    assert_runs(vm, OLD)


def test_same_command_finishes_after_three_power_cuts(vm: VirtualMachine) -> None:
    def cut_power_once_replaced(component: str, tag: str) -> None:
        is_replaced = f"grep -q image:.*:{tag} {MANIFESTS}/{component}.yaml"
        vm.on(NODE, "sh", "-c", f"! {is_replaced}")
        argv = vm.exec_argv(NODE, "kubewinch", *APPLY)
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as command:
            try:
                wait = f"until {is_replaced}; do sleep 0.2; done; echo lost >/root/{component}"
                vm.on(NODE, "timeout", 900, "sh", "-c", wait)
                assert command.poll() is None
                vm.halt(NODE)
            finally:
                command.kill()
        vm.boot(NODE)
        # This proves that the cut dropped what had not been synced.
        vm.on(NODE, "test", "!", "-s", f"/root/{component}")

    def upgrade() -> int:
        cut_power_once_replaced("kube-apiserver", f"v{NEW}")
        cut_power_once_replaced("etcd", "3.6")
        cut_power_once_replaced("kube-controller-manager", f"v{NEW}")
        return kubewinch(vm, *APPLY)

    report = probe(vm, upgrade)
    print(report)
    assert (report.writes > 0, report.lost_writes) == (True, 0)
    assert_runs(vm, NEW)
