"""Node objects with no machine behind them, to give a real API server a large cluster."""

import http.client
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .cluster import Cluster
from .layout import API_PORT, GATEWAY
from .probe import enter_network, tls
from .process import LabError, wait_for

CLIENTS = 8


class Client:
    """One connection that stays open. Its thread must be in the lab's network."""

    def __init__(self, cluster: Cluster) -> None:
        self.link = http.client.HTTPSConnection(GATEWAY, API_PORT, timeout=60, context=tls(cluster))

    def send(self, method: str, path: str, body: object) -> None:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        self.link.request(method, path, json.dumps(body), {"Content-Type": kind})
        reply = self.link.getresponse()
        text = reply.read()
        if reply.status >= 300:
            raise LabError(f"{method} {path}: {text[:300]!r}")


def name_of(index: int) -> str:
    return f"sim-{index:04}"


def simulated(model: Any, index: int, kubelet: str) -> dict[str, object]:
    """A real worker's status under another name. Its address is an unused loopback one."""
    address = {"type": "InternalIP", "address": f"127.1.{index // 250}.{index % 250 + 1}"}
    info = model["status"]["nodeInfo"] | {"kubeletVersion": f"v{kubelet}"}
    return {
        "metadata": {"name": name_of(index), "labels": {"simulated": "yes"}},
        "status": model["status"] | {"addresses": [address], "nodeInfo": info},
    }


def reporting(kubelet: str) -> dict[str, object]:
    return {"status": {"nodeInfo": {"kubeletVersion": f"v{kubelet}"}}}


def for_each(cluster: Cluster, indices: Iterable[int], act: Callable[[Client, int], None]) -> None:
    todo, clients = list(indices), [Client(cluster) for _ in range(CLIENTS)]

    def work(share: int) -> None:
        for index in todo[share::CLIENTS]:
            act(clients[share], index)

    with ThreadPoolExecutor(CLIENTS, initializer=enter_network, initargs=(cluster.netns,)) as pool:
        list(pool.map(work, range(CLIENTS)))


def add_nodes(cluster: Cluster, indices: Iterable[int], kubelet: str) -> None:
    """Admission taints a new Node as not ready, and so no pod is sent to these."""
    real = json.loads(cluster.kubectl("get", "nodes", "-l", "!simulated", "-o", "json"))["items"]
    for_each(
        cluster,
        indices,
        lambda client, index: client.send(
            "POST", "/api/v1/nodes", simulated(real[-1], index, kubelet)
        ),
    )


def patch_nodes(cluster: Cluster, indices: Iterable[int], part: str, patch: object) -> None:
    for_each(
        cluster,
        indices,
        lambda client, index: client.send("PATCH", f"/api/v1/nodes/{name_of(index)}{part}", patch),
    )


def quieten_controllers(cluster: Cluster) -> None:
    """Keeps the controllers from declaring these Nodes dead and from giving each a kube-proxy."""
    manifest = cluster.path("cp1", "/etc/kubernetes/manifests/kube-controller-manager.yaml")
    old = cluster.containers("cp1", "kube-controller-manager")
    off = "-node-lifecycle-controller,-daemonset-controller,-node-ipam-controller,-ttl-controller"
    draft = manifest.with_name(".draft")
    draft.write_text(manifest.read_text().replace("--controllers=*,", f"--controllers=*,{off},"))
    draft.rename(manifest)
    wait_for(
        "a new controller manager",
        lambda: cluster.containers("cp1", "kube-controller-manager") - old,
    )
