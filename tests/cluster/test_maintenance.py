"""Hooks, reboots and pauses, and the example hooks of the manual."""

import hashlib
import shlex
import signal
from pathlib import Path

import pytest
import yaml

from bases import NEW, OLD, SIX_NODES, SUFFIX, TWO_WORKERS
from driver import FAILED, REFUSED, WORK_LEFT, Lab
from kubelab.kubeadm import LAB_ETCD
from kubelab.layout import GATEWAY, address
from kubelab.packages import install_on_host
from kubelab.probe import probe
from kubelab.process import run, wait_for
from kubelab.workstation import NODE_PORT, calling, deploy
from observe import nothing_changes
from roll_events import ROLL_LIMIT_S, at, drained, events, started

JSON = ("-o", "json")
EXAMPLES = Path(__file__).parents[2] / "docs/examples"


def example(name: str) -> str:
    return (EXAMPLES / name).read_text()


def boot_ids(lab: Lab) -> dict[str, str]:
    return {node: lab.on(node, "cat", "/proc/sys/kernel/random/boot_id") for node in lab.nodes()}


def rebooted(lab: Lab, before: dict[str, str]) -> list[str]:
    return [node for node, now in boot_ids(lab).items() if now != before[node]]


def start_ingress(lab: Lab) -> str:
    """Balances the Service over the workers. Returns the variable that the example hooks read."""
    install_on_host(["socat"])
    socket, config = lab.state / "ingress.sock", lab.state / "ingress.cfg"
    servers = (f"  server {n} {address(n)}:{NODE_PORT} check inter 500" for n in ("w1", "w2", "w3"))
    timeouts = (f"  timeout {side} 5s" for side in ("connect", "client", "server"))
    start = (f"global\n  maxconn 100\n  stats socket {socket} level admin", "listen ingress")
    lines = (*start, f"  bind {GATEWAY}:{NODE_PORT}", "  retries 0", *timeouts, *servers, "")
    config.write_text("\n".join(lines))
    lab.daemon("ingress", "haproxy", "-db", "-f", config)
    wait_for("HAProxy", lambda: lab.net("curl", "-fsS", f"http://{GATEWAY}:{NODE_PORT}"), 30)
    return f"HAPROXY_SOCKET={socket}"


@pytest.mark.alone
def test_one_command_upgrades_patches_and_reboots_six_nodes(lab: Lab) -> None:
    lab.fresh(SIX_NODES)
    deploy(lab, "web", replicas=2, min_available=1)
    hooks = lab.hooks(
        before_drain=example("haproxy/before-drain"),
        after_uncordon=example("haproxy/after-uncordon"),
        on_node="env | grep ^KUBEWINCH_ | sort >>/root/hook; systemctl restart containerd",
    )
    variable, before, results = start_ingress(lab), boot_ids(lab), []

    def roll() -> int:
        flags = (hooks, "--reboot=always", LAB_ETCD, *JSON)
        results.append(lab.start_roll(*flags, before=("env", variable)).wait(900))
        return results[0].status

    with calling(lab, GATEWAY) as calls:
        report = probe(lab, roll)
    print(report, calls)
    [result] = results
    assert sorted(drained(result.succeeded())) == rebooted(lab, before) == lab.nodes()
    assert (report.lost_writes, report.longest_write_s <= 2, calls.missed) == (0, True, [])
    assert set(lab.kubelets().values()) == {NEW}
    assert lab.marks() == {}
    context = lab.kubectl("config", "current-context").strip()
    server = lab.kubectl("config", "view", "--minify", "-ojsonpath={..server}")
    uid = lab.kubectl("get", "namespace/kube-system", "-ojsonpath={.metadata.uid}")
    shared = {
        "CLUSTER": f"{context} ({server})",
        "CLUSTER_UID": uid,
        "RUN": lab.roll_status()["run"],
    }
    for node, role in (("cp2", "control-plane"), ("w3", "worker")):
        values = shared | {"FROM": f"v{OLD}", "TO": f"v{NEW}", "NODE": node, "ROLE": role}
        expected = [f"KUBEWINCH_{name}={value}" for name, value in values.items()]
        assert sorted(lab.on(node, "cat", "/root/hook").splitlines()) == sorted(expected)


