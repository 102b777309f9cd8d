"""Fetches the lab's binaries from Debian, the Kubernetes release server and conda-forge."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from . import parts
from .layout import FILES, HOME, minor
from .process import LabError, attempt, once, remove, run

HOST_PACKAGES = [
    "busybox-static",
    "ca-certificates",
    "curl",
    "debian-archive-keyring",
    "gcc",
    "haproxy",
    "iproute2",
    "libc6-dev",
    "mmdebstrap",
    "mount",
    "openssh-client",
    "runc",
]
RELEASE_SERVER = os.environ.get("LAB_RELEASE_SERVER", "https://dl.k8s.io/release")
NEWEST_CONDA_MINOR = 34
RATTLER = "py-rattler==0.28.0"
RATTLER_INSTALL = """
import asyncio, sys, rattler
prefix, *specs = sys.argv[1:]
host = rattler.VirtualPackage.detect()
records = asyncio.run(rattler.solve(["conda-forge"], specs, virtual_packages=host))
asyncio.run(rattler.install(records, prefix, show_progress=False))
"""


def install_on_host(packages: list[str]) -> None:
    def absent(package: str) -> bool:
        status = attempt("dpkg-query", "-Wf", "${db:Status-Status}", package).stdout
        # Docker's containerd.io package brings a runc, and conflicts with Debian's.
        return status != "installed" and not (package == "runc" and shutil.which("runc"))

    if missing := list(filter(absent, packages)):
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "update")
        run("apt-get", "install", "-y", "--no-install-recommends", *missing, env=env)


def debian(name: str, suite: str, variant: str, packages: str, *more: str) -> Path:
    options = ["--mode=root", f"--variant={variant}", f"--include={packages}", *more]
    return once(HOME / "debian" / name, lambda out: run("mmdebstrap", *options, suite, out))


def trixie(program: str) -> Path:
    root = debian("trixie", "trixie", "extract", "containerd,etcd-server,etcd-client")
    return root / "usr/bin" / program


def rattler_python() -> Path:
    """A Python with conda's own installer library, since Debian packages no conda client."""

    def build(out: Path) -> None:
        install_on_host(["python3-venv"])
        run(sys.executable, "-m", "venv", out)
        run(out / "bin/python", "-m", "pip", "install", RATTLER)

    return once(HOME / "rattler", build) / "bin/python"


def conda(package: str, version: str, *more: str) -> Path:
    prefix = HOME / "conda" / f"{package}-{version}"
    specs = [f"{name}={version}" for name in (package, *more)]
    if not (prefix / "bin").exists():
        # A conda prefix cannot be renamed, so it is built in place and removed on failure.
        try:
            if shutil.which("micromamba"):
                run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *specs)
            else:
                run(rattler_python(), "-c", RATTLER_INSTALL, prefix, *specs)
        except BaseException:
            remove(prefix)
            raise
    return prefix / "bin"


def kubernetes(version: str) -> Path:
    """Returns the directory with a release's binaries.

    They come from LAB_PARTS if it has them, or else from the release server if one is set and
    responds, or else from conda-forge.
    """
    if supplied := parts.find("kubernetes", version):
        return supplied
    folder, url = HOME / "official" / version, f"{RELEASE_SERVER}/v{version}/bin/linux/amd64"

    def download(out: Path) -> None:
        out.mkdir()
        for name in parts.PROGRAMS["kubernetes"]:
            run("curl", "-fsSL", "--retry", 2, "-o", out / name, f"{url}/{name}")
            expected = run("curl", "-fsSL", f"{url}/{name}.sha256").split()[0]
            if hashlib.sha256((out / name).read_bytes()).hexdigest() != expected:
                raise LabError(f"{url}/{name} does not match its checksum")
            (out / name).chmod(0o755)

    def answers() -> bool:
        probe = ("curl", "-fsL", "--max-time", 5, f"{url}/kubeadm.sha256")
        return bool(RELEASE_SERVER) and attempt(*probe).returncode == 0

    has_conda = (HOME / "conda" / f"kubernetes-server-{version}/bin").exists()
    if folder.exists() or (not has_conda and answers()):
        return once(folder, download)
    if minor(version) > NEWEST_CONDA_MINOR:
        return parts.require("kubernetes", version)
    return conda("kubernetes-server", version, "kubernetes-client")


def compiled(name: str) -> Path:
    source = FILES / f"{name}.c"
    return once(HOME / name, lambda out: run("gcc", "-static", "-Os", "-o", out, source))
