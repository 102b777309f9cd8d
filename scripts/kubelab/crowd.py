"""Simulated Node objects with no machine behind them, to load a real API server."""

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
    """A persistent API connection. Use it only from a thread in the lab's network namespace."""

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
    """A Node with a real worker's status, a new name and an unused loopback address."""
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
    """Creates simulated Nodes. Admission taints them as not ready, so no pod is scheduled there."""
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


def disable_node_controllers(cluster: Cluster) -> None:
    """Disables the controllers that would mark these Nodes NotReady or give each a kube-proxy."""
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
