"""The reference result: real kubeadm's upgrade of the single-control-plane base, recorded once."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import observe
from bases import NEW, SINGLE
from driver import APPLY, Lab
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


def load(lab: Lab) -> Oracle:
    # Stored inside the saved base, so that it is deleted with it: it has that base's keys and
    # addresses.
    base = SINGLE.build(lab)
    observer = hashlib.sha256(Path(observe.__file__).read_bytes()).hexdigest()[:8]
    with locked(HOME / "locks/oracle"):
        stored = once(base / f"kubeadm-{observer}.json", lambda out: record(lab, out))
    return Oracle(**json.loads(stored.read_text()))
