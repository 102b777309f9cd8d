"""The stand-in on cgroup v2, on the way from 1.34 to 1.35. It needs LAB_PARTS."""

import json
import random
import subprocess
import time
from collections.abc import Iterator
from functools import partial

import pytest

from bases import V1_35, VM_AT_1_34
from driver import MANIFESTS, Lab
from interruptions import CONTROLLERS, STARTING, SWAPPING
from kubelab.probe import probe
from kubelab.process import wait_for
from kubelab.vm import NODE, START_LIMIT_S, VirtualMachine
from kubelab.workstation import roll_flags
from observe import wait_until_no_stand_in_is_left

pytestmark = pytest.mark.vm
APPLY = ("kubewinch", "upgrade", "apply", f"v{V1_35}", "--yes")


@pytest.fixture
def vm(lab: Lab) -> Iterator[VirtualMachine]:
    with lab.virtual_machine(VM_AT_1_34) as machine:
        assert machine.on(NODE, "stat", "-fc%T", "/sys/fs/cgroup").strip() == "cgroup2fs"
        yield machine


def served_version(vm: VirtualMachine) -> str:
    return str(json.loads(vm.kubectl("get", "--raw", "/version"))["gitVersion"])


def test_roll_uses_a_stand_in(vm: VirtualMachine, lab: Lab) -> None:
    flags = ("--yes", f"--node-binary={lab.binary}", *roll_flags(vm))
    argv = vm.net_argv(lab.binary, "upgrade", "cluster", f"v{V1_35}", *flags)
    report = probe(vm, partial(subprocess.call, argv, timeout=1800))
    log = vm.on(NODE, "journalctl", "--unit=kubewinch-roll")
    print(report, log)
    assert (report.status, report.lost_writes) == (0, 0)
    assert ("start a stand-in" in log, "no stand-in" in log) == (True, False)
    assert (served_version(vm), vm.kubelets()) == (f"v{V1_35}", {NODE: V1_35})
    wait_until_no_stand_in_is_left(vm)


def interrupt(vm: VirtualMachine, fault: str, path: str, delay: float) -> None:
    """Kills an upgrade, or cuts the power, this long after it has written the file."""
    script = f"""
        stamp() {{ stat -c %y {path} 2>&1; }}
        first=$(stamp)
        "$@" >>/root/upgrade.log 2>&1 &
        while [ "$(stamp)" = "$first" ]; do kill -0 $! || exit; sleep 0.2; done
        sleep {delay:.2f}
        {"kill -KILL $!" if fault == "kill" else "kill -0 $!"}"""
    vm.on(NODE, "timeout", START_LIMIT_S, "sh", "-c", script, "sh", *APPLY)
    if fault == "halt":
        vm.halt(NODE)
        vm.boot(NODE)


@pytest.mark.parametrize("fault", ["kill", "halt"])
def test_node_recovers_unaided_and_nothing_stays(vm: VirtualMachine, fault: str) -> None:
    def is_serving() -> bool:
        manifest = vm.on(NODE, "cat", f"{MANIFESTS}/kube-apiserver.yaml")
        note = ("annotate", "namespace/default", f"written={time.time()}", "--overwrite")
        return served_version(vm) in manifest and bool(vm.kubectl(*note, "--request-timeout=20s"))

    # The probe is not used, because its TLS handshakes would take most of the guest's CPU.
    dice = random.Random(fault)
    written: list[str] = []
    for paths, longest in (STARTING, SWAPPING, CONTROLLERS):
        written.append(f"configmap/before-fault-{len(written)}")
        vm.kubectl("create", *written[-1].split("/"))
        moment = dice.choice(paths), dice.uniform(0, longest * vm.slowness)
        print("moment:", moment)
        interrupt(vm, fault, *moment)
        wait_for("a serving API", is_serving, START_LIMIT_S)
        wait_until_no_stand_in_is_left(vm)
    print(vm.on(NODE, "cat", "/root/upgrade.log"), vm.on(NODE, *APPLY))
    assert vm.kubectl("get", *written, "-o", "name").split() == written
    assert served_version(vm) == f"v{V1_35}"
    wait_until_no_stand_in_is_left(vm)
