"""An operator's local edits survive an upgrade, as checked on the running components."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest
import yaml

from bases import NEW, SINGLE, SUFFIX
from driver import APPLY, DRY_RUN, KUBELET_CONFIG, PKI, REFUSED, Lab, kubeadm_document
from kubelab.process import wait_for
from observe import assert_same, nothing_changes

CUSTOM_ZONE = "lab.example:53 {\n    grpc . 127.0.0.1:9005\n}\nimport /etc/coredns/*.extra\n"
REMARK = "# OPS-456: dense nodes\n"
PLACEMENT = {"kubernetes.io/os": "linux", "kubernetes.io/hostname": f"w1{SUFFIX}"}


@dataclass(frozen=True)
class Customised:
    corefile: str
    output: str


def edit_api_server(pod: Any) -> None:
    container = pod["spec"]["containers"][0]
    container["command"] += [
        f"--encryption-provider-config={PKI}/encryption.yaml",
        "--service-node-port-range=30000-50000",
    ]
    container["env"] = [{"name": "AUDIT", "value": "on"}, {"name": "KMS_TOKEN", "value": "s3cret"}]
    container["volumeMounts"].append({"name": "scratch", "mountPath": "/scratch"})
    pod["spec"]["volumes"].append({"name": "scratch", "emptyDir": {}})


def customise(lab: Lab) -> str:
    key = {"name": "one", "secret": base64.b64encode(b"k" * 32).decode()}
    resources = [
        {"resources": ["secrets"], "providers": [{"aescbc": {"keys": [key]}}, {"identity": {}}]}
    ]
    encryption = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration"}
    lab.write(f"{PKI}/encryption.yaml", encryption | {"resources": resources})
    lab.edit_pod("kube-apiserver", edit_api_server)
    wait_for(
        "a write", lambda: lab.kubectl("create", "secret", "generic", "kept", "--from-literal=a=b")
    )

    lab.on("w1", "cp", "/etc/resolv.conf", "/etc/resolv-lab.conf")
    own = {"maxPods": 200, "resolvConf": "/etc/resolv-lab.conf"}
    config = yaml.safe_dump(lab.read_yaml(KUBELET_CONFIG, "w1") | own)
    lab.write(KUBELET_CONFIG, config.replace("maxPods", f"{REMARK}maxPods"), "w1")
    lab.on("w1", "chown", "0:4", KUBELET_CONFIG)
    lab.on("w1", "chmod", "640", KUBELET_CONFIG)

    container = {"name": "coredns", "resources": {"limits": {"memory": "512Mi"}}}
    pod = {"containers": [container], "nodeSelector": PLACEMENT}
    patch = json.dumps({"spec": {"replicas": 1, "template": {"spec": pod}}})
    lab.kubectl("patch", "-n", "kube-system", "deploy/coredns", "-p", patch)
    corefile = str(lab.get("cm/coredns")["data"]["Corefile"]) + CUSTOM_ZONE
    lab.set_data("coredns", {"Corefile": corefile})
    lab.kubectl("delete", "-n", "kube-system", "ds/kube-proxy", "--cascade=orphan")
    lab.kubectl("label", "node", f"cp1{SUFFIX}", "node-role.kubernetes.io/master=")
    scheduler = {"extraArgs": [{"name": "kube-api-burst", "value": "77"}]}
    lab.store_config(lab.stored_config() | {"scheduler": scheduler})
    return corefile


@pytest.fixture(scope="module")
def upgraded(lab: Lab) -> Customised:
    lab.fresh(SINGLE)
    corefile = customise(lab)
    lab.kubewinch("upgrade", "diff", f"v{NEW}", "--export-patches=/root/exported").succeeded()
    lab.kubewinch("capture", "/root/capture").succeeded()
    lab.write("/root/dry-run.txt", lab.kubewinch(*DRY_RUN).succeeded().stdout)
    output = lab.kubewinch(*APPLY).succeeded().output
    output += lab.kubewinch("upgrade", "node", node="w1").succeeded().output
    lab.on("w1", "systemctl", "restart", "kubelet")
    lab.settle()
    return Customised(corefile, output)


@pytest.fixture
def restored_configuration(lab: Lab, upgraded: Customised) -> Iterator[None]:
    """Applies the earlier ClusterConfiguration again, because the tests share one cluster."""
    config = lab.stored_config()
    yield
    lab.store_config(config)
    lab.kubewinch(*APPLY, "--on-conflict=use-config").succeeded()


def running(lab: Lab, selector: str) -> Any:
    pods = lab.get("pods", "--selector", selector)["items"]
    return next(pod for pod in pods if "deletionTimestamp" not in pod["metadata"])["spec"]


@pytest.mark.usefixtures("upgraded")
def test_encryption_at_rest_still_works(lab: Lab) -> None:
    assert lab.kubectl("get", "secret/kept", "-o", "jsonpath={.data.a}") == "Yg=="
    stored = lab.etcdctl("get", "/registry/secrets/default/kept")["kvs"][0]["value"]
    assert base64.b64decode(stored).startswith(b"k8s:enc:aescbc:")


@pytest.mark.usefixtures("upgraded")
def test_flag_variable_and_volume_are_in_the_running_api_server(lab: Lab) -> None:
    [container] = lab.containers("cp1", "kube-apiserver")
    spec = json.loads(lab.on("cp1", "ctr", "-n", "k8s.io", "containers", "info", container))["Spec"]
    assert "AUDIT=on" in spec["process"]["env"]
    assert "/scratch" in [mount["destination"] for mount in spec["mounts"]]
    lab.kubectl("create", "service", "nodeport", "high", "--tcp=80", "--node-port=45000")
    lab.assert_runs(NEW)


@pytest.mark.usefixtures("upgraded")
def test_worker_keeps_its_own_settings_comment_owner_and_mode(lab: Lab) -> None:
    assert lab.get(f"node/w1{SUFFIX}")["status"]["capacity"]["pods"] == "200"
    assert lab.read_yaml(KUBELET_CONFIG, "w1")["resolvConf"] == "/etc/resolv-lab.conf"
    assert f"{REMARK}maxPods" in lab.path("w1", KUBELET_CONFIG).read_text()
    assert lab.on("w1", "stat", "-c", "%a %u:%g", KUBELET_CONFIG) == "640 0:4\n"


def test_coredns_keeps_its_resources_placement_and_corefile(lab: Lab, upgraded: Customised) -> None:
    pod = running(lab, "k8s-app=kube-dns")
    assert pod["containers"][0]["image"].endswith(":v1.12.1")
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "512Mi"}
    assert pod["nodeSelector"] == PLACEMENT
    assert lab.get("deploy/coredns")["spec"]["replicas"] == 1
    assert lab.get("cm/coredns")["data"]["Corefile"] == upgraded.corefile


@pytest.mark.usefixtures("upgraded")
def test_removed_kube_proxy_stays_removed_and_labels_stay(lab: Lab) -> None:
    assert lab.get("daemonsets")["items"] == []
    assert "node-role.kubernetes.io/master" in lab.get(f"node/cp1{SUFFIX}")["metadata"]["labels"]


@pytest.mark.usefixtures("upgraded")
def test_flag_that_is_new_in_the_configuration_takes_effect(lab: Lab) -> None:
    assert "--kube-api-burst=77" in lab.on("cp1", "pgrep", "-a", "kube-scheduler")


def test_edits_are_listed_without_their_secrets(upgraded: Customised) -> None:
    for expected in ("Kept", "--encryption-provider-config", "512Mi", "maxPods: 200", "KMS_TOKEN"):
        assert expected in upgraded.output
    assert "s3cret" not in upgraded.output


@pytest.mark.usefixtures("upgraded")
def test_capture_has_no_secret_and_gives_the_same_dry_run_without_root(lab: Lab) -> None:
    capture = lab.path("cp1", "/root/capture/capture.json").read_text()
    for secret in ("s3cret", "PRIVATE KEY", "key-data", base64.b64encode(b"k" * 32).decode()):
        assert secret not in capture
    lab.write("/srv/capture/capture.json", capture, "w1")
    nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    rehearsal = lab.spawn("w1", *nobody, "kubewinch", *DRY_RUN, "--from=/srv/capture").wait()
    assert rehearsal.succeeded().stdout == lab.path("cp1", "/root/dry-run.txt").read_text()


@pytest.mark.usefixtures("upgraded")
def test_kubeadm_makes_the_same_manifest_from_the_exported_patches(lab: Lab) -> None:
    init = kubeadm_document("InitConfiguration", patches={"directory": "/root/exported"})
    config = lab.write("/root/stored.yaml", yaml.safe_dump_all([lab.stored_config(), init]))
    theirs = lab.generated_by_kubeadm("kube-apiserver", f"--config={config}")
    assert_same(lab.manifest("kube-apiserver"), theirs)


@pytest.mark.usefixtures("upgraded")
def test_second_run_changes_nothing(lab: Lab) -> None:
    with nothing_changes(lab):
        assert "Nothing to change" in lab.kubewinch(*APPLY).succeeded().stdout


@pytest.mark.usefixtures("restored_configuration")
def test_record_tells_a_changed_configuration_from_an_edit(lab: Lab) -> None:
    def scheduler_flags(*arguments: dict[str, str]) -> list[str]:
        lab.store_config(lab.stored_config() | {"scheduler": {"extraArgs": list(arguments)}})
        lab.kubewinch(*APPLY).succeeded()
        return [word for word in lab.container("kube-scheduler")["command"] if "burst" in word]

    assert scheduler_flags({"name": "kube-api-burst", "value": "88"}) == ["--kube-api-burst=88"]
    assert scheduler_flags() == []


@pytest.mark.usefixtures("restored_configuration")
def test_conflict_stops_the_run_until_it_is_decided(lab: Lab) -> None:
    lab.edit_pod(
        "kube-scheduler", lambda pod: pod["spec"]["containers"][0]["command"].append("--v=3")
    )
    config = lab.stored_config()
    config["scheduler"]["extraArgs"].append({"name": "v", "value": "2"})
    lab.store_config(config)
    for argv in (DRY_RUN, (*APPLY, "--skip-phases=preflight", "--ignore-preflight-errors=all")):
        with nothing_changes(lab):
            error = lab.kubewinch(*argv).failed(REFUSED)
        for expected in ("base:", "local:  --v=3", "target: --v=2", "--on-conflict"):
            assert expected in error
    assert (
        "Nothing to change" in lab.kubewinch(*APPLY, "--on-conflict=keep-local").succeeded().stdout
    )
    lab.kubewinch(*APPLY, "--on-conflict=use-config").succeeded()
    assert "--v=2" in lab.container("kube-scheduler")["command"]
    reset = lab.kubewinch(*DRY_RUN, "--reset-local-edits").succeeded().stdout
    assert "-    - --encryption-provider-config" in reset
