"""Gives the layers that attend alike one storage, and finds each layer's place in it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from stanchion_worker.backends.base import Geometry


class KVStorage:
    def __init__(self, geometry: Geometry, make: Callable[..., Any], *arguments: Any) -> None:
        """`make` is given each group's geometry, and the arguments."""
        layers = geometry.layers
        by_spec = {
            spec: make(replace(geometry, layers=(spec,) * layers.count(spec)), *arguments)
            for spec in dict.fromkeys(layers)
        }
        self.storages = list(by_spec.values())
        self.places = [(by_spec[spec], layers[:i].count(spec)) for i, spec in enumerate(layers)]

    def begin(self, step: object) -> None:
        for storage in self.storages:
            storage.begin(step)

    def __call__(self, layer: int, *inputs: Tensor) -> Tensor:
        storage, index = self.places[layer]
        attended: Tensor = storage(index, *inputs)
        return attended