def test_failing_hook_hanging_hook_and_dead_node_each_stop_the_roll(fresh: Lab) -> None:
    lab, before, paged = fresh, boot_ids(fresh), fresh.state / "paged"
    with nothing_changes(lab, own_state=True):
        error = lab.start_roll(lab.hooks(on_node="#!/usr/bin/no-such\n")).wait().failed(REFUSED)
    assert "needs /usr/bin/no-such" in error

    hooks = lab.hooks(
        on_node="echo checking; echo mirror is down >&2; exit 3",
        on_failure=f'echo "$KUBEWINCH_ERROR" >>{paged}',
    )
    flags = (hooks, "--hook-timeout=5s", "--reboot=always")
    result = lab.start_roll(*flags).wait()
    error = result.failed(FAILED, within=ROLL_LIMIT_S)
    assert f"w1{SUFFIX}: hook on-node failed (exit status: 3)" in error
    assert "mirror is down" in error
    assert f"w1{SUFFIX}: hook on-node | checking" in result.stderr
    assert (lab.marks(), lab.kubelets()["w1"]) == ({"w1": "ours"}, OLD)

    lab.hooks(on_node="sleep 999")
    assert "hook on-node did not end in 5 s" in lab.start_roll(*flags).wait().failed(
        FAILED, within=90
    )
    assert "sleep 999" not in lab.on("w1", "ps", "ax")

    lab.hooks(on_node="echo ran >>/root/hook")
    lab.on("w1", "ln", "-sf", "/dev/null", "/etc/systemd/system/lab-reboot.service")
    lab.on("w1", "systemctl", "daemon-reload")
    error = (
        lab.start_roll(*flags, "--reboot-timeout=30s").wait().failed(FAILED, within=ROLL_LIMIT_S)
    )
    assert f"w1{SUFFIX}: after 30 s it has not come back" in error
    assert "stays cordoned" in error
    assert lab.get(f"node/w1{SUFFIX}")["spec"]["unschedulable"]
    assert len(paged.read_text().splitlines()) == 3

    # The coordinator dies as the only control plane goes down, and the rerun finds no API.
    lab.halt("w1")
    lab.boot("w1")
    after_w1 = boot_ids(lab)
    killed = lab.start_roll(*flags, *JSON)
    killed.run_until(lambda: killed.printed(at("cp1", "reboot")))
    killed.run_until(lab.path("cp1", "/var/lib/lab-reboot").exists)
    killed.send(signal.SIGKILL)
    assert "the API will be away" in killed.wait().stdout
    lab.start_roll(*flags).wait().succeeded()
    assert (rebooted(lab, before), rebooted(lab, after_w1)) == (["cp1", "w1"], ["cp1"])
    assert [lab.on(node, "cat", "/root/hook") for node in lab.nodes()] == ["ran\n"] * 2
    assert (lab.kubelets(), lab.marks()) == ({"cp1": NEW, "w1": NEW}, {})


def test_deadline_and_canary_pause_and_the_printed_command_finishes(lab: Lab) -> None:
    lab.fresh(TWO_WORKERS)
    lab.kubectl("label", "node", f"w2{SUFFIX}", "tier=test")
    for flags, upgraded in (
        (("--deadline=30s", "--pause=30s"), []),
        (("--stop-after", "canary", "--canary=tier=test"), ["w2"]),
    ):
        result = lab.start_roll(*flags, *JSON).wait()
        [summary] = events(result, "summary")
        assert (result.status, summary["result"]) == (WORK_LEFT, "paused")
        assert [node for node, version in lab.kubelets().items() if version == NEW] == upgraded
        assert (lab.roll_status()["state"], lab.marks()) == ("paused", {})
        lab.assert_runs(NEW)
    last = lab.spawn("", *shlex.split(summary["continueWith"])).wait().succeeded()
    assert drained(last) == ["cp1", "w1"]
    assert "1 of 2 done, about" in last.stderr
    status = lab.roll_status()
    assert (status["state"], len(status["attempts"])) == ("done", 3)


def publish_packages(lab: Lab, node: str, versions: dict[str, str]) -> None:
    """Makes a folder on the node its only apt source. The package `libc-fix` asks for a reboot."""
    folder, index = lab.path(node, "/srv/apt"), ""
    folder.mkdir(exist_ok=True)
    for name, version in versions.items():
        tree, file = lab.state / f"{name}-{version}/DEBIAN", folder / f"{name}-{version}.deb"
        tree.mkdir(parents=True, exist_ok=True)
        control = f"Package: {name}\nVersion: {version}\nArchitecture: all\n"
        control += "Maintainer: lab\nDescription: stand-in\n"
        (tree / "control").write_text(control)
        if (name, version) == ("libc-fix", "2"):
            (tree / "postinst").write_text("#!/bin/sh\ntouch /run/reboot-required\n")
            (tree / "postinst").chmod(0o755)
        run("dpkg-deb", "--build", tree.parent, file)
        index += f"{control}Filename: ./{file.name}\nSize: {file.stat().st_size}\n"
        index += f"SHA256: {hashlib.sha256(file.read_bytes()).hexdigest()}\n\n"
    (folder / "Packages").write_text(index)
    lab.write("/etc/apt/sources.list", "deb [trusted=yes] file:/srv/apt ./\n", node)


