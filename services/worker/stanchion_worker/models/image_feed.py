"""Brings a step's rows from a vision tower into the model.

A tower's row takes the place of an embedding. With Qwen's deepstack it has further parts of the
same width, one to add after each of the first layers. A step without images is left as it is, so a
device's graphs record nothing of this.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from stanchion_worker.models.sublayer import Sublayer
from stanchion_worker.operations import Operations, Rows
from stanchion_worker.plan import StepPlan


class ImageFeed:
    def __init__(self, width: int, num_deep_layers: int = 0) -> None:
        self.num_deep_layers = num_deep_layers
        self._row_shape = 1 + num_deep_layers, width
        self._rows: list[int] = []
        self._values = torch.empty(0)

    def begin(self, plan: StepPlan) -> None:
        self._rows = [row for image in plan.images for row in image.rows]
        if plan.images:
            parts = [
                np.frombuffer(image.values, np.float32).reshape(len(image.rows), *self._row_shape)
                for image in plan.images
            ]
            self._values = torch.from_numpy(np.concatenate(parts))

    def place(self, embedded: Tensor) -> Tensor:
        if self._rows:
            embedded[self._rows] = self._values[:, 0].to(embedded)
        return embedded

    def addition(self, ops: Operations[Rows], layer: int) -> Sublayer[Rows]:
        """It stands as a `mix`, since it must see all of a step's rows."""

        def output(x: Rows, residual: Rows | None = None, /) -> Rows:
            return x

        return Sublayer(lambda x: x, ops.collective(partial(self._add, layer)), output)

    def _add(self, layer: int, hidden: Tensor) -> Tensor:
        if self._rows:
            hidden[self._rows] += self._values[:, 1 + layer].to(hidden)
        return hidden
