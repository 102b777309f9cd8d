"""The benchmarks on thousands of Node objects: `upgrade plan`, and a simulated roll."""

import hashlib
import json
import os
import re
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from kubelab import crowd
from kubelab.cluster import Cluster
from kubelab.packages import kubernetes
from kubelab.probe import enter_network
from kubelab.process import LabError
from kubelab.workstation import roll_argv

SIZES = (500, 5000)
# From the first of these on, as many nodes are in flight as a roll allows.
ROLL_SIZES = (1000, 2500, 5000)
# Runs the real ssh, and keeps each of the agent's replies in a file.
RECORDING_SSH = """#!/bin/bash
set -o pipefail
case ${!#} in *serve*) /usr/bin/ssh "$@" | tee "$REPLIES/$$" ;; *) exec /usr/bin/ssh "$@" ;; esac
"""
# Stands in for ssh and answers as a worker would. A job is passed on to `act_as_kubelets`.
SIMULATED_SSH = """#!/bin/sh
for word; do address=$script; script=$word; done
case $address in 127.1.*) ;; *) exec /usr/bin/ssh "$@" ;; esac
case $script in
  *uname*) printf 'machine x86_64\\n%s /var/lib/kubewinch/roll/agent\\n' "$AGENT_SUM"; exit ;;
  *serve*) read -r call ;;
  *) exit ;;
esac
case $call in
  '{"call":"inspect"'*) printf '%s%s\\n' "$PREFIX" "$REPORT" ;;
  '{"call":"stage"'*) echo "$PREFIX"'{"Ok":[]}' ;;
  *) echo "$address" >"$KUBELETS"; echo "$PREFIX"'{"Ok":{"id":"","kubelet_is_intact":true}}' ;;
esac
"""


@dataclass(frozen=True)
class Usage:
    seconds: float
    mebibytes: float
    output: str


def timed(argv: list[str], log: Path, env: dict[str, str] | None = None) -> Usage:
    with log.open("w") as out:
        start = time.monotonic()
        child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=out, stderr=out, env=env)
        peak = 0
        # The kernel's own count would include this script, which the child was forked from.
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            has_started = not re.match(r"Name:\t(python|nsenter)", status)
            if has_started and (found := re.search(r"VmHWM:\s+(\d+)", status)):
                peak = int(found[1])
            time.sleep(0.002 if time.monotonic() < start + 10 else 0.2)
    if child.returncode:
        raise LabError(f"{' '.join(argv)} failed; see {log}")
    return Usage(time.monotonic() - start, peak / 1024, log.read_text())


def on_control_plane(cluster: Cluster) -> list[str]:
    """A prefix that runs a command in cp1 as a direct child, so that its memory can be read."""
    return ["nsenter", "--target", str(cluster.pid("cp1")), "--mount", "--net", "--uts"]


def plan(
    cluster: Cluster, binaries: dict[str, Path], old: str, new: str, runs: int, logs: Path
) -> None:
    """`binaries` has kubewinch, and any earlier commit of it."""
    programs = {"kubeadm": kubernetes(new) / "kubeadm", **binaries}
    tools = {tool: f"/lab/bin/timed-{tool}" for tool in programs}
    for tool, file in programs.items():
        cluster.install(file, f"timed-{tool}")
    print("| Nodes | Tool | Time, memory | Time ratio | Memory ratio |\n|---|---|---|---|---|")
    present = 0
    for size in (0, *SIZES):
        if size == SIZES[0]:
            crowd.disable_node_controllers(cluster)
        if size:
            crowd.add_nodes(cluster, range(present, size), old)
            crowd.patch_nodes(cluster, [0], "/status", crowd.reporting("1.30.3"))
        present = size
        time.sleep(10)
        usages: dict[str, list[Usage]] = {tool: [] for tool in tools}
        for _ in range(runs):
            for tool, program in tools.items():
                argv = [*on_control_plane(cluster), program, "upgrade", "plan", f"v{new}"]
                usages[tool].append(timed(argv, logs / f"plan-{tool}-{size}.log"))
                # kubeadm leaves a Job, whose cleanup would slow whichever tool comes next.
                time.sleep(3 if tool == "kubeadm" else 0)
        if size and f"than v{new}, on {crowd.name_of(0)}\n" not in usages["kubewinch"][0].output:
            raise LabError("the plan does not name the one kubelet that is too old")
        seconds = [median(one.seconds for one in usages[tool]) for tool in tools]
        memory = [median(one.mebibytes for one in usages[tool]) for tool in tools]
        for tool, s, m in zip(tools, seconds, memory, strict=True):
            cells = f"{s:.2f} s, {m:.0f} MiB | {seconds[0] / s:.1f} | {memory[0] / m:.1f}"
            print(f"| {size + len(cluster.nodes())} | {tool} | {cells} |", flush=True)


