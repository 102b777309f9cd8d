"""Asks each release's real binaries which settings they accept, and stores the answers.

A missing entry would be a false blocker, and `--help` omits hidden flags and every gate that is
stable or deprecated. So candidates come from several sources, and each is tried on the binary.
"""

import fcntl
import os
import re
import struct
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from kubelab.layout import minor
from kubelab.packages import install_on_host, kubernetes
from kubelab.process import LabError, attempt, run, wait_for

ACCEPTED = Path(__file__).resolve().parents[1] / "src/kubeadm/accepted"
VERSIONS = ("1.30.3", "1.31.4", "1.32.3", "1.33.4", "1.34.3", "1.35.6", "1.36.3")
# These three validate --feature-gates before they handle --version.
CONTROL_PLANE = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
COMPONENTS = (*CONTROL_PLANE, "kubelet", "kube-proxy")
PAGE = 4096
DEPENDENCY = r"(\w+) is enabled, but depends on features that are disabled: \[([\w ]+)\]"


@cache
def usage(version: str, component: str) -> str:
    return run(kubernetes(version) / component, "--help")


class Memory:
    """The memory of a Go program that has defined its flags and is printing its help."""

    def __init__(self, program: Path) -> None:
        self.segments: dict[int, bytes] = {}
        self.heap: list[bytes] = []
        reader, writer = os.pipe()
        # The help text overflows the pipe's buffer, so the process blocks until it is killed.
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, PAGE)
        with subprocess.Popen([program, "--help"], stdout=writer) as child:
            os.close(writer)
            try:
                os.read(reader, 1)
                self.copy(Path(f"/proc/{child.pid}"))
            finally:
                child.kill()
                os.close(reader)

    def copy(self, process: Path) -> None:
        with (process / "mem").open("rb", buffering=0) as memory:
            for line in (process / "maps").read_text().splitlines():
                span, mode, _, _, inode, *_ = line.split()
                start, end = (int(edge, 16) for edge in span.split("-"))
                # The kernel's own pages are listed as readable, but are not.
                with suppress(OSError, OverflowError):
                    if mode.startswith("r"):
                        self.segments[start] = os.pread(memory.fileno(), end - start, start)
                        # Go allocates its heap in anonymous arenas, each aligned to 4 MiB.
                        if inode == "0" and start % (4 << 20) == 0:
                            self.heap.append(self.segments[start])

    def read(self, address: int, size: int) -> bytes:
        for start, data in self.segments.items():
            if start <= address < start + len(data):
                return data[address - start : address - start + size]
        return b""

    def find(self, needle: bytes) -> Iterator[int]:
        for start, data in self.segments.items():
            for found in re.finditer(re.escape(needle), data):
                yield start + found.start()

    def flag_names(self) -> set[str]:
        """The names of heap objects laid out like a pflag.Flag: name, shorthand, usage, value."""
        names = set()
        for segment in self.heap:
            words = memoryview(segment).cast("Q")
            for at in range(len(words) - 8):
                if 0 < words[at + 1] < 100 and words[at + 3] <= 1 and words[at + 5] < 1 << 16:
                    name = self.read(words[at], words[at + 1])
                    if re.fullmatch(rb"[a-z][a-z0-9-]*", name) and self.read(words[at + 6], 1):
                        names.add(name.decode())
        return names

    def json_fields(self, known: str) -> set[str]:
        """The JSON names in the struct whose Go type information holds the optional field `known`.

        A struct type points to its list of fields. Each is three words, the first a pointer to a
        byte of flags, the name and the tag, both with their lengths in front.
        """
        name, tag = known[0].upper() + known[1:], f'json:"{known},omitempty"'
        [label] = self.find(f"\x03{len(name):c}{name}{len(tag):c}{tag}".encode())
        [first] = self.find(struct.pack("Q", label))
        while not self.read(self.word(first), 10).endswith(b"\x08TypeMeta"):
            first -= 24
        [fields] = self.find(struct.pack("Q", first))
        labels = (self.word(first + 24 * index) for index in range(1, self.word(fields + 8)))
        tags = (re.findall(rb'json:"(\w*)', self.read(one, 200))[0] for one in labels)
        return {"apiVersion", "kind", *(one.decode() for one in tags)}

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), sys.byteorder)


