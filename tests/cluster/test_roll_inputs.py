"""`upgrade cluster`: its configuration, downgrades, and its lock."""

import json
import time

import yaml

from bases import LATER_PATCH, NEW, OLD, SUFFIX
from driver import APPLY, FAILED, INVALID, KUBELET_CONFIG, REFUSED, Lab, kubeadm_document
from kubelab.layout import GATEWAY, address
from observe import nothing_changes
from roll_events import ROLL_LIMIT_S, events, findings, started


def test_piped_configuration_is_applied_and_stored_with_reconfigure(fresh: Lab) -> None:
    section = {"etcdUpgrade": False, "skipPhases": ["addon/coredns"]}
    upgrade = kubeadm_document("UpgradeConfiguration", apply=section)
    scheduler = {"extraArgs": [{"name": "profiling", "value": "false"}]}
    file = fresh.state / "mine.yaml"
    file.write_text(yaml.safe_dump_all([upgrade, fresh.stored_config() | {"scheduler": scheduler}]))
    error = fresh.start_roll(f"--config={file}").wait().failed(INVALID)
    assert f"ClusterConfiguration in {file}" in error
    assert "--reconfigure" in error

    # Without its label, the control plane is still known by its own report.
    fresh.kubectl("label", f"node/cp1{SUFFIX}", "node-role.kubernetes.io/control-plane-")
    etcd, coredns = fresh.manifest_tag("etcd"), fresh.addon_tags()["coredns"]
    piped = ("bash", "-c", f'exec "$@" --config <(cat {file})', "bash")
    result = fresh.start_roll("--reconfigure", "-o", "json", before=piped).wait().succeeded()
    assert [leg.get("wave") for leg in events(result, "plan")[0]["legs"]] == [
        None,
        "canary",
        "control planes",
    ]
    assert f"cp1{SUFFIX}" in findings(result, "NodeRole")
    fresh.assert_runs(NEW)
    assert fresh.manifest_tag("etcd") == etcd
    assert fresh.addon_tags() == {"coredns": coredns, "kube-proxy": f"v{NEW}"}
    assert "--profiling=false" in fresh.container("kube-scheduler")["command"]
    assert fresh.stored_config()["scheduler"] == scheduler


def test_pending_configuration_is_applied_at_the_running_version(fresh: Lab) -> None:
    scheduler = {"extraArgs": [{"name": "profiling", "value": "false"}]}
    fresh.store_config(fresh.stored_config() | {"scheduler": scheduler})
    fresh.edit_kubelet_config(maxPods=120)
    run = fresh.start_roll("--pause=3s", "-o", "json", version=OLD)
    run.run_until(lambda: run.printed('"stage":"control-plane"'))
    # An edit after the preview is refused by the node, under the check's name.
    fresh.edit_kubelet_config(maxPods=130)
    error = run.wait().failed(REFUSED, within=ROLL_LIMIT_S)
    assert f"[PlanDrift] this change to {KUBELET_CONFIG}" in error
    assert "--profiling=false" in fresh.container("kube-scheduler")["command"]
    assert (fresh.pod_capacities(), fresh.marks()) == ([110, 110], {})

    assert "+maxPods: 130" in fresh.start_roll(version=OLD).wait().succeeded().stdout
    assert fresh.pod_capacities() == [130, 130]
    patches = fresh.patches("kubeletconfiguration.yaml", {"maxPods": 140})
    fresh.start_roll(patches, "--skip-patch-drains", version=OLD).wait().succeeded()
    assert fresh.pod_capacities() == [140, 140]
    with nothing_changes(fresh):
        again = fresh.start_roll(patches, version=OLD).wait().succeeded()
    assert "Nothing to change" in again.stdout
    assert len(json.loads(fresh.roll_record("history", "-o", "json").stdout)["runs"]) == 2
    assert len(list(fresh.path("w1", "/var/lib/kubewinch/journals").iterdir())) == 1


def test_older_patch_is_called_a_downgrade_and_kubelets_go_first(lab: Lab) -> None:
    lab.fresh(LATER_PATCH)
    assert (
        "downgrade" in lab.kubewinch("upgrade", "apply", "v1.34.0", "--dry-run").succeeded().stdout
    )
    assert (
        "is a downgrade" in lab.start_roll("--dry-run", version="1.34.0").wait().succeeded().stdout
    )
    result = lab.start_roll("-o", "json", version="1.34.0").wait().succeeded()
    assert started(result, "kubelet") == ["w1", "cp1"]
    assert (
        events(result, "finished", "kubelet")[-1]["time"]
        < events(result, "started", "control-plane")[0]["time"]
    )
    lab.assert_runs("1.34.0")
    assert lab.kubelets() == {"cp1": "1.34.0", "w1": "1.34.0"}
    assert lab.addon_tags()["kube-proxy"] == "v1.34.0"


def test_roll_at_its_prompt_keeps_every_other_run_out(fresh: Lab) -> None:
    silent = ("bash", "-c", 'exec "$@" < <(sleep 90)', "bash")
    first = fresh.start_roll(before=silent, asks=True)
    first.run_until(lambda: first.printed("[y/N]"))
    assert first.printed(f"Upgrade kubernetes-admin@kubernetes (https://{GATEWAY}:6443) to v{NEW}?")

    direct = fresh.state / "direct.conf"
    direct.write_text(fresh.kubeconfig.read_text().replace(GATEWAY, address("cp1")))
    assert "another roll" in fresh.start_roll(f"--kubeconfig={direct}").wait().failed(REFUSED)
    time.sleep(62)
    assert "held by a roll from" in fresh.kubewinch(*APPLY).failed(REFUSED)
    assert "not confirmed" in first.wait().failed(FAILED, within=ROLL_LIMIT_S)
    fresh.assert_runs(OLD)
