"""Makes an upgrade fail as it does with a release that cannot start."""

import json

from .cluster import Cluster

POLICY = "/etc/kubernetes/pki/invalid-policy.yaml"
PATCHES = "/root/crash"


def crashing_api_server(cluster: Cluster) -> str:
    """Returns a flag that makes cp1's new API server, and only it, exit as it starts."""
    cluster.path("cp1", POLICY).write_text(
        "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Everything}]\n"
    )
    flag = f"--audit-policy-file={POLICY}"
    patch = [{"op": "add", "path": "/spec/containers/0/command/-", "value": flag}]
    folder = cluster.path("cp1", PATCHES)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kube-apiserver+json.yaml").write_text(json.dumps(patch))
    return f"--patches={PATCHES}"
