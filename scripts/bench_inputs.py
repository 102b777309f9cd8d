"""The benchmarks on large inputs: many Helm releases, and long patches."""

import base64
import gzip
import json
import random
import tempfile
from pathlib import Path
from statistics import median

from bench_scale import on_control_plane, timed
from kubelab import crowd
from kubelab.cluster import Cluster
from kubelab.process import LabError

RELEASES = (60, 600)
RELEASE_BYTES = 300 << 10
CULPRIT = 37
PATCH_ENTRIES = (10, 100, 1000, 10_000)


def helm_release(index: int) -> dict[str, object]:
    """A release as Helm stores it. Its chart is random, so that gzip cannot shrink it."""
    version = "v1beta1" if index == CULPRIT else "v1"
    manifest = (
        f"apiVersion: admissionregistration.k8s.io/{version}\nkind: ValidatingAdmissionPolicy\n"
    )
    chart = base64.b64encode(random.Random(index).randbytes(RELEASE_BYTES * 3 // 4)).decode()
    packed = gzip.compress(json.dumps({"chart": chart, "manifest": manifest}).encode())
    labels = {"owner": "helm", "status": "deployed", "name": f"app{index}"}
    return {
        "metadata": {"name": f"sh.helm.release.v1.app{index}.v1", "labels": labels},
        "type": "helm.sh/release.v1",
        "stringData": {"release": base64.b64encode(packed).decode()},
    }


def helm(cluster: Cluster, binary: Path, new: str, logs: Path) -> None:
    def store(client: crowd.Client, index: int) -> None:
        client.send("POST", "/api/v1/namespaces/default/secrets", helm_release(index))

    cluster.install(binary, "kubewinch")
    argv = [*on_control_plane(cluster), "/lab/bin/kubewinch", "upgrade", "plan", f"v{new}"]
    print("| Helm releases | Time | Peak memory |\n|---|---|---|")
    for present, size in zip((0, *RELEASES), RELEASES, strict=False):
        crowd.for_each(cluster, range(present, size), store)
        usage = timed(argv, logs / f"helm-{size}.log")
        if f"default/app{CULPRIT}" not in usage.output:
            raise LabError("the plan does not name the one release with a removed API")
        print(f"| {size} | {usage.seconds:.1f} s | {usage.mebibytes:.0f} MiB |", flush=True)


def patches(binary: Path, new: str, runs: int, logs: Path) -> None:
    print("\n| Entries in a patch | Time | Ratio to the row above |\n|---|---|---|")
    previous = None
    for size in PATCH_ENTRIES:
        env = [{"name": f"E{index}", "value": "x"} for index in range(size)]
        patch = {"spec": {"containers": [{"name": "kube-scheduler", "env": env}]}}
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "kube-scheduler.json").write_text(json.dumps(patch))
            flags = ("--from=testdata/capture", f"--patches={folder}")
            argv = [str(binary), "upgrade", "diff", f"v{new}", *flags]
            seconds = median(timed(argv, logs / f"patch-{size}.log").seconds for _ in range(runs))
        ratio = f"{seconds / previous:.1f}" if previous else ""
        print(f"| {size} | {seconds:.2f} s | {ratio} |", flush=True)
        previous = seconds
