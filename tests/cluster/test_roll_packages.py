"""`upgrade cluster` on a node with pinned deb or rpm packages, and one repository per minor."""

import hashlib
import sys
from email.utils import formatdate
from pathlib import Path

import pytest

from bases import NEW, OLD
from driver import FAILED, REFUSED, Lab
from kubelab.layout import GATEWAY, RELEASES, minor, released
from kubelab.packages import debian, install_on_host
from kubelab.process import run

NAMES = ("kubelet", "kubeadm")
PORT = 8080


def repository(lab: Lab, version: str) -> Path:
    folder = lab.state / f"repositories/v1.{minor(version)}"
    folder.mkdir(parents=True)
    return folder


class Apt:
    """A signed repository. Its key was valid for one day in 2020, and has been extended since."""

    sources = "/etc/apt/sources.list.d/kubernetes.list"
    keyring = "/etc/apt/keyrings/kubernetes.asc"

    def gpg(self, lab: Lab, *argv: object) -> str:
        home = lab.state / "gnupg"
        home.mkdir(mode=0o700, exist_ok=True)
        try:
            return run("gpg", f"--homedir={home}", "--batch", "--passphrase=", "--armor", *argv)
        finally:
            run("gpgconf", f"--homedir={home}", "--kill", "all")

    def make_key(self, lab: Lab) -> None:
        install_on_host(["gnupg"])
        then = "--faked-system-time=20200101T000000"
        self.gpg(lab, then, "--quick-generate-key", "lab", "rsa2048", "sign", "1d")
        self.expired_key = self.gpg(lab, "--export")
        listed = self.gpg(lab, "--list-keys", "--with-colons").splitlines()
        fingerprint = next(line for line in listed if line.startswith("fpr")).split(":")[9]
        self.gpg(lab, "--quick-set-expire", fingerprint, "1y")
        lab.write(self.keyring, self.gpg(lab, "--export"), "w1")

    def set_up(self, lab: Lab, url: str) -> None:
        self.make_key(lab)
        self.publish(lab, OLD)
        lab.write("/etc/apt/sources.list", "", "w1")
        lab.write(self.sources, f"deb [signed-by={self.keyring}] {url} /\n", "w1")
        for command in (("apt-get", "update"), ("apt-get", "install", "-y", *NAMES)):
            lab.on("w1", *command)
        lab.on("w1", "apt-mark", "hold", *NAMES)

    def publish(self, lab: Lab, version: str) -> None:
        folder, index = repository(lab, version), ""
        for name in NAMES:
            tree = lab.state / f"{name}-{version}"
            (tree / "DEBIAN").mkdir(parents=True)
            control = f"Package: {name}\nVersion: {version}-1.1\nArchitecture: amd64\n"
            control += f"Maintainer: lab\nDescription: {name}\n"
            (tree / "DEBIAN/control").write_text(control)
            binary = RELEASES / f"v{version}/bin/linux/amd64" / name
            run("install", "-D", binary, tree / "usr/bin" / name)
            run("dpkg-deb", "-Znone", "--build", tree, folder / f"{name}.deb")
            content = (folder / f"{name}.deb").read_bytes()
            index += f"{control}Filename: ./{name}.deb\nSize: {len(content)}\n"
            index += f"SHA256: {hashlib.sha256(content).hexdigest()}\n\n"
        (folder / "Packages").write_text(index)
        checksum = hashlib.sha256(index.encode()).hexdigest()
        release = f"Date: {formatdate(usegmt=True)}\nSHA256:\n {checksum} {len(index)} Packages\n"
        (folder / "Release").write_text(release)
        self.gpg(lab, "--output", folder / "InRelease", "--clearsign", folder / "Release")

    def assert_holds(self, lab: Lab, version: str) -> None:
        shown = lab.on("w1", "dpkg-query", "-Wf", "${Version} ${Status}\n", *NAMES)
        assert shown == f"{version}-1.1 hold ok installed\n" * 2


class Dnf:
    """Uses Debian's builds of dnf and rpm, copied onto the node."""

    sources = "/etc/yum.repos.d/kubernetes.repo"

    def install_tools(self, lab: Lab) -> None:
        tools = debian("dnf", "bookworm", "minbase", "dnf,rpm,createrepo-c")
        run("cp", "-an", tools / "usr", tools / "etc", lab.path("w1", "/"))
        lab.write("/etc/rpm/macros", "%_dbpath /var/lib/rpm\n", "w1")
        lab.write("/etc/dnf/vars/releasever", "9\n", "w1")

    def set_up(self, lab: Lab, url: str) -> None:
        self.install_tools(lab)
        self.publish(lab, OLD)
        lab.write(self.sources, f"[kubernetes]\nname=k\nbaseurl={url}\ngpgcheck=0\n", "w1")
        self.install_and_pin(lab)

    def install_and_pin(self, lab: Lab) -> None:
        lab.on("w1", "dnf", "install", "-y", *NAMES)
        settings = lab.path("w1", self.sources).read_text()
        lab.write(self.sources, f"{settings}exclude=kubelet kubeadm\n", "w1")

    def assert_is_pinned(self, lab: Lab) -> None:
        assert "exclude=kubelet kubeadm" in lab.path("w1", self.sources).read_text()

    def publish(self, lab: Lab, version: str) -> None:
        folder = f"/root/rpms-{version}"
        for name in NAMES:
            spec = (
                f"%define _rpmdir {folder}\n%define _binary_payload w.ufdio\n"
                "%define __os_install_post %{nil}\n%define _build_id_links none\n"
                f"Name: {name}\nVersion: {version}\nRelease: 1.1\nSummary: {name}\n"
                "License: Apache-2.0\nAutoReqProv: no\n%description\n%install\n"
                f"install -D {released(version, name)} %{{buildroot}}/usr/bin/{name}\n"
                f"%files\n/usr/bin/{name}\n"
            )
            lab.on("w1", "rpmbuild", "-bb", lab.write(f"/root/{name}.spec", spec, "w1"))
        lab.on("w1", "createrepo_c", folder)
        run("cp", "-aT", lab.path("w1", folder), repository(lab, version))

    def assert_holds(self, lab: Lab, version: str) -> None:
        assert lab.on("w1", "rpm", "-q", "--qf", "%{VERSION}\n", *NAMES) == f"{version}\n" * 2
        lab.on("w1", "rpm", "--verify", *NAMES)
        self.assert_is_pinned(lab)


