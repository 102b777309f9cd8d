"""The reference result: real kubeadm's upgrades of two bases, each recorded once."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import observe
from bases import MINORS, NEW, OLDEST, SINGLE
from driver import APPLY, Lab
from kubelab.base import Base
from kubelab.kubeadm import replace_kubelet, roll
from kubelab.layout import HOME, released
from kubelab.process import locked, once


@dataclass(frozen=True)
class Oracle:
    plan: dict[str, Any]
    state: observe.State


def record(lab: Lab, out: Path) -> None:
    kubeadm = released(NEW, "kubeadm")
    lab.fresh(SINGLE)
    plan = json.loads(lab.on("cp1", kubeadm, "upgrade", "plan", f"v{NEW}", "-o", "json"))
    lab.on("cp1", kubeadm, *APPLY)
    lab.on("w1", kubeadm, "upgrade", "node")
    lab.settle()
    out.write_text(json.dumps(asdict(Oracle(plan, observe.cluster_state(lab)))))


def upgrade_every_minor(lab: Lab, upgrade: Callable[[str], None]) -> dict[str, observe.State]:
    """Takes the running cluster through every minor. Returns the state after each `upgrade`."""
    states = {}
    for version in MINORS:
        upgrade(version)
        lab.settle()
        states[version] = observe.cluster_state(lab)
        for node in lab.nodes():
            replace_kubelet(lab, node, version)
        lab.settle()
    return states


def record_every_minor(lab: Lab, out: Path) -> None:
    def upgrade(version: str) -> None:
        # kubeadm's health check Job has 15 s, which a busy machine can miss.
        flags = ("--yes", "--ignore-preflight-errors=CreateJob")
        lab.on("cp1", released(version, "kubeadm"), "upgrade", "apply", f"v{version}", *flags)
        lab.on("w1", released(version, "kubeadm"), "upgrade", "node")

    lab.fresh(OLDEST)
    out.write_text(json.dumps(upgrade_every_minor(lab, upgrade)))


def recorded(lab: Lab, base: Base, make: Callable[[Lab, Path], None]) -> Any:
    # Stored inside the saved base, so that it is deleted with it: it has that base's keys and
    # addresses.
    observer = hashlib.sha256(Path(observe.__file__).read_bytes()).hexdigest()[:8]
    path = base.build(lab) / f"kubeadm-{observer}.json"
    with locked(HOME / f"locks/oracle-{base.name}"):
        return json.loads(once(path, lambda out: make(lab, out)).read_text())


def load(lab: Lab) -> Oracle:
    return Oracle(**recorded(lab, SINGLE, record))


def load_every_minor(lab: Lab) -> dict[str, observe.State]:
    return dict(recorded(lab, OLDEST, record_every_minor))


def load_rolls(lab: Lab, base: Base) -> dict[str, observe.State]:
    """The state after kubeadm has rolled the base to each of its targets in turn."""

    def record_rolls(lab: Lab, out: Path) -> None:
        lab.fresh(base)
        states = {}
        for version in base.targets:
            # From 1.35 kubeadm refuses cgroup v1, whatever the kubelet's configuration says.
            roll(lab, version, "--ignore-preflight-errors=CreateJob,SystemVerification")
            lab.settle()
            states[version] = observe.cluster_state(lab)
        out.write_text(json.dumps(states))

    return dict(recorded(lab, base, record_rolls))
