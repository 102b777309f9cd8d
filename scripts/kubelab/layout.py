"""Where the lab keeps things: on disk and on its network."""

import os
from pathlib import Path

HOME = Path(os.environ.get("LAB_HOME", "/var/tmp/kube-lab"))
ROOTFS = HOME / "rootfs"
REGISTRY = HOME / "registry"
RELEASES = HOME / "release"
SAVED = HOME / "saved"
SSH_KEY = HOME / "id_ed25519"
FILES = Path(__file__).resolve().with_name("files")

GATEWAY = "10.77.0.1"
API_PORT = 6443
REGISTRY_PORT = 5000


def is_control_plane(node: str) -> bool:
    return node.startswith("cp")


def number(node: str) -> int:
    return 10 + int(node[2:]) if is_control_plane(node) else 100 + int(node[1:])


def address(node: str) -> str:
    return f"10.77.0.{number(node)}"


def pod_subnet(node: str) -> str:
    return f"10.244.{number(node)}.0/24"


def minor(version: str) -> int:
    return int(version.split(".")[1])


def released(version: str, program: str) -> str:
    """The path, on any node, of a prepared release's kubeadm, kubelet or kubectl."""
    return f"/lab/release/v{version}/bin/linux/amd64/{program}"
