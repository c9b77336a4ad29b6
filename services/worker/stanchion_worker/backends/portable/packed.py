"""Keeps a quantised matrix small on the device, and dequantises the rows that a product needs.

A step moves nothing between host and device, so that it can be captured as a graph. No tensor has
a float8 type, which Ascend and older GPUs lack: such numbers are bytes that index a table.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.weights.codes import CODE_BITS, Codes, CodeType, Factor, levels
from stanchion_worker.weights.quantised import Quantised

# Weights dequantised at a time: a CPU wants them in its cache, and an accelerator few launches.
_CPU_PIECE, _ACCELERATOR_PIECE = 2**19, 2**24
_PIECE_UNIT = 64  # rows
# For each of them, at worst: itself, and two factors and their product spread as wide, in float32.
_WORKSPACE_BYTES = 20
_PLANE_BITS = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # from a code's low bits up

_Rows = slice | Tensor


class PackedMatrix:
    """Its codes lie in the order of their inputs, without the padding that `Codes` may have."""

    def __init__(self, weight: Quantised, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._num_rows, self._width = num_rows, width = weight.shape
        limit = _CPU_PIECE if device.type == "cpu" else _ACCELERATOR_PIECE
        self._piece_rows = min(max(limit // width // _PIECE_UNIT, 1) * _PIECE_UNIT, num_rows)
        self.workspace_bytes = self._piece_rows * width * _WORKSPACE_BYTES

        pieces = weight.pieces()
        first = next(pieces)
        num_places = first.values.shape[1]
        run = math.gcd(first.group_size, num_places)  # of codes that share all their factors
        places = None if first.inputs is None else first.inputs.argsort()[num_places - width :]
        # Factors are broadcast over the runs, unless each input has to look up its own.
        self._run = run if places is None else 1
        self._run_of_input = None if places is None else (places // run).to(device)

        def held(factor: Factor) -> _HeldFactor:
            return _HeldFactor(factor, num_rows, run, num_places // run, device)

        bits = _PLANE_BITS[CODE_BITS[first.type]]
        self._planes = [_Plane(each, num_rows, width, device) for each in bits]
        self._levels = None if first.type.startswith("int") else _levels(first.type, device)
        self._scales, self._minima = [*map(held, first.scales)], [*map(held, first.minima)]
        self._zero = held(first.zero) if isinstance(first.zero, Factor) else first.zero
        row = 0
        for piece in chain([first], pieces):
            self._write(slice(row, row := row + len(piece.values)), piece, places)

    def rows(self, rows: _Rows) -> Tensor:
        """In the activations' type, rounded once from `Codes.dequantised`'s float32."""
        weights = torch.unflatten(self._levels_of(rows), 1, (self._width // self._run, self._run))
        if isinstance(self._zero, _HeldFactor):
            weights -= self._product([self._zero], rows)
        elif self._zero:
            weights -= self._zero
        weights *= self._product(self._scales, rows)
        if self._minima:
            weights -= self._product(self._minima, rows)
        return weights.flatten(1).to(self._dtype)

    def linear(self, bias: Tensor | None, x: Tensor, residual: Tensor | None = None) -> Tensor:
        def of(rows: slice) -> Tensor:
            return functional.linear(x, self.rows(rows), None if bias is None else bias[rows])

        if not len(x):  # the output layer, in a step that wants no logits
            return x.new_empty(0, self._num_rows)
        if self._piece_rows == self._num_rows:
            product = of(slice(None))
        else:
            product = x.new_empty(len(x), self._num_rows)
            for first in range(0, self._num_rows, self._piece_rows):
                rows = slice(first, first + self._piece_rows)
                product[:, rows] = of(rows)
        return product if residual is None else product.add_(residual)

    def _write(self, rows: slice, piece: Codes, places: Tensor | None) -> None:
        codes = piece.values if places is None else piece.values.index_select(1, places)
        for plane in self._planes:
            codes = plane.take_low_bits(rows, codes)
        zeros = [self._zero] if isinstance(self._zero, _HeldFactor) else []
        for held, factor in zip([*self._scales, *self._minima, *zeros], piece.factors, strict=True):
            held.write(rows, factor)

    def _levels_of(self, rows: _Rows) -> Tensor:
        low, *further = self._planes
        codes = low.read(rows)
        for high in further:
            codes = codes.add(high.read(rows), alpha=2**low.bits)
        return codes.float() if self._levels is None else _looked_up(self._levels, codes)

    def _product(self, factors: Sequence["_HeldFactor"], rows: _Rows) -> Tensor:
        """To broadcast against [rows, runs, run]."""
        product = reduce(torch.mul, (each.read(rows) for each in factors))
        if self._run_of_input is not None and product.shape[1] > 1:
            product = product.index_select(1, self._run_of_input)
        return product[:, :, None]


class _Plane:
    """Some bits of every code. A row is cut into `8 // bits` sections, which share its bytes."""

    def __init__(self, bits: int, num_rows: int, width: int, device: torch.device) -> None:
        self.bits, self._width, self._shifts = bits, width, _shifts(bits, device)
        row_bytes = -(-width * bits // 8)
        self._bytes = torch.empty(num_rows, row_bytes, dtype=torch.uint8, device=device)

    def take_low_bits(self, rows: slice, codes: Tensor) -> Tensor:
        """Returns what is left of the codes."""
        num_sections, row_bytes = len(self._shifts), self._bytes.shape[1]
        low = functional.pad(codes & 2**self.bits - 1, (0, num_sections * row_bytes - self._width))
        sections = enumerate(low.chunk(num_sections, dim=1))
        self._bytes[rows] = reduce(torch.bitwise_or, (x << i * self.bits for i, x in sections))
        return codes >> self.bits

    def read(self, rows: _Rows) -> Tensor:
        if self.bits == 8:
            return self._bytes[rows]
        sections: Tensor = (self._bytes[rows][:, None] >> self._shifts) & 2**self.bits - 1
        return sections.flatten(1)[:, : self._width]


class _HeldFactor:
    def __init__(
        self, like: Factor, num_rows: int, run: int, num_runs: int, device: torch.device
    ) -> None:
        dtype, num_columns = like.values.dtype, like.values.shape[1]
        is_float8 = dtype.is_floating_point and dtype.itemsize == 1
        self._table = _float8_values(dtype, device) if is_float8 else None
        held_type = torch.uint8 if is_float8 else dtype
        self._values = torch.empty(num_rows, num_columns, dtype=held_type, device=device)
        self._repeats, self._num_runs = 1 if like.is_per_row else like.span // run, num_runs

    def write(self, rows: slice, factor: Factor) -> None:
        self._values[rows] = factor.values.view(self._values.dtype)

    def read(self, rows: _Rows) -> Tensor:
        """[rows, runs], or one column for all, in float32."""
        held = self._values[rows]
        values = held.float() if self._table is None else _looked_up(self._table, held)
        return values[:, :, None].expand(-1, -1, self._repeats).flatten(1)[:, : self._num_runs]


def _looked_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.int().flatten()).view(codes.shape)


# A mixture of experts has tens of thousands of matrices, which share these.


@cache
def _levels(kind: CodeType, device: torch.device) -> Tensor:
    return levels(kind).to(device)


@cache
def _float8_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(device)


@cache
def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8)[:, None].to(device)
