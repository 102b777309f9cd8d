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
# It answers as a node would. Asked to replace a kubelet, it tells `act_as_kubelets` to report that.
SIMULATED_SSH = """#!/bin/sh
for word; do address=$script; script=$word; done
case $address in 127.1.*) ;; *) exec /usr/bin/ssh "$@" ;; esac
case $script in
  *uname*) printf 'machine x86_64\\n%s /var/lib/kubewinch/roll/kubewinch\\n' "$AGENT_SUM"; exit ;;
  *serve*) read -r call ;;
  *) exit ;;
esac
case $call in
  *'"describe"'*) echo "$MARK"'{"Ok":{}}' ;;
  *'"stage"'*) echo "$MARK"'{"Ok":[]}' ;;
  *) echo "$address" >"$KUBELETS"; echo "$MARK"'{"Ok":{"id":"","error":null,"intact":false}}' ;;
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


def plan(cluster: Cluster, binary: Path, old: str, new: str, runs: int, logs: Path) -> None:
    """Both tools run in cp1's namespaces, as direct children, so that their memory can be read."""
    cluster.install(binary, "kubewinch")
    cluster.install(kubernetes(new) / "kubeadm", "kubeadm-new")
    enter = ["nsenter", "--target", str(cluster.pid("cp1")), "--mount", "--net", "--uts"]
    tools = {"kubeadm": "/lab/bin/kubeadm-new", "kubewinch": "/lab/bin/kubewinch"}
    print("| Nodes | kubeadm | kubewinch | Time ratio | Memory ratio |\n|---|---|---|---|---|")
    present = 0
    for size in (0, *SIZES):
        if size == SIZES[0]:
            crowd.quieten_controllers(cluster)
        if size:
            crowd.add_nodes(cluster, range(present, size), old)
            crowd.patch_nodes(cluster, [0], "/status", crowd.reporting("1.30.3"))
        present = size
        time.sleep(10)
        usages: dict[str, list[Usage]] = {tool: [] for tool in tools}
        for _ in range(runs):
            for tool, program in tools.items():
                argv = [*enter, program, "upgrade", "plan", f"v{new}"]
                usages[tool].append(timed(argv, logs / f"plan-{tool}-{size}.log"))
        if size and f"than v{new}, on {crowd.name_of(0)}\n" not in usages["kubewinch"][0].output:
            raise LabError("the plan does not name the one kubelet that is too old")
        seconds = [median(one.seconds for one in usages[tool]) for tool in tools]
        memory = [median(one.mebibytes for one in usages[tool]) for tool in tools]
        cells = (f"{s:.2f} s, {m:.0f} MiB" for s, m in zip(seconds, memory, strict=True))
        ratios = f"{seconds[0] / seconds[1]:.1f} | {memory[0] / memory[1]:.1f}"
        print(f"| {size + len(cluster.nodes())} | {' | '.join(cells)} | {ratios} |", flush=True)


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
    """Calls on Nodes, Pods and Leases, from anyone: the coordinator makes nearly all of them."""
    metrics = cluster.kubectl("get", "--raw", "/metrics")
    pattern = r'(?m)^apiserver_request_total\{.*resource="(?:nodes|pods|leases)".*\} (\S+)$'
    return int(sum(map(float, re.findall(pattern, metrics))))


def simulated_roll(cluster: Cluster, binary: Path, old: str, new: str, logs: Path) -> None:
    """The real nodes are rolled first. Then only simulated workers are left to do."""
    timed(roll_argv(cluster, binary, new, "--yes"), logs / "simulated-setup.log")
    crowd.quieten_controllers(cluster)
    folder = cluster.state / "simulation"
    folder.mkdir()
    (folder / "ssh").write_text(SIMULATED_SSH)
    (folder / "ssh").chmod(0o755)
    os.mkfifo(folder / "kubelets")
    version = json.loads(subprocess.check_output([binary, "version", "-o", "json"]))["version"]
    env = os.environ | {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "KUBELETS": str(folder / "kubelets"),
        "AGENT_SUM": hashlib.sha256(binary.read_bytes()).hexdigest(),
        "MARK": f"kubewinch-agent-{version[1:]}:",
    }
    print("| Simulated workers | Time | API calls | Coordinator's memory |\n|---|---|---|---|")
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
        print(
            f"| {size} | {usage.seconds:.0f} s | {calls} | {usage.mebibytes:.0f} MiB |", flush=True
        )