def act_as_kubelets(cluster: Cluster, pipe: Path, version: str) -> None:
    enter_network(cluster.netns)
    # Opened for writing too, so that it does not end whenever a writer does.
    with os.fdopen(os.open(pipe, os.O_RDWR)) as requests:
        client = crowd.Client(cluster)
        for line in requests:
            third, fourth = map(int, line.split(".")[2:])
            name = crowd.name_of(third * 250 + fourth - 1)
            client.send("PATCH", f"/api/v1/nodes/{name}/status", crowd.reporting(version))


def api_calls(cluster: Cluster) -> int:
    """Calls on the kinds that a roll uses, from anyone. The coordinator makes nearly all."""
    metrics = cluster.kubectl("get", "--raw", "/metrics")
    kinds = "nodes|pods|leases|events|configmaps|daemonsets"
    pattern = rf'(?m)^apiserver_request_total\{{.*resource="(?:{kinds})".*\}} (\S+)$'
    return int(sum(map(float, re.findall(pattern, metrics))))


def environment_with_ssh(folder: Path, script: str) -> dict[str, str]:
    """Makes `folder`, and returns an environment in which `script` is the ssh on the PATH."""
    folder.mkdir()
    (folder / "ssh").write_text(script)
    (folder / "ssh").chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}


def roll_real_nodes(cluster: Cluster, binary: Path, new: str, logs: Path) -> str:
    """Returns the worker's first reply to an inspection, which the simulated workers repeat.

    It is recorded because the agent's protocol changes between commits.
    """
    replies = cluster.state / "replies"
    replies.mkdir()
    env = environment_with_ssh(cluster.state / "recording", RECORDING_SSH)
    argv = roll_argv(cluster, binary, new, "--yes")
    timed(argv, logs / "simulated-setup.log", env | {"REPLIES": str(replies)})
    for file in sorted(replies.iterdir(), key=lambda file: file.stat().st_mtime):
        for line in file.read_text().splitlines():
            if '"control_plane":null' in line:
                return line
    raise LabError("no worker replied to an inspection")


def record_and_status(cluster: Cluster, binary: Path, size: int, logs: Path) -> str:
    """The size of the newest roll's record, and the median time of `cluster status`."""
    argv = cluster.net_argv(binary, "cluster", "status", f"--kubeconfig={cluster.kubeconfig}")
    usages = [timed([*argv, "-o", "json"], logs / f"status-{size}.log") for _ in range(3)]
    status = json.loads(usages[0].output)
    if sum(node["state"] == "passed" for node in status["nodes"]) != size:
        raise LabError("the record does not list every simulated worker as passed")
    name = f"configmap/kubewinch-roll-{status['run']}"
    record = cluster.kubectl("get", "-n", "kube-system", name, "-o", "json")
    return f"{len(record) / 1024:.0f} KiB | {median(one.seconds for one in usages):.2f} s"


def simulated_roll(cluster: Cluster, binary: Path, old: str, new: str, logs: Path) -> None:
    """The real nodes are rolled first. Then only simulated workers are left to do."""
    prefix, _, reply = roll_real_nodes(cluster, binary, new, logs).partition(":")
    report = json.loads(reply)
    # A simulated worker has no files to upload to.
    report["Ok"]["kubelet"]["unpackaged"] = []
    crowd.disable_node_controllers(cluster)
    folder = cluster.state / "simulation"
    env = environment_with_ssh(folder, SIMULATED_SSH) | {
        "KUBELETS": str(folder / "kubelets"),
        "AGENT_SUM": hashlib.sha256(binary.read_bytes()).hexdigest(),
        "PREFIX": f"{prefix}:",
        "REPORT": json.dumps(report),
    }
    os.mkfifo(folder / "kubelets")
    print("| Simulated workers | Time | API calls | Coordinator's memory | Record | Status |")
    print("|---|---|---|---|---|---|")
    present = 0
    arguments = (cluster, folder / "kubelets", new)
    threading.Thread(target=act_as_kubelets, args=arguments, daemon=True).start()
    for size in ROLL_SIZES:
        crowd.patch_nodes(cluster, range(present), "/status", crowd.reporting(old))
        crowd.add_nodes(cluster, range(present, size), old)
        present, calls = size, api_calls(cluster)
        argv = roll_argv(cluster, binary, new, "--yes", "--output=json")
        usage = timed(argv, logs / f"simulated-{size}.log", env)
        if len(json.loads(usage.output.splitlines()[-1])["kubelets"]) != size:
            raise LabError("not every simulated worker was rolled")
        calls = api_calls(cluster) - calls
        cells = f"{usage.seconds:.0f} s | {calls} | {usage.mebibytes:.0f} MiB"
        print(
            f"| {size} | {cells} | {record_and_status(cluster, binary, size, logs)} |", flush=True
        )
