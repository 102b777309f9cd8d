"""Gives w1 pinned deb or rpm packages, from one repository for each minor."""

import hashlib
import sys
from email.utils import formatdate
from pathlib import Path

from bases import OLD
from driver import Lab
from kubelab.layout import GATEWAY, RELEASES, minor, released
from kubelab.packages import debian, install_on_host
from kubelab.process import run

NAMES = ("kubelet", "kubeadm")
PORT = 8080


def repository(lab: Lab, version: str) -> Path:
    folder = lab.state / f"repositories/v1.{minor(version)}"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def serve_repositories(lab: Lab) -> None:
    served = ("--bind", GATEWAY, "--directory", lab.state / "repositories")
    lab.daemon("repositories", sys.executable, "-m", "http.server", PORT, *served)


def url_of(version: str) -> str:
    return f"http://{GATEWAY}:{PORT}/v1.{minor(version)}/"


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

    def set_up(self, lab: Lab, version: str = OLD) -> None:
        self.make_key(lab)
        self.publish(lab, version)
        lab.write("/etc/apt/sources.list", "", "w1")
        lab.write(self.sources, f"deb [signed-by={self.keyring}] {url_of(version)} /\n", "w1")
        for command in (("apt-get", "update"), ("apt-get", "install", "-y", *NAMES)):
            lab.on("w1", *command)
        lab.on("w1", "apt-mark", "hold", *NAMES)

    def publish(self, lab: Lab, version: str) -> None:
        folder = repository(lab, version)
        index = (folder / "Packages").read_text() if (folder / "Packages").exists() else ""
        for name in NAMES:
            tree = lab.state / f"{name}-{version}"
            (tree / "DEBIAN").mkdir(parents=True)
            control = f"Package: {name}\nVersion: {version}-1.1\nArchitecture: amd64\n"
            control += f"Maintainer: lab\nDescription: {name}\n"
            (tree / "DEBIAN/control").write_text(control)
            binary = RELEASES / f"v{version}/bin/linux/amd64" / name
            run("install", "-D", binary, tree / "usr/bin" / name)
            run("dpkg-deb", "-Znone", "--build", tree, folder / f"{name}-{version}.deb")
            content = (folder / f"{name}-{version}.deb").read_bytes()
            index += f"{control}Filename: ./{name}-{version}.deb\nSize: {len(content)}\n"
            index += f"SHA256: {hashlib.sha256(content).hexdigest()}\n\n"
        (folder / "Packages").write_text(index)
        checksum = hashlib.sha256(index.encode()).hexdigest()
        release = f"Date: {formatdate(usegmt=True)}\nSHA256:\n {checksum} {len(index)} Packages\n"
        (folder / "Release").write_text(release)
        self.gpg(lab, "--yes", "--output", folder / "InRelease", "--clearsign", folder / "Release")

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

    def set_up(self, lab: Lab) -> None:
        self.install_tools(lab)
        self.publish(lab, OLD)
        settings = f"[kubernetes]\nname=k\nbaseurl={url_of(OLD)}\ngpgcheck=0\n"
        lab.write(self.sources, settings, "w1")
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