def flags(version: str, component: str, memory: Memory) -> set[str]:
    def accepts(name: str) -> bool:
        # The flag may consume the first --absent as its value. The second makes the binary exit.
        done = attempt(kubernetes(version) / component, f"--{name}", "--absent", "--absent")
        return not re.search(f'unknown flag: --{name}[\n"]', done.stdout + done.stderr)

    rows = re.findall(r"(?m)^ {2}(?:-(\w), | {4})--([\w.-]+)", usage(version, component))
    shown = {name for _, name in rows}
    defined = memory.flag_names()
    if unseen := shown - defined:
        raise LabError(f"{component} {version} keeps these flags in an unknown way: {unseen}")
    return shown | {letter for letter, _ in rows if letter} | set(filter(accepts, defined - shown))


def shown_gates(version: str) -> set[str]:
    texts = (usage(version, component) for component in COMPONENTS)
    return {name for text in texts for name in re.findall(r"(\w+)=true\|false \(", text)}


@cache
def reported_gates(version: str) -> dict[str, tuple[str, bool]]:
    """Each gate's stage and default, from the metrics of a scheduler that runs with no network."""
    alone = ("unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh")
    options = ("--master=http://127.0.0.1:1", "--authorization-always-allow-paths=/metrics")
    argv = [*alone, str(kubernetes(version) / "kube-scheduler"), *options]
    with subprocess.Popen(
        argv, stderr=subprocess.DEVNULL, env={"PATH": os.environ["PATH"]}
    ) as child:
        found: dict[str, tuple[str, bool]] = {}

        def scrape() -> object:
            netns = Path(f"/proc/{child.pid}/ns/net")
            if netns.readlink() != Path("/proc/self/ns/net").readlink():
                url = "https://127.0.0.1:10259/metrics"
                metrics = run("nsenter", f"--net={netns}", "curl", "-fsSk", "--noproxy", "*", url)
                row = r'kubernetes_feature_enabled\{name="(\w+)",stage="(\w*)"\} (\d)'
                for name, stage, value in re.findall(row, metrics):
                    found[name] = (stage or "GA", value == "1")
            return found

        try:
            wait_for(f"the metrics of kube-scheduler {version}", scrape, 60)
        finally:
            child.kill()
    return found


def settable(program: Path, candidates: set[str], value: str) -> set[str]:
    """The gates that accept `value`, found by dropping rejected ones until the binary succeeds."""
    left = set(candidates)
    while left:
        gates = ",".join(f"{name}={value}" for name in sorted(left))
        done = attempt(program, f"--feature-gates={gates}", "--version")
        # A binary looks at dependencies only once it has accepted each gate by itself.
        if done.returncode == 0 or re.search(DEPENDENCY, done.stderr + done.stdout):
            break
        refusal = r"(?:unrecognized feature gate:|cannot set feature gate) (\w+)"
        refused = left & set(re.findall(refusal, done.stderr + done.stdout))
        if not refused:
            raise LabError(f"{program} failed and named no gate: {done.stderr[-1000:]}")
        left -= refused
    return left


def gates(version: str) -> tuple[set[str], dict[str, str]]:
    """Returns the gates that accept both values, and the locked gates with their value."""
    shown = shown_gates(version)
    earlier = (shown_gates(one) for one in VERSIONS if minor(one) < minor(version))
    hidden = set(reported_gates(version)).union(*earlier) - shown
    programs = [kubernetes(version) / component for component in CONTROL_PLANE]
    on, off = (
        {name for program in programs for name in settable(program, hidden, value)}
        for value in ("true", "false")
    )
    return shown | (on & off), {name: str(name in on).lower() for name in on ^ off}


def gate_dependencies(version: str, free: set[str]) -> dict[str, set[str]]:
    """The gates that each gate needs, found by turning one off at a time with all others on."""
    program = kubernetes(version) / "kube-apiserver"
    names = settable(program, free - {"AllAlpha", "AllBeta"}, "true")
    needs: dict[str, set[str]] = {}
    for off in names:
        gates = ",".join(f"{name}={name != off}" for name in names)
        done = attempt(program, f"--feature-gates={gates}", "--version")
        for dependent, missing in re.findall(DEPENDENCY, done.stderr + done.stdout):
            needs.setdefault(dependent, set()).update(missing.split())
    return needs


def dependent_gates(version: str, free: set[str]) -> str:
    """The stage and the default of each gate that needs another or that another needs."""
    needs = gate_dependencies(version, free) if minor(version) >= 35 else {}
    rows = ""
    for name in sorted(set(needs).union(*needs.values())):
        stage, default = reported_gates(version)[name]
        more = f", needs: [{', '.join(sorted(needs[name]))}]" if name in needs else ""
        rows += f"  {name}: {{stage: {stage}, default: {str(default).lower()}{more}}}\n"
    return f"gateDependencies:\n{rows}" if rows else ""


