"""Reads a node's certificates with openssl, which shares no code with kubewinch."""

import base64
import re
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from driver import PKI, Lab
from kubelab.process import attempt

# Each certificate that kubeadm renews, and its CA.
LEAVES = {
    "apiserver.crt": "ca",
    "apiserver-kubelet-client.crt": "ca",
    "front-proxy-client.crt": "front-proxy-ca",
    "apiserver-etcd-client.crt": "etcd/ca",
    "etcd/server.crt": "etcd/ca",
    "etcd/peer.crt": "etcd/ca",
    "etcd/healthcheck-client.crt": "etcd/ca",
    "admin.conf": "ca",
    "super-admin.conf": "ca",
    "controller-manager.conf": "ca",
    "scheduler.conf": "ca",
}
EMBEDDED = re.compile(r"(?<=client-certificate-data: )\S+")
EXTENSIONS = "subjectAltName,keyUsage,extendedKeyUsage,basicConstraints"


@dataclass(frozen=True)
class Certificate:
    pem: str
    identity: str
    """Subject, issuer, names, usages and public key."""
    expiry: datetime


def location(leaf: str) -> str:
    return f"/etc/kubernetes/{leaf}" if leaf.endswith(".conf") else f"{PKI}/{leaf}"


def parse(lab: Lab, text: str) -> Certificate:
    def show(*options: str) -> str:
        return lab.on("cp1", "openssl", "x509", *options, stdin=text)

    identity = show("-noout", "-subject", "-issuer", "-pubkey", "-ext", EXTENSIONS)
    expiry = show("-noout", "-enddate", "-dateopt", "iso_8601").strip().removeprefix("notAfter=")
    return Certificate(show(), identity, datetime.fromisoformat(expiry))


def read(lab: Lab, leaf: str) -> Certificate:
    text = lab.path("cp1", location(leaf)).read_text()
    embedded = EMBEDDED.search(text)
    return parse(lab, base64.b64decode(embedded[0]).decode() if embedded else text)


def read_all(lab: Lab) -> dict[str, Certificate]:
    return {leaf: read(lab, leaf) for leaf in LEAVES}


def served(lab: Lab, endpoint: str) -> Certificate:
    client = lab.exec_argv("cp1", "openssl", "s_client", "-connect", endpoint)
    # etcd sends its certificate and then rejects a client without one, so openssl's status is
    # ignored.
    return parse(lab, attempt(*client).stdout)


def verifies(lab: Lab, leaf: str) -> bool:
    verify = lab.exec_argv("cp1", "openssl", "verify", "-CAfile", f"{PKI}/{LEAVES[leaf]}.crt")
    return attempt(*verify, stdin=read(lab, leaf).pem).returncode == 0


def expire(lab: Lab, leaf: str, days: int = 0) -> None:
    ca = f"{PKI}/{LEAVES[leaf]}"
    x509 = partial(lab.on, "cp1", "openssl", "x509")
    key = location(leaf).replace(".crt", ".key")
    if embedded := re.search(r"client-key-data: (\S+)", lab.path("cp1", key).read_text()):
        key = lab.write("/root/leaf.key", base64.b64decode(embedded[1]).decode())
    copied = ("-copy_extensions", "copyall")
    request = x509("-x509toreq", "-key", key, *copied, stdin=read(lab, leaf).pem)
    signer = ("-CA", f"{ca}.crt", "-CAkey", f"{ca}.key")
    text = x509("-req", *signer, *copied, "-days", days, stdin=request)
    if leaf.endswith(".conf"):
        kubeconfig = lab.path("cp1", location(leaf)).read_text()
        text = EMBEDDED.sub(base64.b64encode(text.encode()).decode(), kubeconfig)
    lab.write(location(leaf), text)
