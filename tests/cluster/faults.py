"""Puts a lab node in trouble: a full disk, a slow link, a kubeadm that differs from the tables."""

import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from bases import NEW
from driver import Lab
from kubelab.packages import install_on_host, kubernetes
from kubelab.process import attempt, run, wait_for

SMALL_DISK = "/mnt/small"
FAR_WORKSTATION = "10.77.0.250/24"


def seen_by(lab: Lab, node: str, path: str) -> Path:
    """The host's path to a node's file. Unlike `lab.path`, it follows the node's own mounts."""
    return Path(f"/proc/{lab.pid(node)}/root{path}")


def mount_small_disk(lab: Lab, node: str, size: str) -> None:
    lab.on(node, "mount", "--mkdir", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", SMALL_DISK)


def move_to_small_disk(lab: Lab, node: str, folder: str) -> None:
    copy = f"{SMALL_DISK}/{Path(folder).name}"
    lab.on(
        node,
        "sh",
        "-ec",
        'mkdir -p "$1"; cp -a "$1" "$2"; mount --bind "$2" "$1"',
        "sh",
        folder,
        copy,
    )


@contextmanager
def small_disk_kept_full(lab: Lab, node: str) -> Iterator[None]:
    """Takes every free block, and each one that is freed later, as a runaway log does."""
    filler, over = seen_by(lab, node, f"{SMALL_DISK}/filler"), threading.Event()

    def fill() -> None:
        with suppress(OSError), filler.open("ab", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass

    def keep_filling() -> None:
        while not over.wait(0.005):
            fill()

    fill()
    assert shutil.disk_usage(filler).free == 0
    thread = threading.Thread(target=keep_filling)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        filler.unlink()


@contextmanager
def far_workstation(lab: Lab, delay_ms: int) -> Iterator[tuple[str, ...]]:
    """Yields a command prefix that runs behind a link to the lab, with this delay each way."""
    install_on_host(["vde2"])
    name = f"{lab.netns.name}-far"
    far = ("nsenter", f"--net=/run/netns/{name}")
    attempt("ip", "netns", "del", name)
    run("ip", "netns", "add", name)
    plug = ("vde_plug", "tap://slow")
    parts = (*lab.net_argv(*plug), "=", "wirefilter", "-d", str(delay_ms), "=", *far, *plug)
    link = subprocess.Popen(["dpipe", *parts], stdin=subprocess.DEVNULL, process_group=0)
    try:
        for side in (lab.net_argv(), far):
            wait_for("the link", partial(run, *side, "ip", "link", "show", "slow"), 10)
        lab.net("ip", "link", "set", "slow", "master", "br0", "up")
        run(*far, "ip", "link", "set", "slow", "up")
        run(*far, "ip", "addr", "add", FAR_WORKSTATION, "dev", "slow")
        yield far
    finally:
        os.killpg(link.pid, signal.SIGTERM)
        link.wait()
        run("ip", "netns", "del", name)


def altered_kubeadm(path: Path) -> Path:
    """Copies the new kubeadm, with one API server flag and CoreDNS's memory limit changed."""
    binary = (kubernetes(NEW) / "kubeadm").read_bytes()
    for old, new in (
        (b"InternalIP,ExternalIP,Hostname", b"InternalIP,Hostname,ExternalIP"),
        (b"memory: 170Mi", b"memory: 171Mi"),
    ):
        assert old in binary
        binary = binary.replace(old, new)
    path.write_bytes(binary)
    path.chmod(0o755)
    return path


def ban_kube_proxy(lab: Lab, version: str) -> None:
    """Refuses that release's pods. The policy is about pods, so the DaemonSet's update passes."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    image = f"kube-proxy:v{version}"
    allowed = f"!object.spec.containers.exists(c, c.image.endsWith('{image}'))"
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["pods"]}]},
        "validations": [{"expression": allowed}],
    }
    binding = {"policyName": "images", "validationActions": ["Deny"]}
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "images"}}
    lab.apply(
        head | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )
    create = lab.kubectl_argv("run", "trial", f"--image={image}", "--dry-run=server")
    wait_for("the policy to act", lambda: attempt(*create).returncode)