def foreign(version: str) -> list[str]:
    """Patterns for the names that a distribution's build has, and Kubernetes itself lacks."""
    file = kubernetes(version) / "not-upstream.txt"
    return file.read_text().split() if file.exists() else []


def admission_plugins(version: str) -> list[str]:
    text = " ".join(usage(version, "kube-apiserver").split())
    return list(re.findall(r"list of admission plugins: ([\w, ./-]+?)\. ", text)[-1].split(", "))


@cache
def compiled_apis(version: str) -> set[str]:
    """The group versions whose Go packages are compiled into the API server."""
    program = (kubernetes(version) / "kube-apiserver").read_bytes()
    packages = set(re.findall(rb"k8s\.io/api/([a-z]+)/(v\d(?:alpha\d|beta\d)?)\b", program))
    return {f"{group_name(group.decode())}/{name.decode()}" for group, name in packages}


def group_name(package: str) -> str:
    irregular = {
        "apiserverinternal": "internal.apiserver.k8s.io",
        "flowcontrol": "flowcontrol.apiserver.k8s.io",
        "rbac": "rbac.authorization.k8s.io",
    }
    has_no_domain = package in ("apps", "autoscaling", "batch", "extensions", "policy")
    return irregular.get(package, package if has_no_domain else f"{package}.k8s.io")


def unregistered_apis(version: str) -> set[str]:
    """The group versions that --runtime-config may not name, found by dropping them one by one."""
    left = set().union(*map(compiled_apis, ("1.29.4", *VERSIONS)))
    refused: set[str] = set()
    with tempfile.TemporaryDirectory() as folder:
        key = f"{folder}/sa.key"
        run("openssl", "genrsa", "-out", key)
        # The API server reads this flag before it needs etcd, and has no network to find it on.
        argv = (
            *("unshare", "--net", "timeout", "-sKILL", 8, kubernetes(version) / "kube-apiserver"),
            *(f"--cert-dir={folder}", "--etcd-servers=http://etcd.invalid"),
            *("--advertise-address=10.0.0.1", "--service-account-issuer=a"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        )
        while True:
            flag = "--runtime-config=" + ",".join(f"{name}=true" for name in left - refused)
            error = attempt(*argv, flag).stderr
            if found := re.search(r"group version (\S+) that has not been", error):
                refused.add(found[1])
            elif found := re.search(r"unknown api groups ([\w.,]+)", error):
                # These are Go packages, such as core and admission, that no release serves.
                left = {name for name in left if name.split("/")[0] not in found[1].split(",")}
            elif "command failed" in error:
                raise LabError(f"kube-apiserver {version} failed otherwise: {error[-500:]}")
            else:
                return refused


def flow(key: str, entries: Iterable[str], indent: str = "", brackets: str = "[]") -> str:
    # Spaces inside an entry are NUL during wrapping, so that no entry is split across lines.
    text = ", ".join(entry.replace(" ", "\0") for entry in sorted(entries))
    lines = textwrap.wrap(text, 118 - len(indent), break_on_hyphens=False)
    body = "".join(f"{indent}  {line}\n" for line in lines).replace("\0", " ")
    inner = f"\n{body[:-1]}" if body else ""
    return f"{indent}{key}: {brackets[0]}{inner}{brackets[1]}\n"


def record(version: str) -> None:
    def upstream(names: Iterable[str]) -> set[str]:
        return {name for name in names if not any(fnmatchcase(name, one) for one in patterns)}

    patterns = foreign(version)
    text = f"# Written by scripts/record-settings. Do not edit.\nversion: v{version}\nflags:\n"
    fields: set[str] = set()
    for component in COMPONENTS:
        memory = Memory(kubernetes(version) / component)
        text += flow(component, upstream(flags(version, component, memory)), "  ")
        if component == "kubelet":
            fields = memory.json_fields("staticPodPath")
    free, locked = gates(version)
    text += flow("gates", upstream(free))
    text += flow("lockedGates", (f"{name}: {locked[name]}" for name in upstream(locked)), "", "{}")
    text += dependent_gates(version, upstream(free))
    text += flow("admissionPlugins", upstream(admission_plugins(version)))
    text += flow("kubeletFields", upstream(fields))
    text += flow("unregisteredApis", unregistered_apis(version))
    ACCEPTED.mkdir(exist_ok=True)
    (ACCEPTED / f"v1.{minor(version)}.yaml").write_text(text)


def main() -> None:
    install_on_host(["curl", "iproute2", "openssl"])
    for version in sys.argv[1:] or VERSIONS:
        print(version, flush=True)
        record(version.removeprefix("v"))


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(f"error: {error}")
