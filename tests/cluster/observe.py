"""What an upgrade may change, in a form that can be compared."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from bases import AUDIT_LOG
from driver import KUBELET_CONFIG, MANIFESTS, STATE_DIR, Lab
from kubelab.cluster import Cluster
from kubelab.process import wait_for

State = dict[str, dict[str, Any]]

SERVER_FIELDS = ("creationTimestamp", "generation", "managedFields", "resourceVersion", "uid")
YAML_KEYS = ("ClusterConfiguration", "kubelet", "config.conf", "kubeconfig.conf")
CONFIG_HASH = "kubeadm.kubernetes.io/component-config.hash"
RECORD_LABEL = "kubewinch.io/record"
CORDON_TAINT = "node.kubernetes.io/unschedulable"
# What a running node writes by itself.
VOLATILE = re.compile(r"/var/(log|lib/(cni|etcd|systemd|kubelet/[\w-]+))(/|$)")
KUBERNETES_AGENT = re.compile(r"kubelet/|kube-(apiserver|controller-manager|scheduler|proxy)/")
SECTIONS = ("manifests", "kubelet", "kubeconfigs", "modes", "configmaps", "addons", "rbac", "nodes")


def meaning(item: dict[str, Any]) -> dict[str, Any]:
    """Drops what the server assigns, and kubewinch's own annotations."""
    metadata = {key: value for key, value in item["metadata"].items() if key not in SERVER_FIELDS}
    notes = metadata.get("annotations", {}).items()
    metadata["annotations"] = {k: v for k, v in notes if not k.startswith("kubewinch.io/")}
    return {key: value for key, value in item.items() if key != "status"} | {"metadata": metadata}


def configmap_meaning(item: dict[str, Any]) -> dict[str, Any]:
    data, notes = item.get("data", {}), item["metadata"]["annotations"]
    # The hash covers the bytes, which may differ; kubeadm only asks whether it is right.
    digest = hashlib.sha256("".join(data[key] for key in sorted(data)).encode()).hexdigest()
    if notes.get(CONFIG_HASH) == f"sha256:{digest}":
        notes[CONFIG_HASH] = "valid"
    # A signature in cluster-info goes when its token expires, a day after the base was built.
    lasting = {key: text for key, text in data.items() if not key.startswith("jws-")}
    for key in lasting.keys() & YAML_KEYS:
        with suppress(yaml.YAMLError):
            lasting[key] = yaml.safe_load(lasting[key])
    return item | {"data": lasting}


def objects(lab: Lab, kinds: str, *options: str) -> dict[str, Any]:
    found = {}
    for item in lab.get(kinds, "--all-namespaces", *options)["items"]:
        if (namespace := item["metadata"].get("namespace", "")) != "default":
            found[f"{item['kind']} {namespace}/{item['metadata']['name']}"] = meaning(item)
    return found


def wait_for_uncordons(lab: Lab) -> None:
    """Waits until no uncordoned node has the cordon's taint.

    The controller manager removes it, which takes some seconds if a new kubelet has restarted it.
    """

    def are_untainted() -> bool:
        specs = [node["spec"] for node in lab.get("nodes")["items"]]
        uncordoned = [spec for spec in specs if not spec.get("unschedulable")]
        return all(t["key"] != CORDON_TAINT for spec in uncordoned for t in spec.get("taints", []))

    wait_for(f"uncordoned nodes to lose the taint {CORDON_TAINT}", are_untainted, 30)


def api_state(lab: Lab, records: bool = False) -> State:
    """With `records`, it includes the ConfigMaps in which kubewinch records its rolls."""
    wait_for_uncordons(lab)
    # The API server maintains the roles with this label itself.
    ours = "--selector=!kubernetes.io/bootstrapping"
    configmaps = objects(lab, "configmaps", *([] if records else [f"--selector=!{RECORD_LABEL}"]))
    return {
        "configmaps": {k: configmap_meaning(v) for k, v in configmaps.items()},
        "addons": objects(lab, "deployments,daemonsets,services,serviceaccounts"),
        "rbac": objects(lab, "roles,rolebindings,clusterroles,clusterrolebindings", ours),
        "nodes": objects(lab, "nodes"),
    }


