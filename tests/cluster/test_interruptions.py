"""After any interruption, the API recovers by itself and the same command finishes the upgrade."""

import random
import signal
import time
from collections.abc import Callable

import pytest

from bases import NEW
from driver import APPLY, MANIFESTS, PKI, REFUSED, STATE_DIR, Lab, Run
from kubelab.process import wait_for
from observe import assert_same, cluster_state
from oracle import Oracle

API_SERVER = f"{MANIFESTS}/kube-apiserver.yaml"
# The stages of a run, in order: the files that change in each, and the most seconds that the stage
# continues after such a change.
PREPARING = ([f"{STATE_DIR}/journal.json", f"{STATE_DIR}/backups", f"{PKI}/apiserver.crt"], 0.3)
SWAPPING = ([f"{MANIFESTS}/etcd.yaml", API_SERVER], 3.5)
CONTROLLERS = ([f"{MANIFESTS}/kube-{one}.yaml" for one in ("controller-manager", "scheduler")], 1.0)
FINISHING = ([f"{STATE_DIR}/records/kube-scheduler.json"], 0.04)


def change_of(lab: Lab, path: str) -> Callable[[], bool]:
    """Returns a function that tells whether the file has been written since this call."""

    def stamp() -> int | None:
        file = lab.path("cp1", path)
        return file.stat().st_mtime_ns if file.exists() else None

    first = stamp()
    return lambda: stamp() != first


def apply_until(lab: Lab, happened: Callable[[], bool], delay: float = 0) -> Run:
    run = lab.spawn("cp1", "kubewinch", *APPLY)
    run.run_until(happened)
    time.sleep(delay)
    return run


def wait_until_serving(lab: Lab, seconds: float = 240) -> None:
    """Waits until the API server version in the manifest, not the old one, accepts writes."""

    def serving() -> bool:
        current = lab.served_version() == lab.manifest_tag("kube-apiserver")
        note = ("annotate", "namespace/default", f"written={time.time()}", "--overwrite")
        return current and bool(lab.kubectl(*note, "--request-timeout=5s"))

    wait_for("a serving API", serving, seconds)


def finish(lab: Lab, kubeadm: Oracle) -> None:
    lab.kubewinch(*APPLY).succeeded()
    lab.assert_runs(NEW)
    assert lab.run_state() == "done"
    lab.kubewinch("upgrade", "node", node="w1").succeeded()
    lab.settle()
    assert_same(cluster_state(lab), kubeadm.state)


def draw(
    lab: Lab, seed: str, *stages: tuple[list[str], float]
) -> list[tuple[Callable[[], bool], float]]:
    """Picks a random moment in each stage: a file to watch, and a delay after it changes."""
    dice = random.Random(seed)
    moments = [(dice.choice(paths), dice.uniform(0, longest)) for paths, longest in stages]
    print("moments:", moments)
    return [(change_of(lab, path), delay) for path, delay in moments]


@pytest.mark.parametrize("seed", range(5))
def test_sigkill_in_every_stage(kubeadm: Oracle, fresh: Lab, seed: int) -> None:
    for moment in draw(fresh, f"kill {seed}", PREPARING, SWAPPING, CONTROLLERS, FINISHING):
        run = apply_until(fresh, *moment)
        run.send(signal.SIGKILL)
        assert run.wait().status == 128 + signal.SIGKILL
        assert fresh.run_state() == "interrupted"
        wait_until_serving(fresh)
    finish(fresh, kubeadm)


@pytest.mark.parametrize("seed", range(3))
def test_power_cut_while_pods_are_swapped(kubeadm: Oracle, fresh: Lab, seed: int) -> None:
    for moment in draw(fresh, f"halt {seed}", SWAPPING, CONTROLLERS):
        run = apply_until(fresh, *moment)
        fresh.halt("cp1")
        assert run.wait().status != 0
        fresh.boot("cp1")
        assert fresh.run_state() == "interrupted"
        wait_until_serving(fresh)
    finish(fresh, kubeadm)


def test_ctrl_c_stops_at_a_safe_point(kubeadm: Oracle, fresh: Lab) -> None:
    run = apply_until(fresh, change_of(fresh, API_SERVER))
    run.send(signal.SIGINT)
    result = run.wait()
    assert result.status != 0
    assert "hint: " in result.stderr
    wait_until_serving(fresh, 5)
    assert fresh.run_state() == "interrupted"
    finish(fresh, kubeadm)


def test_sighup_does_not_stop_a_swap(kubeadm: Oracle, fresh: Lab) -> None:
    run = apply_until(fresh, change_of(fresh, API_SERVER))
    run.send(signal.SIGHUP)
    run.wait()
    assert fresh.served_version() == f"v{NEW}"
    finish(fresh, kubeadm)


def test_closed_pipe_does_not_stop_a_swap(kubeadm: Oracle, fresh: Lab) -> None:
    reader = f"until grep -q v{NEW} {API_SERVER}; do sleep 0.05; done"
    pipeline = f"kubewinch {' '.join(APPLY)} 2>&1 | timeout 120 sh -c '{reader}'"
    fresh.spawn("cp1", "sh", "-c", pipeline).wait().succeeded()
    assert fresh.served_version() == f"v{NEW}"
    finish(fresh, kubeadm)


def test_concurrent_second_run_is_refused(fresh: Lab) -> None:
    first = apply_until(fresh, change_of(fresh, API_SERVER))
    holder = fresh.on("cp1", "pidof", "kubewinch").strip()
    second = fresh.kubewinch(*APPLY)
    state = fresh.run_state()
    first.wait().succeeded()
    assert holder in second.failed(REFUSED)
    assert state == "running"
    fresh.assert_runs(NEW)
