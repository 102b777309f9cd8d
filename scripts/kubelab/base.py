"""Clusters that are built once and saved, so that every later use starts from the same copy."""

import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass

from . import kubeadm
from .cluster import Cluster
from .layout import SAVED
from .prepare import prepare


@dataclass(frozen=True)
class Base:
    name: str
    shape: kubeadm.Shape
    targets: tuple[str, ...]
    """The releases that it will be upgraded to."""
    before_init: Callable[[Cluster], None] | None = None

    def saved_name(self) -> str:
        """Depends on the recipe, so that an edited base is built again."""
        recipe = kubeadm.init_config(self.shape) + repr(self.shape)
        if self.before_init:
            recipe += inspect.getsource(self.before_init)
        return f"{self.name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"

    def start(self, cluster: Cluster) -> None:
        prepare([self.shape.version, *self.targets])
        if not (SAVED / self.saved_name()).exists():
            kubeadm.up(cluster, self.shape, self.before_init)
            cluster.save(self.saved_name())
        cluster.restore(self.saved_name())
