"""Patches, --config, --reconfigure and single phases, in real runs."""

from bases import NEW, OLD
from driver import APPLY, KUBELET_CONFIG, Lab, kubeadm_document
from observe import assert_same, cluster_state, nothing_changes
from oracle import Oracle

PATCHES = {
    "etcd+merge.json": '{"metadata": {"labels": {"corp.example/backup": "hourly"}}}',
    "kube-apiserver+json.yaml": "[{op: add, path: /spec/containers/0/command/-, value: --v=1}]",
    "kube-controller-manager.yaml": """
        spec:
          containers: [{name: kube-controller-manager, resources: {limits: {memory: 1024Mi}}}]
    """,
    "kube-scheduler.yaml": "spec: {terminationGracePeriodSeconds: 10}",
    "kubeletconfiguration.yaml": "maxPods: 77",
    "corednsdeployment.yaml": "spec: {template: {metadata: {labels: {corp.example/tier: dns}}}}",
}


def test_patches_from_a_config_file_reach_every_target(fresh: Lab) -> None:
    for node in fresh.nodes():
        for name, text in PATCHES.items():
            fresh.write(f"/root/patches/{name}", text, node)
    apply = {"kubernetesVersion": f"v{NEW}", "patches": {"directory": "/root/patches"}}
    config = fresh.write("/root/config.yaml", kubeadm_document("UpgradeConfiguration", apply=apply))
    command = ("upgrade", "apply", "--yes", "--config", config)

    fresh.kubewinch(*command).succeeded()
    fresh.kubewinch("upgrade", "node", "--patches=/root/patches", node="w1").succeeded()
    fresh.assert_runs(NEW)
    assert fresh.manifest("etcd")["metadata"]["labels"]["corp.example/backup"] == "hourly"
    assert fresh.container("kube-apiserver")["command"][-1] == "--v=1"
    assert fresh.container("kube-controller-manager")["resources"]["limits"] == {"memory": "1Gi"}
    assert fresh.manifest("kube-scheduler")["spec"]["terminationGracePeriodSeconds"] == 10
    assert [fresh.read_yaml(KUBELET_CONFIG, node)["maxPods"] for node in fresh.nodes()] == [77, 77]
    assert "maxPods" not in fresh.get("cm/kubelet-config")["data"]["kubelet"]
    dns_labels = fresh.get("deploy/coredns")["spec"]["template"]["metadata"]["labels"]
    assert dns_labels["corp.example/tier"] == "dns"

    fresh.settle()
    with nothing_changes(fresh):
        assert "Nothing to change" in fresh.kubewinch(*command).succeeded().output


def test_reconfigure_applies_and_stores_the_file_and_keeps_labels(fresh: Lab) -> None:
    objects = ("cm/kubeadm-config", "cm/kubelet-config", "deploy/coredns", "ds/kube-proxy")
    for verb in ("label", "annotate"):
        fresh.kubectl(verb, "-n", "kube-system", *objects, "corp.example/owner=platform")
    scheduler = {"extraArgs": [{"name": "kube-api-burst", "value": "77"}]}
    wanted = fresh.stored_config() | {"scheduler": scheduler}

    config = fresh.write("/root/config.yaml", wanted)
    fresh.kubewinch(*APPLY, "--config", config, "--reconfigure").succeeded()
    fresh.assert_runs(NEW)
    assert "--kube-api-burst=77" in fresh.container("kube-scheduler")["command"]
    assert fresh.stored_config() == wanted | {"kubernetesVersion": f"v{NEW}"}
    for name in objects:
        metadata = fresh.get(name)["metadata"]
        for kind in ("labels", "annotations"):
            assert metadata[kind]["corp.example/owner"] == "platform", name


def test_skipped_phases_can_be_run_one_by_one(kubeadm: Oracle, fresh: Lab) -> None:
    instance_config = "/var/lib/kubelet/instance-config.yaml"
    upgrade = kubeadm_document("UpgradeConfiguration", apply={"kubernetesVersion": f"v{NEW}"})
    config = fresh.write("/root/config.yaml", upgrade)

    def phase(*name: str) -> None:
        fresh.kubewinch("upgrade", "apply", "phase", *name, "--config", config).succeeded()

    fresh.kubewinch(*APPLY, "--skip-phases=kubelet-config,addon").succeeded()
    fresh.assert_runs(NEW)
    assert fresh.addon_tags() == {"coredns": "v1.12.0", "kube-proxy": f"v{OLD}"}
    assert not fresh.path("cp1", instance_config).exists()

    phase("addon", "coredns")
    assert fresh.addon_tags() == {"coredns": "v1.12.1", "kube-proxy": f"v{OLD}"}
    phase("kubelet-config")
    assert fresh.path("cp1", instance_config).exists()
    phase("addon", "all")
    fresh.kubewinch("upgrade", "node", "phase", "kubelet-config", node="w1").succeeded()
    assert fresh.path("w1", instance_config).exists()

    fresh.kubewinch("upgrade", "node", node="w1").succeeded()
    fresh.kubewinch(*APPLY).succeeded()
    fresh.settle()
    assert_same(cluster_state(fresh), kubeadm.state)
