"""Upgrades that take the target's files from its own kubeadm."""

import json
from pathlib import Path

import oracle
from bases import MINORS, NEW, OLDEST
from driver import APPLY, DRY_RUN, REFUSED, Lab
from faults import altered_kubeadm
from kubelab.earlier import kubewinch_without_tables_after
from kubelab.layout import minor, released
from observe import SECTIONS, assert_same, cluster_state, nothing_changes


def test_every_minor_ends_as_with_kubeadm_and_keeps_a_hand_edit(lab: Lab) -> None:
    def upgrade(version: str) -> None:
        flag = f"--kubeadm={released(version, 'kubeadm')}"
        lab.kubewinch("upgrade", "apply", f"v{version}", "--yes", flag).succeeded()
        lab.assert_runs(version)
        lab.kubewinch("upgrade", "node", flag, node="w1").succeeded()

    expected, edit = oracle.load_every_minor(lab), "--kube-api-qps=77"
    lab.fresh(OLDEST)
    lab.edit_pod("kube-scheduler", lambda pod: pod["spec"]["containers"][0]["command"].append(edit))
    states = oracle.upgrade_every_minor(lab, upgrade)
    for version in MINORS:
        scheduler = states[version]["manifests"]["cp1 kube-scheduler.yaml"]
        scheduler["spec"]["containers"][0]["command"].remove(edit)
    assert_same(states, expected)


def test_altered_kubeadm_is_followed_in_the_preview_and_on_the_node(
    fresh: Lab, tmp_path: Path
) -> None:
    fresh.install(altered_kubeadm(tmp_path / "altered"))
    flag, types = "--kubeadm=/lab/bin/altered", "InternalIP,Hostname,ExternalIP"
    with nothing_changes(fresh, own_state=True):
        assert types in fresh.kubewinch(*DRY_RUN, flag).succeeded().stdout
    fresh.kubewinch(*APPLY, flag).succeeded()
    fresh.assert_runs(NEW)
    assert types in fresh.on("cp1", "pgrep", "-a", "kube-apiserver")
    assert "171Mi" in json.dumps(fresh.get("deploy/coredns")["spec"])
    assert "Nothing to change" in fresh.kubewinch(*APPLY, flag).succeeded().stdout


def test_release_that_the_tables_lack_is_rolled_as_kubeadm_would(
    kubeadm: oracle.Oracle, fresh: Lab
) -> None:
    """The best evidence about the next release: a build that has never heard of the newest one."""
    binary = kubewinch_without_tables_after(minor(NEW) - 1)
    fresh.install(binary, "kubewinch")
    assert f"install kubeadm v{NEW}" in fresh.kubewinch(*APPLY).failed(REFUSED)

    removed = "KUBELET_EXTRA_ARGS=--register-schedulable=true\n"
    with fresh.temporarily("/etc/default/kubelet", removed, "w1"), nothing_changes(fresh):
        error = fresh.start_roll(binary=binary).wait().failed(REFUSED, within=120)
    assert f"kubelet v{NEW} has no flag --register-schedulable" in error

    # Only the image can tell that this gate is locked, and a preview pulls none.
    with fresh.restoring("kubeadm-config"):
        config = fresh.stored_config()
        config["scheduler"] = {"extraArgs": [{"name": "feature-gates", "value": "NodeSwap=false"}]}
        fresh.store_config(config)
        with nothing_changes(fresh):
            preview = fresh.start_roll("--dry-run", binary=binary).wait().succeeded()
            error = fresh.start_roll(binary=binary).wait().failed(REFUSED, within=180)
    assert f"kube-scheduler v{NEW} has not judged its flags" in preview.output
    assert f"kube-scheduler v{NEW} locks the feature gate NodeSwap" in error

    result = fresh.start_roll(binary=binary).wait().succeeded()
    assert f"kubeadm v{NEW}" in result.stdout
    assert "not done" not in result.output
    fresh.settle()
    assert set(fresh.kubelets().values()) == {NEW}
    state = cluster_state(fresh)
    for section in SECTIONS:
        assert_same(state[section], kubeadm.state[section])
