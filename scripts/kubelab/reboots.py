"""Starts a node again after it has rebooted itself, since a container only exits."""

import json
import time

from .cluster import REBOOT_REQUEST, Cluster
from .process import attempt


def has_exited(cluster: Cluster, node: str) -> bool:
    state = attempt(*cluster.runc_argv("state", node))
    return state.returncode == 0 and json.loads(state.stdout)["status"] == "stopped"


def main(cluster: Cluster) -> None:
    while cluster.netns.exists():
        for node in cluster.nodes():
            if cluster.path(node, REBOOT_REQUEST).exists() and has_exited(cluster, node):
                cluster.halt(node)
                cluster.boot(node)
        time.sleep(0.5)


if __name__ == "__main__":
    main(Cluster())
