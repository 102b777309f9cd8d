"""Reads the JSON events of `upgrade cluster -o json`."""

import json
from typing import Any

from bases import SUFFIX
from driver import Result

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


def on_node(node: str) -> dict[str, str]:
    return {"kubernetes.io/hostname": node + SUFFIX}
