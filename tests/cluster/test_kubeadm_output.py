"""`--kubeadm` with real kubeadm binaries on a capture. These tests need root, and no cluster."""

import json
import subprocess
from pathlib import Path

import pytest

from bases import NEW, OLD
from driver import FAILED, REFUSED, Lab
from faults import altered_kubeadm
from kubelab.packages import kubernetes
from kubelab.process import attempt

CAPTURE = Path(__file__).parents[2] / "testdata/capture"


def rehearse(lab: Lab, *argv: object, capture: Path = CAPTURE) -> subprocess.CompletedProcess[str]:
    """Runs with no network but loopback."""
    alone = ("unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh")
    return attempt(*alone, lab.binary, "upgrade", *argv, f"--from={capture}")


def script(folder: Path, case: str) -> str:
    """Returns the flag for a kubeadm that runs this branch of a shell `case` on its arguments."""
    path = folder / "kubeadm"
    real = kubernetes(NEW) / "kubeadm"
    path.write_text(f'#!/bin/sh\ncase "$*" in {case};; *) exec {real} "$@";; esac\n')
    path.chmod(0o755)
    return f"--kubeadm={path}"


@pytest.mark.quick
@pytest.mark.parametrize("version", ["1.32.3", OLD, NEW])
def test_preview_names_its_source_and_lists_nothing_as_not_done(lab: Lab, version: str) -> None:
    kubeadm = kubernetes(version) / "kubeadm"
    done = rehearse(lab, "diff", version, f"--kubeadm={kubeadm}", "-o", "json")
    assert done.returncode == 0, done.stderr
    preview = json.loads(done.stdout)
    assert preview["source"] == f"kubeadm v{version} at {kubeadm}"
    assert not [note for note in preview["leftAlone"] if "not done" in note]
    kept = {edit["path"]: edit["value"] for edit in preview["localEdits"]}
    assert kept.pop("spec.containers[kube-scheduler].command --profiling") == "--profiling=false"
    assert list(kept) == ["maxPods"]


@pytest.mark.quick
def test_what_the_tables_do_not_know_is_followed_or_listed(lab: Lab, tmp_path: Path) -> None:
    altered = altered_kubeadm(tmp_path / "altered")
    more = 'mkdir -p "$root/etc/new"; touch "$root/etc/new/file"'
    cases = (
        f'"upgrade node"*) for root; do :; done; {more}; exec {altered} "$@";; '
        f'*--help*) {altered} "$@" | sed "s/^post-upgrade/novelty/";; *) exec {altered} "$@"'
    )
    done = rehearse(lab, "apply", NEW, "--dry-run", script(tmp_path, cases))
    assert done.returncode == 0, done.stderr
    for text in ("InternalIP,Hostname,ExternalIP", "171Mi"):
        assert text in done.stdout
    for action in ("write /etc/new/file", "run its phase novelty"):
        assert f"not done: kubeadm v{NEW} would {action}" in done.stdout
    assert not Path("/etc/new").exists()


@pytest.mark.quick
def test_gate_that_kubeadm_has_removed_is_tolerated(lab: Lab, tmp_path: Path) -> None:
    gate = r"featureGates: {EtcdLearnerMode: true}\nclusterName:"
    text = (CAPTURE / "capture.json").read_text().replace("clusterName:", gate)
    (tmp_path / "capture.json").write_text(text)
    done = rehearse(lab, "diff", NEW, f"--kubeadm={kubernetes(NEW)}/kubeadm", capture=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.quick
def test_kubelet_beside_the_kubeadm_judges_its_flags(lab: Lab, tmp_path: Path) -> None:
    text = (CAPTURE / "capture.json").read_text()
    (tmp_path / "capture.json").write_text(text.replace("--hostname-override", "--a=1 --node-ip"))
    kubelet = tmp_path / "kubelet"
    real = kubernetes(NEW) / "kubelet"
    kubelet.write_text(
        '#!/bin/sh\ncase "$*" in *--node-ip*) echo unknown flag: --node-ip; exit 1;; esac\n'
        f'exec {real} "$@"\n'
    )
    kubelet.chmod(0o755)
    done = rehearse(lab, "apply", NEW, "--dry-run", script(tmp_path, "x) :"), capture=tmp_path)
    assert done.returncode == REFUSED, done.stderr
    for flag in ("--a,", "--node-ip,"):
        assert done.stderr.count(f"kubelet v{NEW} has no flag {flag}") == 1, done.stderr


@pytest.mark.parametrize(
    ("case", "status", "cause"),
    [
        *(
            pytest.param(*row, marks=pytest.mark.quick)
            for row in [
                ("version*) echo v1.34.2", REFUSED, "is kubeadm v1.34.2, and the target is"),
                ("version*) echo hello", FAILED, "printed no version"),
                ("*control-plane\\ all*) echo no way >&2; exit 1", FAILED, "no way"),
                ("*etcd\\ local*) true", FAILED, "wrote no /etc/kubernetes/manifests/etcd.yaml"),
                ("*coredns*) echo done", FAILED, "printed no object"),
                ("*images*) echo some images", FAILED, "other than a list of images"),
            ]
        ),
        ("*images*) sleep 600", FAILED, "did not end in 60 s"),
    ],
)
def test_unusable_kubeadm_is_named_with_the_cause(
    lab: Lab, tmp_path: Path, case: str, status: int, cause: str
) -> None:
    done = rehearse(lab, "apply", NEW, "--dry-run", script(tmp_path, case))
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert cause in done.stderr
    assert str(tmp_path / "kubeadm") in done.stderr
