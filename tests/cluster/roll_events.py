"""Reads the JSON events of `upgrade cluster -o json`."""

import json
import re
import signal
import time
from typing import Any

from bases import SUFFIX
from driver import Result, Run

ROLL_LIMIT_S = 420


def events(result: Result, kind: str, stage: str | None = None) -> list[Any]:
    lines = map(json.loads, result.stdout.splitlines())
    return [one for one in lines if (one["event"], one.get("stage")) == (kind, stage)]


def started(result: Result, stage: str) -> list[str]:
    """The short names of the nodes that began this stage, in order."""
    return [one["node"].split(".")[0] for one in events(result, "started", stage)]


def drained(result: Result) -> list[str]:
    return started(result, "drain")


def findings(result: Result, check: str) -> str:
    found = events(result, "plan")[0]["findings"]
    return "\n".join(one["message"] for one in found if one["check"] == check)


def at(node: str, stage: str) -> str:
    """Text that a roll prints as this node begins this stage."""
    return f'"node":"{node}{SUFFIX}","stage":"{stage}"'


def kill_at(run: Run, stage: str, after_s: float = 0) -> None:
    """Kills a command that has `-o json` as it begins this stage, on any node."""
    begun = re.compile(f'"event":"started".*"stage":"{stage}"')
    run.run_until(lambda: bool(begun.search((run.folder / "out").read_text())))
    time.sleep(after_s)
    run.send(signal.SIGKILL)
    run.wait()


def on_node(node: str) -> dict[str, str]:
    return {"kubernetes.io/hostname": node + SUFFIX}
