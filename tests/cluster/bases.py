"""The clusters that tests start from."""

import shutil

from kubelab.base import Base
from kubelab.cluster import Cluster
from kubelab.kubeadm import ALLOW_CGROUP_V1, Shape
from kubelab.layout import address
from kubelab.packages import trixie

OLD, NEW = "1.33.4", "1.34.3"
MINORS = ("1.30.3", "1.31.4", "1.32.3", OLD, NEW)
SUFFIX = ".corp.example"
AUDIT_LOG = "/var/log/audit/api.log"
ETCD_CLIENT_PORTS = "/etc/etcd/ports.env"


def write_audit_policy(cluster: Cluster) -> None:
    policy = cluster.path("cp1", "/etc/audit/policy.yaml")
    policy.parent.mkdir()
    policy.write_text(
        "apiVersion: audit.k8s.io/v1\nkind: Policy\nomitStages: [RequestReceived]\n"
        "rules: [{level: Metadata, verbs: [create, update, patch, delete, deletecollection]}]\n"
    )


def start_external_etcd(cluster: Cluster) -> None:
    """Starts an external etcd under systemd on cp1, with two client ports and no CA key."""
    for name in ("etcd-ca", "etcd-server", "apiserver-etcd-client"):
        options = ("--cert-dir=/etc/etcd", f"--kubernetes-version=v{OLD}")
        cluster.on("cp1", "kubeadm", "init", "phase", "certs", name, *options)
    cluster.path("cp1", "/etc/etcd/etcd/ca.key").unlink()
    shutil.copy(trixie("etcd"), cluster.path("cp1", "/usr/local/bin"))
    urls = "https://0.0.0.0:2379,https://0.0.0.0:12379"
    cluster.path("cp1", ETCD_CLIENT_PORTS).write_text(f"ETCD_LISTEN_CLIENT_URLS={urls}\n")
    cluster.path("cp1", "/etc/systemd/system/etcd.service").write_text(
        f"[Service]\nType=notify\nEnvironmentFile={ETCD_CLIENT_PORTS}\n"
        "ExecStart=/usr/local/bin/etcd --data-dir=/srv/etcd --client-cert-auth"
        f" --advertise-client-urls=https://{address('cp1')}:2379"
        " --trusted-ca-file=/etc/etcd/etcd/ca.crt --cert-file=/etc/etcd/etcd/server.crt"
        " --key-file=/etc/etcd/etcd/server.key\n[Install]\nWantedBy=multi-user.target\n"
    )
    cluster.on("cp1", "systemctl", "enable", "--now", "etcd")


AUDITING = {
    "apiServer": {
        "extraArgs": [
            {"name": "audit-log-path", "value": AUDIT_LOG},
            {"name": "audit-policy-file", "value": "/etc/audit/policy.yaml"},
        ],
        "extraVolumes": [
            {"name": name, "hostPath": path, "mountPath": path, "pathType": "DirectoryOrCreate"}
            for name, path in (("audit-log", "/var/log/audit"), ("audit-policy", "/etc/audit"))
        ],
    }
}
EXTERNAL = {
    "endpoints": [f"https://{address('cp1')}:{port}" for port in (12379, 2379)],
    "caFile": "/etc/etcd/etcd/ca.crt",
    "certFile": "/etc/etcd/apiserver-etcd-client.crt",
    "keyFile": "/etc/etcd/apiserver-etcd-client.key",
}

SINGLE = Base(
    "test-single",
    Shape(OLD, node_suffix=SUFFIX, cluster_config=AUDITING),
    (NEW,),
    write_audit_policy,
)
HA = Base("test-ha", Shape(OLD, control_planes=3, workers=0), (NEW,))
HA_WITH_WORKERS = Base("test-ha-workers", Shape(OLD, control_planes=3, workers=2), (NEW,))
SIX_NODES = Base("bench-roll", Shape(OLD, control_planes=3, workers=3), (NEW,))
EXTERNAL_ETCD = Base(
    "test-external-etcd",
    Shape(OLD, workers=0, cluster_config={"etcd": {"external": EXTERNAL}}),
    (NEW,),
    start_external_etcd,
)
OLDEST = Base("test-oldest", Shape("1.29.4"), MINORS)
ETCD_3_4 = Base(
    "test-etcd-3.4",
    Shape("1.29.4", workers=0, cluster_config={"etcd": {"local": {"imageTag": "3.4.23-0"}}}),
    ("1.30.3",),
)
EARLIER_PATCH = Base("test-earlier-patch", Shape("1.34.0", workers=0), (NEW,))
PATCH_BEHIND = Base("test-patch-behind", Shape("1.34.0"), (NEW,))
WORKERS = Base("test-workers", Shape(OLD, workers=3, node_suffix=SUFFIX), (NEW,))
TWO_WORKERS = Base("test-two-workers", Shape(OLD, workers=2, node_suffix=SUFFIX), (NEW,))
LATER_PATCH = Base("test-later-patch", Shape(NEW), ("1.34.0",))
THREE_BEHIND = Base("test-three-behind", Shape("1.31.4"), MINORS[2:])

# These need binaries from LAB_PARTS.
V1_35, V1_36 = "1.35.6", "1.36.3"


def of_supplied_parts(
    name: str, version: str, control_planes: int = 1, runtime: str = "containerd"
) -> Base:
    """A stock cluster with one worker, on the supplied etcd and runtime."""
    shape = Shape(version, control_planes, kubelet_config=ALLOW_CGROUP_V1, parts=("etcd", runtime))
    later = tuple(one for one in (NEW, V1_35, V1_36) if one > version)
    return Base(f"test-{name}", shape, later)


HA_AT_1_33 = of_supplied_parts("ha-1.33", OLD, control_planes=3)
AT_1_34 = of_supplied_parts("1.34", NEW)
AT_1_35 = of_supplied_parts("1.35", V1_35)
CRI_O = of_supplied_parts("cri-o", V1_35, runtime="cri-o")
VM_AT_1_34 = Base("test-vm-1.34", Shape(NEW, workers=0, parts=("etcd", "containerd")), (V1_35,))
