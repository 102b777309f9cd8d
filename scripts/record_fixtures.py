"""Runs real kubeadm on each case in testdata/render and stores what it renders.

testdata/render/README.md describes the cases.
"""

import json
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from kubelab.layout import minor
from kubelab.packages import install_on_host, kubernetes
from kubelab.process import LabError, run

CASES = Path(__file__).resolve().parents[1] / "testdata/render"
VERSIONS = ("1.29.4", "1.30.3", "1.31.4", "1.32.3", "1.33.4", "1.34.3", "1.35.6", "1.36.3")
CONFIG = "--config=/config.yaml"
# kubeadm's output depends on the host, so it runs in a chroot with only the case's paths. Without
# --config it also needs a default route, so it gets a dummy one.
ENTER = """
root=$1 && shift
ip link add br0 up type bridge && ip addr add 10.77.0.11/24 dev br0
ip route add default via 10.77.0.1
mkdir -p "$root/usr/lib" "$root/lib" "$root/lib64" "$root/proc" "$root/tmp"
for folder in /usr/lib /lib /lib64; do mount --bind -o ro "$folder" "$root$folder"; done
mount -t proc proc "$root/proc"
touch "$root/kubeadm" && mount --bind -o ro "$1" "$root/kubeadm" && shift
exec env -i "$@"
"""


def config_file(case: Path, version: str) -> Path | None:
    names = ["v1beta4.yaml", "v1beta3.yaml"] if minor(version) >= 31 else ["v1beta3.yaml"]
    return next((case / name for name in names if (case / name).exists()), None)


def init_config(case: Path, host: dict[str, Any], api_version: str) -> dict[str, object]:
    return {
        "apiVersion": api_version,
        "kind": "InitConfiguration",
        "localAPIEndpoint": {key: host[key] for key in ("advertiseAddress", "bindPort")},
        "nodeRegistration": {
            "name": host["nodeName"],
            "criSocket": "unix:///var/run/containerd/containerd.sock",
        },
        **({"patches": {"directory": "/patches"}} if (case / "patches").exists() else {}),
    }


def addon_flags(host: dict[str, Any], cluster: dict[str, Any]) -> dict[str, list[str]]:
    """The configuration as flags, since kubeadm before 1.32 prints no add-on from a file."""
    network = cluster.get("networking", {})
    shared = {
        "kubernetes-version": cluster["kubernetesVersion"],
        "image-repository": cluster.get("imageRepository"),
    }
    own = {
        "coredns": {
            "service-cidr": network.get("serviceSubnet"),
            "service-dns-domain": network.get("dnsDomain"),
        },
        "kube-proxy": {
            "apiserver-advertise-address": host["advertiseAddress"],
            "apiserver-bind-port": host["bindPort"],
            "control-plane-endpoint": cluster.get("controlPlaneEndpoint"),
            "pod-network-cidr": network.get("podSubnet"),
        },
    }
    return {
        addon: [f"--{name}={value}" for name, value in (shared | flags).items() if value]
        for addon, flags in own.items()
    }


@dataclass(frozen=True)
class Kubeadm:
    """One version of kubeadm on the host that one case describes."""

    version: str
    root: Path
    host: dict[str, Any]
    cluster: dict[str, Any]

    def phase(self, *argv: str) -> str:
        private = ["unshare", "--mount", "--net", "sh", "-ec", ENTER, "sh", self.root]
        env = [f"{name}={value}" for name, value in self.host["env"].items()]
        command = [shutil.which("chroot"), self.root, "/kubeadm", "init", "phase", *argv]
        return run(*private, kubernetes(self.version) / "kubeadm", *env, *command)

    def addons(self) -> list[str]:
        options = {"coredns": [CONFIG], "kube-proxy": [CONFIG]}
        if minor(self.version) < 32:
            if "dns" in self.cluster or any(self.root.glob("patches/corednsdeployment*")):
                return []  # These settings have no equivalent flag.
            options = addon_flags(self.host, self.cluster)
        printed = "".join(
            self.phase("addon", addon, "--print-manifest", *flags)
            for addon, flags in options.items()
        )
        printed = re.sub(r"(?m)^\[patches\] .*\n", "", printed)
        return [text.lstrip("\n") for text in re.split(r"(?m)^---", printed) if text.strip()]

    def pods(self) -> list[str]:
        ca_key = self.cluster.get("certificatesDir", "/etc/kubernetes/pki") + "/ca.key"
        if ca_key not in self.host["existingPaths"]:
            # kubeadm detects an external CA only if all certificates and kubeconfigs exist.
            self.phase("certs", "all", CONFIG)
            self.phase("kubeconfig", "all", CONFIG)
            (self.root / ca_key[1:]).unlink()
        for path in self.host["existingPaths"]:
            (self.root / path[1:]).mkdir(parents=True, exist_ok=True)
        self.phase("control-plane", "all", CONFIG)
        self.phase("etcd", "local", CONFIG)
        return [path.read_text() for path in sorted(self.root.glob("etc/kubernetes/manifests/*"))]


@cache
def render(case: Path, config: Path, version: str) -> tuple[list[str], list[str]]:
    """Returns the static Pods and the add-ons, each as kubeadm wrote it."""
    host = yaml.safe_load((case / "host.yaml").read_text())
    cluster = yaml.safe_load(config.read_text()) | {"kubernetesVersion": f"v{version}"}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        documents = (init_config(case, host, cluster["apiVersion"]), cluster)
        (root / "config.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
        if (case / "patches").exists():
            shutil.copytree(case / "patches", root / "patches")
        kubeadm = Kubeadm(version, root, host, cluster)
        addons = kubeadm.addons()
        return kubeadm.pods(), addons


def record(case: Path, version: str) -> None:
    config, stock_config = config_file(case, version), config_file(CASES / "stock", version)
    if config is None or stock_config is None:
        return
    pods, addons = render(case, config, version)
    stock = render(CASES / "stock", stock_config, version)[1]
    if case.name != "stock" and [*map(yaml.safe_load, addons)] == [*map(yaml.safe_load, stock)]:
        addons = []
    (case / f"v{version}.yaml").write_text("---\n".join(pods + addons))


def main() -> None:
    every = sorted(path.parent.name for path in CASES.glob("*/host.yaml"))
    versions = [word for word in sys.argv[1:] if word in VERSIONS]
    names = [word for word in sys.argv[1:] if word not in VERSIONS]
    if unknown := set(names) - set(every):
        sys.exit(f"error: no such case in {CASES}: {', '.join(sorted(unknown))}")
    install_on_host(["iproute2"])
    for name in names or every:
        print(name, flush=True)
        for version in versions or VERSIONS:
            record(CASES / name, version)


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"error: {error}")
