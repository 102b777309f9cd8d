"""Builds, once, what every cluster shares: the nodes' root file system, images and binaries."""

import hashlib
import platform
import shutil
from collections.abc import Iterable
from pathlib import Path

from . import images, parts
from .layout import FILES, HOME, RELEASES, ROOTFS, SSH_KEY
from .packages import HOST_PACKAGES, debian, install_on_host, kubernetes, trixie
from .process import LabError, attempt, locked, once, run

NODE_PACKAGES = (
    "systemd,systemd-sysv,dbus,runc,iptables,conntrack,ethtool,iproute2,procps,mount,"
    "containernetworking-plugins,openssh-server,sudo,curl,ca-certificates,openssl"
)
# These units would change kernel settings that the nodes share with the host.
MASKED_UNITS = (
    "systemd-sysctl.service",
    "systemd-modules-load.service",
    "systemd-binfmt.service",
    "proc-sys-fs-binfmt_misc.automount",
    "sys-kernel-debug.mount",
    "sys-kernel-tracing.mount",
    "sys-kernel-config.mount",
    "systemd-pstore.service",
    "getty.target",
    "console-getty.service",
    "systemd-journald-audit.socket",
    "apt-daily.timer",
    "apt-daily-upgrade.timer",
    "fstrim.timer",
)
NODE_PROGRAMS = ("kubeadm", "kubelet", "kubectl")


def build_rootfs(out: Path) -> None:
    run("cp", "-a", debian("node", "bookworm", "minbase", NODE_PACKAGES), out)
    for name in ("containerd", "containerd-shim-runc-v2", "ctr", "etcdctl"):
        shutil.copy2(trixie(name), out / "usr/bin")
    shutil.copytree(FILES / "node", out, dirs_exist_ok=True)
    units = out / "etc/systemd/system"
    for unit in MASKED_UNITS:
        (units / unit).symlink_to("/dev/null")
    for unit in ("containerd.service", "kubelet.service"):
        (units / "multi-user.target.wants" / unit).symlink_to(f"../{unit}")
    (out / "etc/machine-id").write_text("")


def publish_release(version: str) -> None:
    """Publishes one release's images, and its binaries in the layout of Kubernetes' own server."""
    binaries = kubernetes(version)
    listing = ("config", "images", "list", f"--kubernetes-version=v{version}")
    for image in run(binaries / "kubeadm", *listing).split():
        repository, tag = image.split("/", 1)[1].rsplit(":", 1)
        images.publish(f"{repository}:{tag}")
        if repository == "etcd" and parts.find("etcd", images.etcd_series(tag)):
            images.publish(f"{images.SUPPLIED_ETCD}:{tag}")
    folder = RELEASES / f"v{version}/bin/linux/amd64"
    folder.mkdir(parents=True, exist_ok=True)
    for name in NODE_PROGRAMS:
        checksum = folder / f"{name}.sha256"
        if not checksum.exists():
            shutil.copy2(binaries / name, folder)
            checksum.write_text(hashlib.sha256((folder / name).read_bytes()).hexdigest())


def publish_channels() -> None:
    """Writes stable.txt and stable-1.N.txt, each naming the newest release that is published."""
    versions = (tuple(map(int, path.name[1:].split("."))) for path in RELEASES.glob("v*"))
    newest = {
        RELEASES / f"{channel}.txt": f"v{major}.{minor}.{patch}"
        for major, minor, patch in sorted(versions)
        for channel in ("stable", f"stable-{major}.{minor}")
    }
    for file, version in newest.items():
        # Write only on a change, because another cluster may be reading the file.
        if not file.exists() or file.read_text() != version:
            file.write_text(version)


def check_host() -> None:
    """Checks the host's requirements first, so that a build does not fail after several minutes."""
    trial = HOME / "trial"
    for name in ("lower", "upper", "work"):
        (trial / name).mkdir(parents=True, exist_ok=True)
    layers = f"lowerdir={trial}/lower,upperdir={trial}/upper,workdir={trial}/work"
    mount = ("mount", "-t", "overlay", "-o", layers, "overlay", trial / "lower")
    overlay = attempt("unshare", "--mount", *mount)
    namespaces = attempt("unshare", "--net", "--pid", "--fork", "true")
    needs = {
        "an x86-64 machine": platform.machine() == "x86_64",
        "apt, as on Debian or Ubuntu": shutil.which("apt-get"),
        "the right to make namespaces": namespaces.returncode == 0,
        f"overlay mounts in {HOME} (LAB_HOME)": overlay.returncode == 0,
        f"3 GiB free in {HOME} (LAB_HOME)": shutil.disk_usage(HOME).free > 3 << 30,
    }
    if lacking := [need for need, is_met in needs.items() if not is_met]:
        raise LabError(f"this host lacks {'; '.join(lacking)}")


def prepare(versions: Iterable[str]) -> None:
    with locked(HOME / "lock"):
        check_host()
        install_on_host(HOST_PACKAGES)
        once(ROOTFS, build_rootfs)
        if not SSH_KEY.exists():
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", SSH_KEY)
        for reference in ("pause:3.10", "busybox:1", "etcd:3.4.23-0"):
            images.publish(reference)
        for version in versions:
            publish_release(version)
        publish_channels()
