"""Binaries that the caller supplies, in the folder that LAB_PARTS names.

Each part has a folder for each of its versions, as in `kubernetes/1.36.3/kubeadm` and
`etcd/3.6.8/etcd`. docs/lab.md lists the programs.
"""

import os
from pathlib import Path

from .process import MissingPartError

PROGRAMS = {
    "kubernetes": (
        "kubeadm",
        "kubelet",
        "kubectl",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-scheduler",
        "kube-proxy",
    ),
    "etcd": ("etcd", "etcdctl", "etcdutl"),
    "containerd": ("containerd", "containerd-shim-runc-v2", "ctr"),
    "cri-o": ("crio", "pinns", "conmon"),
}
RUNTIMES = ("containerd", "cri-o")


def find(part: str, version: str = "") -> Path | None:
    """Returns the folder of the newest complete version that starts with `version`."""
    root = os.environ.get("LAB_PARTS")
    wanted = version.split(".") if version else []
    folders = [
        folder
        for folder in (Path(root, part).resolve().glob("[0-9]*") if root else ())
        if folder.name.split(".")[: len(wanted)] == wanted
        and all((folder / name).is_file() for name in PROGRAMS[part])
    ]
    return max(folders, key=lambda one: [n.zfill(8) for n in one.name.split(".")], default=None)


def require(part: str, version: str = "") -> Path:
    if folder := find(part, version):
        return folder
    programs = ", ".join(PROGRAMS[part])
    raise MissingPartError(f"LAB_PARTS has no {part}/{version or 'VERSION'} with {programs}")
