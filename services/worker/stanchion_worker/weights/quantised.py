"""A weight that stays in its file until a backend asks for the codes of some of its rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stanchion_worker.weights.codes import Codes
from stanchion_worker.weights.weight import ALL, Weight

Unpack = Callable[[slice | Tensor], Codes]  # of these rows, whole; a slice has a step of 1

_PIECE_CODES = 2**22  # unpacked at a time, so that loading takes little more than it keeps
_PIECE_UNIT = 192  # rows: whole panels of the kernels


@dataclass(frozen=True)
class Quantised(Weight):
    unpack: Unpack  # gives the same types, spans and inputs for any rows
    bits: float  # that one weight takes as stored, with its share of the factors
    rows: range | Tensor
    columns: range

    @classmethod
    def whole(cls, shape: tuple[int, int], unpack: Unpack, bits: float) -> "Quantised":
        return cls(unpack, bits, range(shape[0]), range(shape[1]))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), len(self.columns)

    def part(self, rows: slice | Tensor, columns: slice = ALL) -> "Quantised":
        own = self.rows[rows] if isinstance(rows, slice) else _listed(self.rows)[rows]
        return replace(self, rows=own, columns=self.columns[columns])

    def codes(self) -> Codes:
        rows = self.rows
        if isinstance(rows, range) and rows.step == 1:
            return self.unpack(slice(rows.start, rows.stop)).of_inputs(self.columns)
        return self.unpack(_listed(rows)).of_inputs(self.columns)

    def pieces(self) -> Iterator[Codes]:
        """Of consecutive rows."""
        size = max(_PIECE_CODES // len(self.columns) // _PIECE_UNIT, 1) * _PIECE_UNIT
        return (self.part(slice(row, row + size)).codes() for row in range(0, len(self), size))

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([piece.dequantised().to(dtype) for piece in self.pieces()])


def _listed(rows: range | Tensor) -> Tensor:
    return torch.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
