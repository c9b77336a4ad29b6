"""Gives the layers that attend alike one storage, and finds each layer's place in it."""

from collections.abc import Callable
from typing import Any

from stanchion_worker.backends.base import Geometry


class KVStorage:
    def __init__(self, geometry: Geometry, make: Callable[..., Any], *arguments: Any) -> None:
        """`make` is given each group's geometry, and the arguments."""
        layers = geometry.layers
        by_spec = {group.layers[0]: make(group, *arguments) for group in geometry.groups}
        self.storages = list(by_spec.values())
        self.places = [(by_spec[spec], layers[:i].count(spec)) for i, spec in enumerate(layers)]
