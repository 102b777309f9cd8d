"""Picks moments at which to interrupt an upgrade, and checks what follows."""

import random
import time
from collections.abc import Callable

from bases import NEW
from driver import APPLY, MANIFESTS, PKI, STATE_DIR, Lab, Run
from kubelab.process import wait_for
from observe import assert_same, cluster_state
from oracle import Oracle

API_SERVER = f"{MANIFESTS}/kube-apiserver.yaml"
# The stages of a run, in order: the files that change in each, and the most seconds that the stage
# continues after such a change.
PREPARING = ([f"{STATE_DIR}/journal.json", f"{STATE_DIR}/backups", f"{PKI}/apiserver.crt"], 0.3)
STARTING = ([f"{MANIFESTS}/kube-apiserver-stand-in.yaml"], 3.0)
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


def apply_until(lab: Lab, happened: Callable[[], bool], delay: float = 0, *flags: str) -> Run:
    run = lab.spawn("cp1", "kubewinch", *APPLY, *flags)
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
