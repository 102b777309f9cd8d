"""Builds container images around real binaries, into the folder that the lab's registry serves."""

import hashlib
import json
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from . import parts
from .layout import FILES, HOME, REGISTRY, ROOTFS
from .packages import compiled, conda, debian, kubernetes, trixie

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
ETCD_TOOLS = ["etcdctl", "etcdutl"]
SUPPLIED_ETCD = "supplied/etcd"
"""The repository that the registry serves as `etcd` to a cluster that runs the supplied etcd."""
ENTRYPOINTS = {"pause": ["/pause"], "busybox": ["/bin/busybox"], "coredns/coredns": ["/coredns"]}


class Descriptor(TypedDict):
    mediaType: str
    digest: str
    size: int


def blob(data: bytes, media_type: str) -> Descriptor:
    digest = "sha256:" + hashlib.sha256(data).hexdigest()
    (REGISTRY / "blobs").mkdir(parents=True, exist_ok=True)
    (REGISTRY / "blobs" / digest).write_bytes(data)
    return {"mediaType": media_type, "digest": digest, "size": len(data)}


def layer(entries: dict[str, Path]) -> Descriptor:
    scratch = HOME / "layer.tar"
    with tarfile.open(scratch, "w") as tar:
        for inside, source in entries.items():
            tar.add(source.resolve(), inside)
    return blob(scratch.read_bytes(), "application/vnd.oci.image.layer.v1.tar")


def shared_layer(name: str, entries: Callable[[], dict[str, Path]]) -> Descriptor:
    record = HOME / f"layer-{name}.json"
    if not record.exists():
        record.write_text(json.dumps(layer(entries())))
    descriptor: Descriptor = json.loads(record.read_text())
    return descriptor


def glibc() -> Descriptor:
    lib = ROOTFS / "usr/lib/x86_64-linux-gnu"
    names = ("libc.so.6", "libresolv.so.2", "libpthread.so.0", "libdl.so.2")
    entries = {"lib64/ld-linux-x86-64.so.2": lib / "ld-linux-x86-64.so.2"}
    entries |= {f"lib/x86_64-linux-gnu/{name}": lib / name for name in names}
    return shared_layer("glibc", lambda: entries)


def iptables() -> Descriptor:
    return shared_layer(
        "iptables", lambda: {".": debian("proxy", "bookworm", "essential", "iptables,conntrack")}
    )


def busybox() -> Descriptor:
    return shared_layer("busybox", lambda: {"bin/busybox": Path("/bin/busybox")})


def etcd_layers(tag: str) -> list[Descriptor]:
    """Debian has etcd 3.4.23 and 3.5.16. Tags from 3.6 on run 3.5.16 behind a flag translator.

    A tag that ends in the name of one of etcd's tools has only that one.
    """
    if tag.startswith("3.4."):
        files = {"etcd": debian("etcd-3.4", "bookworm", "extract", "etcd-server") / "usr/bin/etcd"}
    elif tag.startswith("3.5."):
        files = {"etcd": trixie("etcd")}
    else:
        files = {"etcd": compiled("etcd-flags"), "etcd-3.5": trixie("etcd")}
    names = [name for name in ETCD_TOOLS if tag.endswith(name)] or ETCD_TOOLS
    tools = {name: trixie(name) for name in names}
    return [glibc(), programs(tools), programs(files)]


def etcd_series(tag: str) -> str:
    return ".".join(tag.split(".")[:2])


def programs(files: dict[str, Path]) -> Descriptor:
    return layer({f"usr/local/bin/{name}": source for name, source in files.items()})


def layers(repository: str, tag: str) -> list[Descriptor]:
    match repository:
        case "pause":
            return [layer({"pause": compiled("pause")})]
        case "busybox":
            return [busybox()]
        case "etcd":
            return etcd_layers(tag)
        case _ if repository == SUPPLIED_ETCD:
            folder = parts.require("etcd", etcd_series(tag))
            return [glibc(), programs({name: folder / name for name in parts.PROGRAMS["etcd"]})]
        case "coredns/coredns":
            real = conda("coredns", "1.8.4") / "coredns"
            return [
                glibc(),
                busybox(),
                layer({"coredns-1.8.4": real, "coredns": FILES / "coredns"}),
            ]
        case _:
            base = iptables() if repository == "kube-proxy" else glibc()
            return [base, programs({repository: kubernetes(tag.removeprefix("v")) / repository})]


def publish(reference: str) -> None:
    """Publishes `repository:tag` in the lab's registry, unless it is there already."""
    repository, tag = reference.rsplit(":", 1)
    path = REGISTRY / "tags" / repository / tag
    if path.exists():
        return
    built = layers(repository, tag)
    config = {
        "architecture": "amd64",
        "os": "linux",
        # Gives tags with the same layers different image ids, as real releases have.
        "author": f"lab {reference}",
        "config": {
            "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
            "Entrypoint": ENTRYPOINTS.get(repository),
        },
        "rootfs": {"type": "layers", "diff_ids": [one["digest"] for one in built]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "layers": built,
        "config": blob(json.dumps(config).encode(), "application/vnd.oci.image.config.v1+json"),
    }
    encoded = json.dumps(manifest).encode()
    blob(encoded, MANIFEST_TYPE)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded)
