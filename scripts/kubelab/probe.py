"""Measures API availability by writing ten times a second while an action runs."""

import base64
import ctypes
import http.client
import json
import math
import os
import re
import ssl
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from itertools import pairwise
from pathlib import Path

from .cluster import Cluster
from .layout import API_PORT, GATEWAY

CONFIGMAPS = "/api/v1/namespaces/default/configmaps"
PAUSE_S = 0.1
ATTEMPT_TIMEOUT_S = 1
OUTAGE_THRESHOLD_S = 1
RECOVERY_LIMIT_S = 120
MAX_ATTEMPTS = 36_000
# A retry gets 409 Conflict if the first attempt was stored but its response was lost.
ACKNOWLEDGED = (HTTPStatus.CREATED, HTTPStatus.CONFLICT)


@dataclass(frozen=True)
class Report:
    status: int
    wall_s: float
    unavailable_s: float
    """The sum of all gaps over a second between two acknowledged writes."""
    longest_gap_s: float
    longest_write_s: float
    """From a write's first attempt to its acknowledgement, retries included."""
    writes: int
    lost_writes: int | None
    """Acknowledged writes that are gone afterwards; None if the API never came back."""


def tls(cluster: Cluster) -> ssl.SSLContext:
    fields = re.findall(r"([\w-]+)-data: (\S+)", cluster.kubeconfig.read_text())
    pem = {name: base64.b64decode(data).decode() for name, data in fields}
    context = ssl.create_default_context(cadata=pem["certificate-authority"])
    with tempfile.NamedTemporaryFile("w") as identity:
        identity.write(pem["client-certificate"] + pem["client-key"])
        identity.flush()
        context.load_cert_chain(identity.name)
    return context


def enter_network(netns: Path) -> None:
    """Moves only the calling thread into a network namespace."""
    with netns.open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Writer:
    def __init__(self, cluster: Cluster, server: tuple[str, int]) -> None:
        self.context, self.server = tls(cluster), server
        self.timeout = ATTEMPT_TIMEOUT_S * cluster.slowness
        self.label = f"p{uuid.uuid4().hex[:8]}"
        self.acknowledged: dict[str, float] = {}
        self.longest_write = 0.0
        self.finish = math.inf

    def call(self, method: str, path: str, body: str | None, timeout: float) -> tuple[int, bytes]:
        link = http.client.HTTPSConnection(*self.server, timeout=timeout, context=self.context)
        try:
            link.request(method, path, body, {"Content-Type": "application/json"})
            reply = link.getresponse()
            return reply.status, reply.read()
        except (OSError, http.client.HTTPException):
            return 0, b""
        finally:
            link.close()

    def write(self) -> float:
        """Writes until a write succeeds after `finish`, and returns the time of that write."""
        first_attempt = now = time.monotonic()
        for _ in range(MAX_ATTEMPTS):
            name = f"{self.label}-{len(self.acknowledged)}"
            body = json.dumps({"metadata": {"name": name, "labels": {"probe": self.label}}})
            stored = self.call("POST", CONFIGMAPS, body, self.timeout)[0] in ACKNOWLEDGED
            now = time.monotonic()
            self.longest_write = max(self.longest_write, now - first_attempt)
            if stored:
                self.acknowledged[name] = now
                first_attempt = now + PAUSE_S
            if now > self.finish + (0 if stored else RECOVERY_LIMIT_S):
                break
            time.sleep(PAUSE_S)
        return now

    def count_lost(self) -> int | None:
        for _ in range(5):
            path = f"{CONFIGMAPS}?labelSelector=probe%3D{self.label}"
            status, body = self.call("GET", path, None, 30)
            if status == HTTPStatus.OK:
                present = {item["metadata"]["name"] for item in json.loads(body)["items"]}
                return len(self.acknowledged.keys() - present)
            time.sleep(1)
        return None


def probe(cluster: Cluster, action: Callable[[], int], node: str | None = None) -> Report:
    """Runs `action`, which returns an exit status, and reports what a client saw meanwhile.

    The client uses the load balancer, or from a `node` the `kubernetes` Service, as pods do.
    """
    network, server = cluster.netns, (GATEWAY, API_PORT)
    if node:
        service = cluster.kubectl("get", "service/kubernetes", "-o", "jsonpath={.spec.clusterIP}")
        network, server = Path(f"/proc/{cluster.pid(node)}/ns/net"), (service.strip(), 443)
    writer = Writer(cluster, server)
    with ThreadPoolExecutor(1, initializer=enter_network, initargs=(network,)) as bridge:
        start = time.monotonic()
        writing = bridge.submit(writer.write)
        try:
            status = action()
        finally:
            writer.finish = time.monotonic()
        end = writing.result()
        lost = bridge.submit(writer.count_lost).result()
    moments = [start, *writer.acknowledged.values(), end]
    gaps = [after - before for before, after in pairwise(moments)]
    return Report(
        status=status,
        wall_s=round(writer.finish - start, 1),
        unavailable_s=round(
            sum(gap for gap in gaps if gap > OUTAGE_THRESHOLD_S * cluster.slowness), 1
        ),
        longest_gap_s=round(max(gaps), 1),
        longest_write_s=round(writer.longest_write, 2),
        writes=len(writer.acknowledged),
        lost_writes=lost,
    )