class Dnf5(Dnf):
    """Only Debian unstable has dnf 5, so it runs with its own C library."""

    def install_tools(self, lab: Lab) -> None:
        super().install_tools(lab)
        # Unstable's index is valid for a week, and a mirror's may be older. It is still signed.
        tools = debian(
            "dnf5", "sid", "extract", "dnf5", '--aptopt=Acquire::Check-Valid-Until "false"'
        )
        run("cp", "-a", tools, lab.path("w1", "/opt/sid"))
        libraries = "/opt/sid/usr/lib/x86_64-linux-gnu"
        loader = f"{libraries}/ld-linux-x86-64.so.2 --library-path {libraries}"
        dnf5 = f"RPM_CONFIGDIR=/opt/sid/usr/lib/rpm exec {loader} /opt/sid/usr/bin/dnf5"
        lab.path("w1", "/usr/bin/dnf").unlink()
        lab.write("/usr/bin/dnf", f'#!/bin/sh\n{dnf5} "$@"\n', "w1")
        lab.path("w1", "/usr/bin/dnf").chmod(0o755)

    def install_and_pin(self, lab: Lab) -> None:
        super().install_and_pin(lab)
        lab.on("w1", "dnf", "versionlock", "add", *NAMES)

    def assert_is_pinned(self, lab: Lab) -> None:
        super().assert_is_pinned(lab)
        assert "kubelet" in lab.on("w1", "dnf", "versionlock", "list")


class Zypper(Dnf):
    sources = "/etc/zypp/repos.d/kubernetes.repo"

    def install_tools(self, lab: Lab) -> None:
        super().install_tools(lab)
        tools = debian("zypper", "bookworm", "minbase", "zypper")
        run("cp", "-an", tools / "usr", tools / "etc", lab.path("w1", "/"))

    def install_and_pin(self, lab: Lab) -> None:
        lab.on("w1", "zypper", "--non-interactive", "install", *NAMES)
        lab.on("w1", "zypper", "addlock", *NAMES)

    def assert_is_pinned(self, lab: Lab) -> None:
        assert "kubelet" in lab.on("w1", "zypper", "locks")


@pytest.mark.parametrize(
    "manager", [Apt(), Dnf(), Dnf5(), Zypper()], ids=lambda m: type(m).__name__
)
def test_packages_are_staged_rolled_back_and_upgraded(fresh: Lab, manager: Apt | Dnf) -> None:
    def assert_at(version: str) -> None:
        manager.assert_holds(fresh, version)
        assert f"/v1.{minor(version)}/" in fresh.path("w1", manager.sources).read_text()
        assert version in fresh.on("w1", "kubelet", "--version")

    served = ("--bind", GATEWAY, "--directory", fresh.state / "repositories")
    fresh.daemon("repositories", sys.executable, "-m", "http.server", PORT, *served)
    manager.set_up(fresh, f"http://{GATEWAY}:{PORT}/v1.{minor(OLD)}/")
    assert f"packages of v{NEW}" in fresh.start_roll().wait().failed(REFUSED, within=120)
    fresh.assert_runs(OLD)
    assert_at(OLD)

    manager.publish(fresh, NEW)
    if isinstance(manager, Apt):
        with fresh.temporarily(manager.keyring, manager.expired_key, "w1"):
            assert "key has expired" in fresh.start_roll().wait().failed(REFUSED, within=120)

    guard = fresh.refuse_new_kubelet("w1")
    error = fresh.start_roll().wait().failed(FAILED, within=420)
    assert "not on my node" in error
    assert "put over" not in error
    assert_at(OLD)

    fresh.path("w1", guard).unlink()
    fresh.on("w1", "systemctl", "daemon-reload")
    fresh.start_roll().wait().succeeded()
    assert fresh.kubelets()["w1"] == NEW
    assert_at(NEW)


def test_sync_puts_back_a_kubelet_package_that_the_hook_has_moved(fresh: Lab) -> None:
    apt, served = Apt(), ("--bind", GATEWAY, "--directory", fresh.state / "repositories")
    fresh.daemon("repositories", sys.executable, "-m", "http.server", PORT, *served)
    apt.set_up(fresh, f"http://{GATEWAY}:{PORT}/v1.{minor(OLD)}/")
    apt.publish(fresh, NEW)
    url = f"http://{GATEWAY}:{PORT}/v1.{minor(NEW)}/kubelet.deb"
    move = f"curl -fsSo /tmp/k.deb {url} && dpkg -i /tmp/k.deb && apt-mark hold kubelet"
    hooks = fresh.hooks(on_node=f"{move} && systemctl restart kubelet")
    only_w1 = "--node-selector=!node-role.kubernetes.io/control-plane"
    fresh.sync(hooks, "--all-nodes", only_w1).succeeded()
    apt.assert_holds(fresh, OLD)
    assert (fresh.kubelets()["w1"], fresh.marks()) == (OLD, {})