def node_state(lab: Lab, node: str) -> State:
    found: State = {"manifests": {}, "kubelet": {}, "kubeconfigs": {}, "modes": {}}
    etc, kubelet = lab.path(node, "/etc/kubernetes"), lab.path(node, KUBELET_CONFIG).parent
    for path in lab.path(node, MANIFESTS).glob("[!.]*"):
        found["manifests"][path.name] = meaning(yaml.safe_load(path.read_text()))
    for path in kubelet.glob("*.*"):
        text = path.read_text()
        found["kubelet"][path.name] = yaml.safe_load(text) if path.suffix == ".yaml" else text
    for path in etc.glob("*.conf"):
        text = re.sub(r"(client-(certificate|key)-data): \S+", r"\1: renewable", path.read_text())
        # kubeadm drops this empty field as it renews; kubewinch changes only the certificate.
        found["kubeconfigs"][path.name] = yaml.safe_load(text.replace("preferences: {}\n", ""))
    for path in (*etc.rglob("*"), *kubelet.glob("*.*")):
        if not path.is_relative_to(etc / "tmp"):
            info, name = path.stat(), path.relative_to(lab.path(node, "/"))
            found["modes"][str(name)] = f"{info.st_mode:o} {info.st_uid}:{info.st_gid}"
    return found


def cluster_state(lab: Lab) -> State:
    state = api_state(lab)
    for node in lab.nodes():
        for section, entries in node_state(lab, node).items():
            state.setdefault(section, {}).update({f"{node} {k}": v for k, v in entries.items()})
    return state


def differences(ours: Any, theirs: Any, path: str = "") -> list[str]:
    """Names each differing leaf, which reads better than a diff of two whole clusters."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        ours, theirs = dict(enumerate(ours)), dict(enumerate(theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return [
            line
            for key in ours | theirs
            for line in differences(
                ours.get(key, "<absent>"), theirs.get(key, "<absent>"), f"{path}[{key}]"
            )
        ]
    return [] if ours == theirs else [f"{path}: {ours!r}, expected {theirs!r}"]


def assert_same(ours: Any, theirs: Any) -> None:
    found = differences(ours, theirs)
    assert not found, "\n".join(found)


def stamp(path: Path) -> object:
    """Changes whenever the file is touched. A roll hard-links a binary as it stages the next one,
    which changes only its ctime."""
    if path.is_dir():
        return "folder"
    found = path.lstat()
    if path.parent.name == "bin" and path.name in ("kubelet", "kubeadm", "kubectl"):
        return [found.st_ino, found.st_mtime_ns, found.st_mode, found.st_uid, found.st_gid]
    return found.st_ctime_ns


def written_files(lab: Lab, nodes: list[str], own_state: bool) -> dict[str, object]:
    """Every file that differs from the nodes' common image, with when it was last touched."""
    found: dict[str, object] = {}
    for node in nodes:
        upper = lab.folder(node) / "upper"
        for path in upper.rglob("*"):
            name = f"/{path.relative_to(upper)}"
            if not VOLATILE.match(name) and (own_state or not name.startswith(STATE_DIR)):
                found[f"{node} {name}"] = stamp(path)
    return found


@contextmanager
def nothing_changes(
    lab: Lab, own_state: bool = False, nodes: list[str] | None = None
) -> Iterator[None]:
    """No file, object or container changes. With `own_state`, nor do kubewinch's own files."""
    nodes = nodes or lab.nodes()

    def look() -> dict[str, object]:
        containers = {node: sorted(lab.containers(node)) for node in nodes}
        files = written_files(lab, nodes, own_state)
        return {"files": files, "containers": containers, **api_state(lab, records=True)}

    before = look()
    yield
    assert_same(look(), before)


@contextmanager
def audited_writes(lab: Lab) -> Iterator[list[str]]:
    """Afterwards the list holds each write that was not Kubernetes' own, server dry runs too."""
    log = lab.path("cp1", AUDIT_LOG)
    start = log.stat().st_size
    writes: list[str] = []
    yield writes

    # A write of our own proves that the log is live, and complete up to it.
    marker = f"marker-{uuid.uuid4().hex}"
    lab.kubectl("create", "configmap", marker)
    wait_for("the marker in the audit log", lambda: marker in log.read_text(), 30)
    for line in log.read_bytes()[start:].splitlines():
        event = json.loads(line)
        target = event.get("objectRef", {})
        if target.get("name") == marker:
            break
        internal = KUBERNETES_AGENT.match(event.get("userAgent", ""))
        if not internal and target.get("resource") != "selfsubjectreviews":
            writes.append(f"{event['verb']} {event['requestURI']}")


def wait_until_no_stand_in_is_left(lab: Cluster) -> None:
    def is_gone() -> bool:
        files = ("find", "/etc/kubernetes", "/etc/tmpfiles.d", "/run", "-maxdepth", "2")
        traces = (
            lab.on("cp1", *files),
            lab.on("cp1", "systemctl", "list-units", "--all", "kubewinch*"),
            lab.on("cp1", "pgrep", "-af", "kube"),
            lab.kubectl("get", "pods", "-n", "kube-system"),
        )
        return not any("stand-in" in text or "reconciler-type=none" in text for text in traces)

    wait_for("the stand-in to be gone", is_gone, 90 * lab.slowness)
