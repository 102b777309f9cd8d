"""A cluster of one control plane in a QEMU virtual machine, which needs no KVM.

Unlike a container it has its own kernel, with cgroup v2, and killing QEMU drops what that kernel
has not yet written to disk. It is emulated, and so tens of times slower.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from . import kubeadm
from .cluster import Cluster
from .layout import API_PORT, FILES, GATEWAY, RELEASES, SSH_KEY, address
from .packages import debian, install_on_host, kubernetes
from .prepare import NODE_PACKAGES, prepare
from .process import LabError, attempt, remove, run, wait_for

NODE = "cp1"
PACKAGES = f"{NODE_PACKAGES},containerd,linux-image-cloud-amd64,e2fsprogs"
START_LIMIT_S = 900
# On so slow a machine a controller would lose its Lease again and again.
NO_ELECTION = {"extraArgs": [{"name": "leader-elect", "value": "false"}]}


def guest_root() -> Path:
    return debian("vm", "trixie", "minbase", PACKAGES)


class VirtualMachine(Cluster):
    slowness = 5

    def __init__(self) -> None:
        super().__init__("vm")

    def load_balancer_config(self) -> str:
        """It has no health check, whose TLS handshakes would take much of the guest's time."""
        timeouts = "".join(f"  timeout {side} 1h\n" for side in ("connect", "client", "server"))
        server = f"  server {NODE} {address(NODE)}:{API_PORT}\n"
        return f"listen api\n  maxconn 1000\n  bind {GATEWAY}:{API_PORT}\n{timeouts}{server}"

    def exec_argv(self, *node_and_argv: object) -> list[str]:
        node, *argv = map(str, node_and_argv)
        options = ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=error")
        flags = (f"-o{option}" for option in (*options, "ConnectTimeout=60", "BatchMode=yes"))
        login = f"root@{address(node)}"
        return self.net_argv("ssh", "-F/dev/null", "-i", SSH_KEY, *flags, login, shlex.join(argv))

    def install(self, program: Path, name: str = "") -> None:
        copy = f"install -m 755 /dev/stdin /usr/local/bin/{name or program.name} && sync"
        with program.open("rb") as content:
            subprocess.run(self.exec_argv(NODE, "sh", "-c", copy), stdin=content, check=True)

    def boot(self, node: str) -> None:
        install_on_host(["qemu-system-x86"])
        if attempt(*self.net_argv("ip", "link", "show", node)).returncode:
            self.net("ip", "tuntap", "add", node, "mode", "tap")
            self.net("ip", "link", "set", node, "master", "br0", "up")
        [kernel], [initrd] = (
            guest_root().glob(f"boot/{name}-*") for name in ("vmlinuz", "initrd.img")
        )
        self.daemon(
            "qemu",
            *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "Nehalem"),
            *("-smp", 2, "-m", 3072, "-nodefaults", "-display", "none", "-serial", "stdio"),
            *("-kernel", kernel, "-initrd", initrd),
            *("-append", "root=/dev/vda rw console=ttyS0 net.ifnames=0 mitigations=off quiet"),
            *("-drive", f"file={self.folder(node)}/disk,format=raw,if=virtio"),
            *("-nic", f"tap,ifname={node},script=no,downscript=no,model=virtio-net-pci"),
        )
        active = partial(self.on, node, "systemctl", "is-active", "containerd")
        wait_for(f"containerd on {node}", active, START_LIMIT_S)

    def halt(self, node: str) -> None:
        """Cuts the power."""

        def is_running() -> bool:
            return pid in attempt("ip", "netns", "pids", self.netns.name).stdout.split()

        with suppress(FileNotFoundError):
            pid = (self.state / "qemu.pid").read_text()
            if is_running():
                os.kill(int(pid), signal.SIGKILL)
                wait_for("QEMU to end", lambda: not is_running(), 30)

    def save(self, name: str) -> None:
        self.on(NODE, "sync")
        super().save(name)

    def settle(self) -> None:
        self.wait_for_api(NODE, START_LIMIT_S)
        for port in (10257, 10259):
            health = ("curl", "-fsSk", "--max-time", 20, f"https://127.0.0.1:{port}/healthz")
            wait_for(
                f"the controller on port {port}", partial(self.on, NODE, *health), START_LIMIT_S
            )
        ready = ("wait", "--for=condition=Ready", "--all", "--timeout=30s", "nodes")
        wait_for("a Ready node", partial(self.kubectl, *ready), START_LIMIT_S)


def build_disk(vm: VirtualMachine, version: str) -> None:
    """Makes the disk from Debian 13, the lab's node files, and every prepared kubeadm."""
    install_on_host(["e2fsprogs"])
    kubeadm.create_node(vm, NODE, version)
    own, tree = vm.folder(NODE) / "upper", vm.folder(NODE) / "tree"
    run("cp", "-a", guest_root(), tree)
    for layer in (FILES / "node", own):
        shutil.copytree(layer, tree, dirs_exist_ok=True)
    for binary in RELEASES.glob("*/bin/linux/amd64/kubeadm"):
        run("install", "-D", binary, tree / "lab/release" / binary.relative_to(RELEASES))
    network = f"[Match]\nName=eth0\n[Network]\nAddress={address(NODE)}/24\nGateway={GATEWAY}\n"
    (tree / "etc/systemd/network/lab.network").write_text(network)
    (tree / "etc/sysctl.d").mkdir(exist_ok=True)
    (tree / "etc/sysctl.d/lab.conf").write_text("net.ipv4.ip_forward = 1\n")
    for unit in ("containerd", "systemd-networkd", "kubelet"):
        wanted = tree / f"etc/systemd/system/multi-user.target.wants/{unit}.service"
        folder = "/usr/lib" if unit == "systemd-networkd" else "/etc"
        wanted.unlink(missing_ok=True)
        wanted.symlink_to(f"{folder}/systemd/system/{unit}.service")
    run("mke2fs", "-q", "-t", "ext4", "-d", tree, vm.folder(NODE) / "disk", "12G")
    remove(own)
    remove(tree)


def up(vm: VirtualMachine, shape: kubeadm.Shape) -> None:
    """Builds the cluster with kubeadm, without add-ons."""
    if shape.control_planes != 1:
        raise LabError("the virtual machine is one control plane")
    prepare([shape.version])
    vm.down()
    vm.use_parts(shape.parts)
    build_disk(vm, shape.version)
    shutil.copy2(kubernetes(shape.version) / "kubectl", vm.state)
    vm.start()
    fields = {"controllerManager": NO_ELECTION, "scheduler": NO_ELECTION, **shape.cluster_config}
    init = {
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "InitConfiguration",
        "skipPhases": ["addon"],
        "timeouts": {"kubernetesAPICall": "5m"},
    }
    config = (
        f"{json.dumps(init)}\n---\n{kubeadm.init_config(replace(shape, cluster_config=fields))}"
    )
    vm.on(NODE, "tee", kubeadm.INIT_CONFIG, stdin=config)
    vm.on(NODE, "kubeadm", "init", f"--config={kubeadm.INIT_CONFIG}", *kubeadm.node_flags(NODE))
    vm.kubeconfig.write_text(vm.on(NODE, "cat", "/etc/kubernetes/admin.conf"))
    vm.settle()
