"""The runc container that acts as one node."""

from pathlib import Path

from .layout import RELEASES

CAPABILITIES = [
    f"CAP_{name}"
    for group in (
        "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP SETFCAP",
        "NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER LINUX_IMMUTABLE",
        "SYS_CHROOT SYS_PTRACE SYS_ADMIN SYS_NICE MKNOD LEASE AUDIT_WRITE SYSLOG PERFMON BPF",
    )
    for name in group.split()
]
NAMESPACES = ("pid", "network", "ipc", "uts", "mount", "cgroup")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/lab/bin"


def mount(target: str, kind: str, *options: str) -> dict[str, object]:
    return {"destination": target, "type": kind, "source": kind, "options": options}


def bind(target: str, source: Path, *options: str) -> dict[str, object]:
    source.mkdir(parents=True, exist_ok=True)
    return mount(target, "bind", "rbind", *options) | {"source": str(source)}


def spec(node: str, folder: Path, programs: Path, cgroup: str) -> dict[str, object]:
    return {
        "ociVersion": "1.0.2",
        "hostname": node,
        "root": {"path": "root"},
        "process": {
            "args": ["/usr/local/sbin/boot-node"],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "env": [f"PATH={PATH}", "container=runc", "HOME=/root"],
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), CAPABILITIES),
        },
        "mounts": [
            mount("/proc", "proc"),
            mount("/sys", "sysfs", "ro"),
            mount("/sys/fs/cgroup", "cgroup", "rw"),
            mount("/dev", "tmpfs", "mode=755"),
            mount("/dev/shm", "tmpfs"),
            mount("/dev/mqueue", "mqueue"),
            mount("/dev/pts", "devpts", "newinstance", "ptmxmode=0666", "gid=5"),
            mount("/run", "tmpfs", "mode=755"),
            mount("/tmp", "tmpfs"),
            # A bind mount, because containerd's overlay cannot have its upper layer on the node's
            # overlay.
            bind("/var/lib/containerd", folder / "containerd"),
            bind("/lab/release", RELEASES, "ro"),
            bind("/lab/bin", programs, "ro"),
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in NAMESPACES],
            # Relative, so that the node stays inside the caller's own cgroup and its limits.
            "cgroupsPath": cgroup,
            "devices": [
                {"path": "/dev/kmsg", "type": "c", "major": 1, "minor": 11, "fileMode": 0o400}
            ],
            "resources": {"devices": [{"allow": True, "access": "rwm"}]},
        },
    }