def test_patch_night_with_the_example_hooks(fresh: Lab) -> None:
    lab, before = fresh, boot_ids(fresh)
    publish_packages(lab, "w1", {"libc-fix": "1"})
    lab.on("w1", "dpkg", "-i", "/srv/apt/libc-fix-1.deb")
    for node in lab.nodes():
        publish_packages(lab, node, {"libc-fix": "2", "containerd.io": "2.1.5-1"})

    flags = ("--all-nodes", "--reboot=if-required", *JSON)
    result = lab.sync(lab.hooks(on_node=example("apt/on-node")), *flags).succeeded()
    assert drained(result) == ["w1", "cp1"]
    assert started(result, "reboot") == rebooted(lab, before) == ["w1"]
    lines = [one["line"] for one in events(result, "output", "on-node")]
    assert "Setting up libc-fix (2) ..." in lines

    result = lab.sync(lab.hooks(on_node=example("containerd/on-node")), *flags).succeeded()
    assert started(result, "reboot") == []
    for node in lab.nodes():
        assert lab.on(node, "apt-mark", "showhold") == "containerd.io\n"
    assert (lab.kubelets(), lab.marks()) == ({"cp1": OLD, "w1": OLD}, {})


def test_hook_is_not_over_until_a_lost_etcd_sandbox_is_replaced(fresh: Lab) -> None:
    """containerd can lose a sandbox when it restarts, and the kubelet then restarts the pod."""
    labels = (
        'labels."io.cri-containerd.kind"==sandbox,'
        f'labels."io.kubernetes.pod.name"=="etcd-cp1{SUFFIX}"'
    )
    # containerd calls a killed sandbox ready until it has deleted its task, which load delays.
    hook = f"""
for sandbox in $(ctr -n k8s.io containers list -q '{labels}'); do
  ctr -n k8s.io tasks kill -s KILL "$sandbox" || true
  while ctr -n k8s.io tasks list -q | grep -qx "$sandbox"; do sleep 0.05; done
done
sleep 0.2
"""
    old = fresh.on("cp1", "pgrep", "-x", "etcd")
    roll = fresh.start_sync(fresh.hooks(on_node=hook), "--all-nodes", *JSON)
    roll.run_until(lambda: roll.printed(at("cp1", "kubelet")))
    assert fresh.on("cp1", "pgrep", "-x", "etcd") != old
    roll.wait().succeeded()


def test_kubelet_that_a_hook_replaced_is_noticed_before_the_reboot(fresh: Lab) -> None:
    replace = f"install /lab/release/v{NEW}/bin/linux/amd64/kubelet /usr/bin/kubelet"
    flags = (fresh.hooks(on_node=replace), "--all-nodes", "--reboot=always", *JSON)
    result = fresh.sync(*flags)
    assert NEW in result.failed(FAILED, REFUSED, within=ROLL_LIMIT_S)
    assert started(result, "reboot") == []
    assert (fresh.kubelets(), fresh.marks()) == ({"cp1": OLD, "w1": OLD}, {"w1": "ours"})
    fresh.sync(fresh.hooks(on_node="true"), "--all-nodes").succeeded()
    assert OLD in fresh.on("w1", "kubelet", "--version")
    assert (fresh.kubelets(), fresh.marks()) == ({"cp1": OLD, "w1": OLD}, {})


def test_hooks_and_the_health_check_act_on_the_chosen_context(fresh: Lab) -> None:
    """The current context is `dev`, which leads to a closed port, and a hook switches to it."""
    config = yaml.safe_load(fresh.kubeconfig.read_text())
    prod, file = config["current-context"], fresh.state / "two-contexts.conf"
    config["clusters"].append({"name": "dev", "cluster": {"server": "http://127.0.0.1:1"}})
    config["contexts"].append({"name": "dev", "context": {"cluster": "dev"}})
    file.write_text(yaml.safe_dump(config | {"current-context": "dev"}))
    kubectl = f"{fresh.state}/kubectl --cache-dir={fresh.state}/kubectl-cache"
    hooks = fresh.hooks(
        before_roll=f"{kubectl} create configmap before && {kubectl} config use-context dev",
        after_roll=f"{kubectl} create configmap after",
    )
    fresh.edit_kubelet_config(maxPods=120)
    flags = (f"--kubeconfig={file}", f"--context={prod}", f"--health-check={kubectl} get nodes")
    fresh.start_sync(hooks, *flags, before=("env", f"KUBECONFIG={file}")).wait().succeeded()
    assert {"configmap/before", "configmap/after"} <= set(
        fresh.kubectl("get", "configmaps", "-n", "default", "-o", "name").split()
    )
