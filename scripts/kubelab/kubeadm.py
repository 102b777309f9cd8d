"""Builds and upgrades lab clusters with real kubeadm."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from . import parts
from .cluster import Cluster
from .layout import (
    API_PORT,
    FILES,
    GATEWAY,
    SSH_KEY,
    address,
    is_control_plane,
    minor,
    number,
    pod_subnet,
    released,
)
from .packages import debian, kubernetes
from .prepare import NODE_PROGRAMS, prepare
from .process import run, wait_for

INIT_CONFIG = "/root/kubeadm.yaml"
# The lab's etcd reports an older patch than its tag says.
LAB_ETCD = "--ignore-preflight-errors=EtcdUpgradePath"
# From 1.35 a kubelet needs this setting on a host with cgroup v1.
ALLOW_CGROUP_V1 = {"failCgroupV1": False}


@dataclass(frozen=True)
class Shape:
    version: str
    control_planes: int = 1
    workers: int = 1
    node_suffix: str = ""
    cluster_config: Mapping[str, object] = field(default_factory=dict)
    kubelet_config: Mapping[str, object] = field(default_factory=dict)
    parts: Sequence[str] = ()
    """The supplied parts to run in place of the lab's own: etcd, and containerd or cri-o."""

    def nodes(self) -> list[str]:
        control_planes = [f"cp{i + 1}" for i in range(self.control_planes)]
        return control_planes + [f"w{i + 1}" for i in range(self.workers)]


