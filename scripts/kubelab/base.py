"""Clusters that are built once and saved, so that every later use starts from the same copy."""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import kubeadm, parts, vm
from .cluster import Cluster
from .layout import HOME, SAVED
from .prepare import prepare
from .process import locked


@dataclass(frozen=True)
class Base:
    name: str
    shape: kubeadm.Shape
    targets: tuple[str, ...]
    """The releases that it will be upgraded to."""
    before_init: Callable[[Cluster], None] | None = None

    def saved_name(self, supplied: list[Path]) -> str:
        """The name of the saved copy. It hashes the definition, so an edited base is rebuilt."""
        recipe = kubeadm.init_config(self.shape) + repr(self.shape) + repr(supplied)
        if self.before_init:
            recipe += inspect.getsource(self.before_init)
        return f"{self.name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"

    def supplied_parts(self) -> list[Path]:
        """Raises MissingPartError if one is absent."""
        return [
            parts.require(name, version)
            for name in self.shape.parts
            for version in (("3.5", "3.6") if name == "etcd" else ("",))
        ]

    def build(self, cluster: Cluster) -> Path:
        """Returns the saved copy's path. If the copy must be built first, `cluster` is stopped."""
        supplied = self.supplied_parts()
        prepare([self.shape.version, *self.targets])
        saved = SAVED / self.saved_name(supplied)
        with locked(HOME / "locks" / saved.name):
            if not saved.exists():
                if isinstance(cluster, vm.VirtualMachine):
                    vm.up(cluster, self.shape)
                else:
                    kubeadm.up(cluster, self.shape, self.before_init)
                cluster.save(saved.name)
        return saved

    def start(self, cluster: Cluster) -> None:
        cluster.restore(self.build(cluster).name)


VIRTUAL_MACHINE = Base("vm", kubeadm.Shape("1.33.4", workers=0), ("1.34.3",))
