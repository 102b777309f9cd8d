"""Upgrades one cluster through every minor, and checks that kubeadm can still manage it."""

import json

import pytest

from bases import MINORS, NEW, OLDEST
from driver import Lab
from kubelab.kubeadm import create_node, join, replace_kubelet


@pytest.fixture(scope="module")
def upgraded(lab: Lab) -> Lab:
    lab.fresh(OLDEST)
    for version in MINORS:
        lab.kubewinch("upgrade", "apply", f"v{version}", "--yes").succeeded()
        lab.assert_runs(version)
        lab.kubewinch("upgrade", "node", node="w1").succeeded()
        for node in lab.nodes():
            replace_kubelet(lab, node, version)
        lab.settle()
    return lab


def test_kubeadm_finds_every_component_up_to_date(upgraded: Lab) -> None:
    # Asks for a later patch release, because kubeadm prints no plan for the running version.
    plan = json.loads(upgraded.on("cp1", "kubeadm", "upgrade", "plan", "v1.34.4", "-o", "json"))
    components = plan["availableUpgrades"][0]["components"]
    assert {"etcd", "CoreDNS", "kube-apiserver"} <= {one["name"] for one in components}
    for one in components:
        expected = one["newVersion"] if one["name"] in ("etcd", "CoreDNS") else NEW
        assert one["currentVersion"].lstrip("v") == expected.lstrip("v"), one
    assert [one["manualUpgradeRequired"] for one in plan["configVersions"]] == [False, False]


def test_kubeadm_joins_a_node(upgraded: Lab) -> None:
    create_node(upgraded, "w2", NEW)
    upgraded.boot("w2")
    join(upgraded, "w2")
    upgraded.settle()
    nodes = upgraded.get("nodes")["items"]
    versions = {n["metadata"]["name"]: n["status"]["nodeInfo"]["kubeletVersion"] for n in nodes}
    assert versions == dict.fromkeys(("cp1", "w1", "w2"), f"v{NEW}")
