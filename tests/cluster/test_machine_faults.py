"""Upgrades and undos on machines in trouble: full disks, a stopped runtime, a hung systemd."""

import os
import signal
import time

from bases import NEW, OLD, SUFFIX
from driver import (
    APPLY,
    FAILED,
    KUBELET_CONFIG,
    MANIFESTS,
    NO_STAND_IN,
    REFUSED,
    STATE_DIR,
    Lab,
    Run,
)
from faults import SMALL_DISK, mount_small_disk, move_to_small_disk, seen_by, small_disk_kept_full
from kubelab.layout import released
from kubelab.probe import probe
from observe import nothing_changes
from roll_events import ROLL_LIMIT_S

API_SERVER = f"{MANIFESTS}/kube-apiserver.yaml"


def apply_until_the_swap(lab: Lab, *flags: str) -> Run:
    manifest, run = seen_by(lab, "cp1", API_SERVER), lab.spawn("cp1", "kubewinch", *APPLY, *flags)
    run.run_until(lambda: f":v{NEW}" in manifest.read_text())
    return run


def test_bad_release_is_undone_with_the_disk_of_the_manifests_and_journal_full(fresh: Lab) -> None:
    def upgrade() -> int:
        flags = (NO_STAND_IN, fresh.crashing_api_server(), "--backup-dir=/srv/backups")
        run = apply_until_the_swap(fresh, *flags)
        with small_disk_kept_full(fresh, "cp1"):
            result = run.wait()
            assert "Everything" in result.failed(FAILED, within=240)
            assert fresh.served_version() == f"v{OLD}"
            assert fresh.run_state() == "failed"
        return result.status

    mount_small_disk(fresh, "cp1", "16m")
    for folder in (MANIFESTS, STATE_DIR):
        move_to_small_disk(fresh, "cp1", folder)
    # The kubelet still watches the folder that the mount has hidden.
    fresh.on("cp1", "systemctl", "restart", "kubelet")
    fresh.settle()
    assert probe(fresh, upgrade).lost_writes == 0
    assert f":v{OLD}" in fresh.on("cp1", "cat", API_SERVER)
    assert fresh.running_tags("kube-apiserver") == [f"v{OLD}"]
    assert "reserve" not in fresh.on("cp1", "find", SMALL_DISK)


def test_swap_succeeds_with_containerd_stopped_for_three_seconds(fresh: Lab) -> None:
    def upgrade() -> int:
        run = apply_until_the_swap(fresh)
        fresh.on("cp1", "systemctl", "stop", "containerd")
        time.sleep(3)
        fresh.on("cp1", "systemctl", "start", "containerd")
        return run.wait().succeeded().status

    assert probe(fresh, upgrade).lost_writes == 0
    assert fresh.served_version() == f"v{NEW}"
    fresh.settle()
    fresh.assert_runs(NEW)


def test_kubelet_needs_room_and_one_that_panics_is_undone_with_its_disk_full(fresh: Lab) -> None:
    kubelet, filler = f"{SMALL_DISK}/kubelet", f"{SMALL_DISK}/filler"
    mount_small_disk(fresh, "w1", "800m")
    fresh.on("w1", "sh", "-ec", f"mv /usr/bin/kubelet {kubelet}; ln -s {kubelet} /usr/bin/kubelet")
    fresh.on("w1", "systemctl", "restart", "kubelet")
    fresh.on("w1", "sh", "-c", f"cat /dev/zero >{filler}; truncate -s -15M {filler}")
    fresh.settle()
    with nothing_changes(fresh, own_state=True):
        refusal = fresh.start_roll().wait()
    refusal.failed(REFUSED, within=90)
    assert "DiskSpace" in refusal.output
    assert SMALL_DISK in refusal.output

    # 1.34 locks this gate to true. The disk fills just before that kubelet starts.
    fresh.on("w1", "rm", filler)
    move_to_small_disk(fresh, "w1", STATE_DIR)
    config = fresh.path("w1", KUBELET_CONFIG).read_text() + "featureGates:\n  NodeSwap: false\n"
    fresh.write(KUBELET_CONFIG, config, "w1")
    fill = f"kubelet --version | grep -v 1.34 || cat /dev/zero >>{filler}"
    unit = f"[Service]\nExecStartPre=-/bin/sh -c '{fill}'\n"
    fresh.write("/etc/systemd/system/kubelet.service.d/fill.conf", unit, "w1")
    fresh.on("w1", "systemctl", "daemon-reload")

    def roll() -> int:
        result = fresh.start_roll("--ignore-preflight-errors=FeatureGates").wait()
        error = result.failed(FAILED, within=ROLL_LIMIT_S)
        assert "panic:" in error
        assert "NodeSwap" in error
        return result.status

    assert probe(fresh, roll).lost_writes == 0
    assert seen_by(fresh, "w1", filler).exists()
    assert OLD in fresh.on("w1", "kubelet", "--version")
    assert fresh.path("w1", KUBELET_CONFIG).read_text() == config
    fresh.settle()
    assert (fresh.kubelets()["w1"], fresh.marks()) == (OLD, {})
    assert fresh.run_state("w1") == "failed"


def test_hung_systemd_is_reported_in_half_a_minute(shared: Lab) -> None:
    systemd = shared.pid("cp1")
    with nothing_changes(shared, own_state=True):
        os.kill(systemd, signal.SIGSTOP)
        try:
            result = shared.kubewinch(*APPLY)
        finally:
            os.kill(systemd, signal.SIGCONT)
    result.failed(FAILED, REFUSED, within=30)
    assert "systemd does not answer" in result.output


def test_unusual_logins_work_or_are_named_and_a_rollback_says_what_runs(fresh: Lab) -> None:
    def refusal(*flags: str) -> str:
        return fresh.start_roll("--dry-run", *flags).wait().failed(FAILED, REFUSED, within=60)

    for node in fresh.nodes():
        add_user = "useradd -m -p '*' ops; cp -r /root/.ssh /home/ops; chown -R ops /home/ops"
        fresh.on(node, "sh", "-ec", add_user)
        fresh.write(
            "/etc/sudoers.d/ops", "Defaults requiretty\nops ALL=(ALL) NOPASSWD: ALL\n", node
        )
    assert "requiretty" in refusal("--ssh-user=ops")

    fresh.on("w1", "mount", "--mkdir", "-t", "tmpfs", "-o", "noexec", "tmpfs", STATE_DIR)
    error = refusal()
    assert "noexec" in error
    assert f"w1{SUFFIX}" in error
    fresh.on("w1", "umount", STATE_DIR)

    for node in fresh.nodes():
        fresh.write("/root/.bashrc", "printf 'Welcome, with no newline'\n", node)
    fresh.start_roll().wait().succeeded()
    assert fresh.kubelets() == {"cp1": NEW, "w1": NEW}

    fresh.on("w1", "cp", "--remove-destination", released(OLD, "kubelet"), "/usr/bin/kubelet")
    said = fresh.kubewinch("upgrade", "rollback", "--yes", node="w1").succeeded().stdout
    assert f"kubelet v{NEW} is running" in said
    assert "is back at" not in said
