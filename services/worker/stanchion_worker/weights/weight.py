"""A matrix in the scheme that it is stored in. How it is multiplied is the backend's choice."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

ALL = slice(None)


class Weight(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """[outputs, inputs]"""

    def part(self, rows: slice | Tensor, columns: slice = ALL) -> "Weight":
        """A slice should be a view: a model is built twice, the first time only to be measured."""

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        """The reference, and what a backend multiplies by if it has no kernel for the scheme."""

    def __len__(self) -> int:
        return self.shape[0]


@dataclass(frozen=True)
class Floats(Weight):
    values: Tensor
    rounded_to: torch.dtype | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def part(self, rows: slice | Tensor, columns: slice = ALL) -> Weight:
        return Floats(self.values[rows, columns], self.rounded_to)

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(self.rounded_to or dtype).to(dtype)
