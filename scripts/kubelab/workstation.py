"""Uses the lab's network namespace as an operator's workstation, to run `upgrade cluster`."""

import http.client
import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

from .cluster import Cluster
from .layout import GATEWAY, REGISTRY_PORT, SSH_KEY, address
from .probe import MAX_ATTEMPTS, PAUSE_S, enter_network
from .process import wait_for

RELEASE_URL = f"http://{GATEWAY}:{REGISTRY_PORT}/release"
NODE_PORT = 30080


def ssh_config(cluster: Cluster) -> Path:
    config = cluster.state / "ssh_config"
    config.write_text(
        f"IdentityFile {SSH_KEY}\nUser root\nStrictHostKeyChecking accept-new\n"
        f"UserKnownHostsFile {cluster.state}/known_hosts\n"
    )
    return config


def roll_flags(cluster: Cluster) -> list[str]:
    """The flags that point `upgrade cluster` at the lab and at nothing outside it."""
    return [
        f"--kubeconfig={cluster.kubeconfig}",
        f"--ssh-config={ssh_config(cluster)}",
        f"--release-source={RELEASE_URL}",
        f"--cache-dir={cluster.state}/cache",
    ]


def roll_argv(cluster: Cluster, binary: Path, version: str, *more: str) -> list[str]:
    words = ("upgrade", "cluster", f"v{version}", *roll_flags(cluster), *more)
    return cluster.net_argv(binary, *words)


def web_service(name: str, replicas: int, min_available: int, **pod: object) -> str:
    """A Deployment on the workers, with a NodePort Service and a PodDisruptionBudget."""
    labels, meta = {"app": name}, {"name": name, "namespace": "default"}
    # The sleep on SIGTERM lets kube-proxy remove the endpoint before the pod stops answering.
    script = "trap 'sleep 2; exit' TERM; mkdir /w; echo ok >/w/index.html; httpd -p 80 -h /w; "
    container = {
        "name": name,
        "image": "busybox:1",
        "args": ["sh", "-c", script + "while :; do sleep 1 & wait; done"],
        "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1},
    }
    selector = {"matchLabels": labels}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container], **pod}}
    specs = {
        ("apps/v1", "Deployment"): {
            "replicas": replicas,
            "selector": selector,
            "template": template,
        },
        ("policy/v1", "PodDisruptionBudget"): {"minAvailable": min_available, "selector": selector},
        ("v1", "Service"): {
            "type": "NodePort",
            "selector": labels,
            "ports": [{"port": 80, "nodePort": NODE_PORT}],
        },
    }
    items = [
        {"apiVersion": api, "kind": kind, "metadata": meta, "spec": spec}
        for (api, kind), spec in specs.items()
    ]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


def deploy(cluster: Cluster, name: str, replicas: int, min_available: int, **pod: object) -> None:
    cluster.kubectl("apply", "-f", "-", stdin=web_service(name, replicas, min_available, **pod))
    cluster.kubectl("rollout", "status", f"deployment/{name}", "--timeout=3m")
    url = f"http://{address('w1')}:{NODE_PORT}"
    wait_for("the Service", lambda: cluster.net("curl", "-fsS", "--max-time", 1, url), 30)


@dataclass
class Calls:
    made: int = 0
    missed: list[str] = field(default_factory=list)
    """The time of each call that got no answer, and its error."""


@contextmanager
def calling(cluster: Cluster, host: str) -> Iterator[Calls]:
    """Calls the Service at this address ten times a second, without retries."""
    calls, over = Calls(), threading.Event()

    def call() -> None:
        while calls.made < MAX_ATTEMPTS and not over.wait(PAUSE_S):
            calls.made += 1
            try:
                with closing(http.client.HTTPConnection(host, NODE_PORT, 2)) as link:
                    link.request("GET", "/")
                    if (status := link.getresponse().status) != HTTPStatus.OK:
                        raise http.client.HTTPException(status)
            except (OSError, http.client.HTTPException) as error:
                calls.missed.append(f"{time.strftime('%T')} {error}")

    with ThreadPoolExecutor(1, initializer=enter_network, initargs=(cluster.netns,)) as bridge:
        caller = bridge.submit(call)
        try:
            yield calls
        finally:
            over.set()
        caller.result()