def create_node(cluster: Cluster, node: str, version: str) -> None:
    """Writes a node's own files and binaries into its overlay, before its first boot."""
    upper = cluster.folder(node) / "upper"
    ipam = {
        "type": "host-local",
        "dataDir": "/run/cni-ipam",
        "subnet": pod_subnet(node),
        "routes": [{"dst": "0.0.0.0/0"}],
    }
    cni = {"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "ptp", "ipam": ipam}]}
    files = {
        "etc/hostname": f"{node}\n",
        "etc/resolv.conf": f"nameserver {GATEWAY}\n",
        "etc/hosts": f"127.0.0.1 localhost\n{address(node)} {node}\n",
        "etc/machine-id": f"{number(node):032x}\n",
        "etc/cni/net.d/10-lab.conflist": json.dumps(cni),
        "root/.ssh/authorized_keys": SSH_KEY.with_suffix(".pub").read_text(),
    }
    for path, text in files.items():
        (upper / path).parent.mkdir(parents=True, exist_ok=True)
        (upper / path).write_text(text)
    (upper / "usr/bin").mkdir(parents=True)
    for name in NODE_PROGRAMS:
        shutil.copy2(kubernetes(version) / name, upper / "usr/bin")
    if minor(version) <= 30:
        shutil.copy2(FILES / "crictl", upper / "usr/bin")
    for runtime in set(cluster.parts()) & set(parts.RUNTIMES):
        for name in parts.PROGRAMS[runtime]:
            shutil.copy2(parts.require(runtime) / name, upper / "usr/bin")
    if "cri-o" in cluster.parts():
        shutil.copytree(FILES / "cri-o", upper, dirs_exist_ok=True)
        libraries = "usr/lib/x86_64-linux-gnu"
        extracted = debian("cri-o", "bookworm", "extract", "libglib2.0-0,libsqlite3-0") / libraries
        for name in ("libglib-2.0.so.0", "libsqlite3.so.0"):
            run("install", "-D", extracted / name, upper / libraries / name)
        units = upper / "etc/systemd/system"
        (units / "containerd.service").symlink_to("/dev/null")
        (units / "multi-user.target.wants").mkdir()
        (units / "multi-user.target.wants/crio.service").symlink_to("../crio.service")


def init_config(shape: Shape) -> str:
    thresholds = ("nodefs.available", "nodefs.inodesFree", "imagefs.available")
    documents = [
        {
            "apiVersion": f"kubeadm.k8s.io/v1beta{4 if minor(shape.version) >= 31 else 3}",
            "kind": "ClusterConfiguration",
            "kubernetesVersion": f"v{shape.version}",
            "controlPlaneEndpoint": f"{GATEWAY}:{API_PORT}",
            "networking": {"podSubnet": "10.244.0.0/16"},
            **shape.cluster_config,
        },
        {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "failSwapOn": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": dict.fromkeys(thresholds, "0%"),
            **shape.kubelet_config,
        },
        {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            # Zero leaves the machine-wide conntrack table alone.
            "conntrack": {"maxPerCore": 0},
        },
    ]
    return "\n---\n".join(map(json.dumps, documents))


def node_flags(name: str) -> list[str]:
    return [f"--node-name={name}", "--ignore-preflight-errors=SystemVerification,Swap"]


def join(cluster: Cluster, node: str, suffix: str = "") -> None:
    argv = cluster.on("cp1", "kubeadm", "token", "create", "--print-join-command").split()
    if is_control_plane(node):
        upload = ("init", "phase", "upload-certs", "--upload-certs", f"--config={INIT_CONFIG}")
        key = cluster.on("cp1", "kubeadm", *upload).split()[-1]
        argv += ["--control-plane", "--certificate-key", key]
    cluster.on(node, *argv, *node_flags(node + suffix))


def up(
    cluster: Cluster, shape: Shape, before_init: Callable[[Cluster], None] | None = None
) -> None:
    """Builds a new cluster. `before_init` can add files or services that its config names."""
    prepare([shape.version])
    cluster.down()
    cluster.use_parts(shape.parts)
    for node in shape.nodes():
        create_node(cluster, node, shape.version)
    shutil.copy2(kubernetes(shape.version) / "kubectl", cluster.state)
    cluster.start()
    if before_init:
        before_init(cluster)
    cluster.path("cp1", INIT_CONFIG).write_text(init_config(shape))
    flags = node_flags("cp1" + shape.node_suffix)
    cluster.on("cp1", "kubeadm", "init", f"--config={INIT_CONFIG}", *flags)
    shutil.copy(cluster.path("cp1", "/etc/kubernetes/admin.conf"), cluster.kubeconfig)
    for node in shape.nodes()[1:]:
        join(cluster, node, shape.node_suffix)
    cluster.settle()


def replace_kubelet(cluster: Cluster, name: str, version: str) -> None:
    """Installs another release's binaries on the Node `name`, as a package upgrade would."""
    host = name.split(".", maxsplit=1)[0]
    cluster.on(host, "install", *(released(version, one) for one in NODE_PROGRAMS), "/usr/bin/")
    cluster.on(host, "systemctl", "restart", "kubelet")
    upgraded = f"jsonpath={{.status.nodeInfo.kubeletVersion}}=v{version}"
    # A new kubelet restarts its static pods, so the API may go away meanwhile.
    for condition in (upgraded, "condition=Ready"):
        wait = ("wait", f"node/{name}", f"--for={condition}", "--timeout=30s")
        wait_for(f"{condition} on {name}", partial(cluster.kubectl, *wait))


def node_names(cluster: Cluster) -> list[str]:
    return cluster.kubectl("get", "nodes", "-o", "jsonpath={.items[*].metadata.name}").split()


def roll(cluster: Cluster, version: str, *flags: str) -> None:
    """Kubernetes' documented upgrade of a whole cluster with kubeadm, one node at a time."""

    def upgrade(name: str, *action: str) -> bool:
        kubeadm = released(version, "kubeadm")
        print(cluster.on(name.split(".")[0], kubeadm, "upgrade", *action, *flags), flush=True)
        return True

    names = node_names(cluster)
    upgrade(names[0], "apply", f"v{version}", "--yes")
    for name in names:
        # Each call is retried, since the last node's new kubelet may be restarting its API server.
        if name != names[0]:
            wait_for(f"kubeadm on {name}", partial(upgrade, name, "node"))
        evict = ("--ignore-daemonsets", "--delete-emptydir-data", "--timeout=5m")
        wait_for(f"the drain of {name}", partial(cluster.kubectl, "drain", name, *evict))
        replace_kubelet(cluster, name, version)
        wait_for(f"{name} to be uncordoned", partial(cluster.kubectl, "uncordon", name))
