"""Measures the minimum API outage of any upgrade of a single control plane.

That is the time that etcd, and then the API server, need from process start to ready. They run here
as plain processes with their manifests' flags and the cluster's data, without kubelet or runtime.
"""

import http.client
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path

import yaml

from kubelab.cluster import Cluster
from kubelab.layout import API_PORT, address
from kubelab.packages import compiled, kubernetes, trixie
from kubelab.probe import enter_network, tls
from kubelab.process import LabError, wait_for

ETCD_METRICS_PORT = 2381
POLL_S = 0.02
LIMIT_S = 120


@dataclass(frozen=True)
class Floor:
    etcd_s: float
    api_server_s: float


def stop_container(cluster: Cluster, node: str, name: str, signal: str) -> None:
    for task in cluster.containers(node, name):
        cluster.on(node, "ctr", "-n", "k8s.io", "tasks", "kill", "-s", signal, task)
    wait_for(f"{name} to stop", lambda: not cluster.containers(node, name), LIMIT_S)


def time_start(
    cluster: Cluster,
    node: str,
    component: str,
    connect: Callable[[], http.client.HTTPConnection],
) -> float:
    manifest = cluster.path(node, f"/etc/kubernetes/manifests/{component}.yaml")
    command = yaml.safe_load(manifest.read_text())["spec"]["containers"][0]["command"]
    cluster.on(node, "systemd-run", "--service-type=exec", *command)
    start = time.monotonic()
    while time.monotonic() < start + LIMIT_S:
        with suppress(OSError, http.client.HTTPException), closing(connect()) as link:
            link.request("GET", "/readyz")
            if link.getresponse().status == HTTPStatus.OK:
                return round(time.monotonic() - start, 2)
        time.sleep(POLL_S)
    raise LabError(f"{component} was not ready after {LIMIT_S} s")


def measure_floor(cluster: Cluster, node: str, version: str) -> Floor:
    """Times the start of etcd and the API server. Stops the kubelet, so the cluster is unusable."""
    programs = {
        "etcd": compiled("etcd-flags"),
        "etcd-3.5": trixie("etcd"),
        "kube-apiserver": kubernetes(version) / "kube-apiserver",
    }
    for name, source in programs.items():
        shutil.copy(source, cluster.path(node, f"/usr/local/bin/{name}"))
    cluster.on(node, "sync")
    cluster.on(node, "systemctl", "stop", "kubelet")
    stop_container(cluster, node, "kube-apiserver", "SIGKILL")
    stop_container(cluster, node, "etcd", "SIGTERM")

    context = tls(cluster)
    etcd = partial(http.client.HTTPConnection, "127.0.0.1", ETCD_METRICS_PORT, timeout=1)
    api = partial(http.client.HTTPSConnection, address(node), API_PORT, timeout=1, context=context)
    netns = Path(f"/proc/{cluster.pid(node)}/ns/net")
    with ThreadPoolExecutor(1, initializer=enter_network, initargs=(netns,)) as inside:
        etcd_s = inside.submit(time_start, cluster, node, "etcd", etcd).result()
        api_s = inside.submit(time_start, cluster, node, "kube-apiserver", api).result()
    return Floor(etcd_s, api_s)
