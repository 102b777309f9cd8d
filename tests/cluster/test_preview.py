"""plan, diff and --dry-run show what would happen, and write nothing."""

import json
from typing import Any

import pytest
import yaml

from bases import NEW, OLD, SUFFIX
from driver import APPLY, DRY_RUN, FAILED, INVALID, Lab, kubeadm_document
from observe import assert_same, audited_writes, nothing_changes
from oracle import Oracle

pytestmark = pytest.mark.quick


def restricted(ours: Any, theirs: Any) -> Any:
    """Removes the fields that kubewinch adds to kubeadm's document."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return {key: restricted(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()}
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return list(map(restricted, ours, theirs))
    return ours


def without_the_tool(plan: Any) -> Any:
    for upgrade in plan["availableUpgrades"]:
        upgrade["components"] = [one for one in upgrade["components"] if one["name"] != "kubeadm"]
    return plan


@pytest.mark.parametrize("form", ["json", "yaml"])
def test_plan_is_kubeadms_document(kubeadm: Oracle, shared: Lab, form: str) -> None:
    printed = shared.kubewinch("upgrade", "plan", f"v{NEW}", "-o", form).succeeded().stdout
    ours = without_the_tool(json.loads(printed) if form == "json" else yaml.safe_load(printed))
    theirs = without_the_tool(kubeadm.plan)
    assert_same(restricted(ours, theirs), theirs)


def test_offline_plan_finds_the_next_minor(shared: Lab) -> None:
    plan = shared.kubewinch("upgrade", "plan", "--offline").succeeded().stdout
    assert f"v{OLD}" in plan
    assert "upgrade apply v1.34." in plan


def test_plan_shows_the_path_over_several_minors(shared: Lab) -> None:
    plan = shared.kubewinch("upgrade", "plan", "v1.37.0").succeeded().stdout
    for expected in ("v1.34.", "v1.35.", "v1.36.", "v1.37.0 (untried)"):
        assert expected in plan


@pytest.mark.parametrize(
    ("node", "argv"),
    [
        ("cp1", ("upgrade", "plan", f"v{NEW}")),
        ("cp1", ("upgrade", "diff", f"v{NEW}")),
        ("cp1", DRY_RUN),
        ("cp1", ("upgrade", "node", "--dry-run")),
        ("w1", ("upgrade", "node", "--dry-run")),
    ],
    ids=["plan", "diff", "apply", "node-on-control-plane", "node-on-worker"],
)
def test_preview_writes_nothing(shared: Lab, node: str, argv: tuple[str, ...]) -> None:
    with nothing_changes(shared, own_state=True), audited_writes(shared) as writes:
        shared.kubewinch(*argv, node=node).succeeded()
    assert writes == []


def test_diff_covers_etcd_addons_and_patches(shared: Lab) -> None:
    shared.write("/root/diff/etcd.yaml", {"metadata": {"labels": {"patched": "by-diff"}}})
    diff = shared.kubewinch("upgrade", "diff", f"v{NEW}", "--patches=/root/diff").succeeded()
    added = "\n".join(line for line in diff.stdout.splitlines() if line.lstrip().startswith("+"))
    images = ("etcd:3.6.5-0", f"kube-apiserver:v{NEW}", f"kube-proxy:v{NEW}", "coredns:v1.12.1")
    for expected in (*images, "patched: by-diff", f"kubernetesVersion: v{NEW}"):
        assert expected in added


def test_dry_run_is_short_enough_to_read(shared: Lab) -> None:
    output = shared.kubewinch(*DRY_RUN).succeeded().output
    assert f"kube-apiserver:v{NEW}" in output
    assert len(output.splitlines()) <= 220


@pytest.mark.parametrize("answer", ["", "n\n"], ids=["end-of-input", "no"])
def test_prompt_without_a_yes_changes_nothing(shared: Lab, answer: str) -> None:
    with nothing_changes(shared):
        result = shared.kubewinch("upgrade", "apply", f"v{NEW}", stdin=answer)
    assert result.status == FAILED
    assert "[y/N]" in result.output


@pytest.mark.parametrize("kind", ["Upgrade", "Init", "Cluster"])
def test_node_is_found_whatever_the_config_file_holds(shared: Lab, kind: str) -> None:
    """kubernetes/kubeadm#1801: with --config, kubeadm used the host name as the Node name."""
    documents = {
        "Upgrade": kubeadm_document("UpgradeConfiguration"),
        "Init": kubeadm_document("InitConfiguration", "v1beta3"),
        "Cluster": shared.stored_config(),
    }
    config = shared.write("/root/config.yaml", documents[kind])
    assert f"cp1{SUFFIX}" in shared.kubewinch(*DRY_RUN, "--config", config).succeeded().output


def test_worker_is_found_with_only_its_kubelets_rights(shared: Lab) -> None:
    config = shared.write("/root/config.yaml", kubeadm_document("UpgradeConfiguration"), "w1")
    result = shared.kubewinch("upgrade", "node", "--dry-run", "--config", config, node="w1")
    assert f"w1{SUFFIX}" in result.succeeded().output


def test_file_that_built_the_cluster_is_accepted(shared: Lab) -> None:
    """The `kubeadm init` file lacks the stored defaults, and has kinds that an upgrade ignores."""
    result = shared.kubewinch(*DRY_RUN, "--config=/root/kubeadm.yaml").succeeded()
    assert "KubeProxyConfiguration" in result.stderr


def test_node_name_that_contradicts_the_credential_is_an_error(shared: Lab) -> None:
    document = kubeadm_document("InitConfiguration", nodeRegistration={"name": f"w1{SUFFIX}"})
    config = shared.write("/root/config.yaml", document)
    with nothing_changes(shared):
        error = shared.kubewinch(*APPLY, "--config", config).failed(FAILED, INVALID)
    assert f"w1{SUFFIX}" in error
    assert f"cp1{SUFFIX}" in error
