"""Lets several recordings of one model read the same packed weights."""

from collections.abc import Sequence
from typing import Any

from stanchion_worker import _kernels
from stanchion_worker.backends.cpu.products import Packing, Products
from stanchion_worker.weights.weight import Weight


class SharedProducts(Products):
    """All that are given one list must ask for the same weights in the same order."""

    def __init__(self, matrices: list[_kernels.Matrix], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._matrices = matrices
        self._num_asked = 0

    def _matrix(self, parts: Sequence[Weight], packing: Packing, is_gated: bool) -> _kernels.Matrix:
        if self._num_asked == len(self._matrices):
            self._matrices.append(super()._matrix(parts, packing, is_gated))
        self._num_asked += 1
        return self._matrices[self._num_asked - 1]
