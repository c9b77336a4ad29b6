"""A tensor of a GGUF file, or some of its rows. Nothing is read until it is asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Literal
from weakref import WeakValueDictionary

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf.header import TensorInfo
from stanchion_worker.weights.codes import CODE_BITS, Codes, Factor
from stanchion_worker.weights.gguf.blocks import BLOCK_TYPES, Bytes, unpack_blocks
from stanchion_worker.weights.gguf.widening import RARE_TYPES, widen
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.source import FLOAT_TYPES
from stanchion_worker.weights.weight import ALL, Floats, Weight

# A mapping keeps a file descriptor, so the experts of a stack share one for as long as it is used.
_mappings: WeakValueDictionary[TensorInfo, Bytes] = WeakValueDictionary()


@dataclass(frozen=True)
class Stored:
    name: str  # in the file
    info: TensorInfo
    shape: tuple[int, ...]
    # A row for each index but the last, or for each number of a vector.
    matrix: Callable[[], Weight]

    @classmethod
    def in_file(cls, name: str, info: TensorInfo) -> "Stored":
        shape = _as_matrix(info.shape)
        if info.type.name in FLOAT_TYPES:
            return cls(name, info, info.shape, partial(_floats, info, shape))
        if len(info.shape) < 2 or not (info.type in BLOCK_TYPES or info.type in RARE_TYPES):
            raise StartupError(
                f"The tensor {name} of {info.path} has the type {info.type.name}, which is not "
                "supported for it; use another of the model's files, such as Q4_K_M"
            )
        weight = Quantised.whole(shape, partial(_unpack, info), unpacked_bits(info.type))
        return cls(name, info, info.shape, lambda: weight)

    def values(self) -> Tensor:
        return self.matrix().dequantised(torch.float32).reshape(self.shape)

    def rows(self, index: slice | Tensor) -> "Stored":
        """Of a matrix or a vector."""
        count = len(range(self.shape[0])[index] if isinstance(index, slice) else index)
        return self._with((count, *self.shape[1:]), lambda: self.matrix().part(index))

    def expert(self, index: int) -> "Stored":
        """Of a stack of matrices or vectors."""
        shape = self.shape[1:]
        if len(shape) == 1:
            return self.computed(shape, lambda stack: stack[index])
        rows = slice(index * shape[0], (index + 1) * shape[0])
        return self._with(shape, lambda: self.matrix().part(rows))

    def columns(self, order: Tensor) -> "Stored":
        """Of a whole matrix. Codes stay in their blocks, and are told their inputs."""

        def matrix() -> Weight:
            weight, inputs = self.matrix(), order.argsort()
            if isinstance(weight, Floats):
                return Floats(weight.values[:, order])
            return _changed(weight, lambda codes, _: replace(codes, inputs=inputs))

        return self._with(self.shape, matrix)

    def scaled(self, scales: "Stored") -> "Stored":
        """Of a whole quantised tensor, by one number for each of its matrices."""
        each = cache(lambda: scales.values().clone().flatten())
        num_rows = _as_matrix(self.shape)[0]

        def change(codes: Codes, rows: slice | Tensor) -> Codes:
            places = torch.arange(*rows.indices(num_rows)) if isinstance(rows, slice) else rows
            factor = Factor(each()[places // self.shape[-2], None], self.shape[-1])
            return replace(codes, scales=(*codes.scales, factor))

        return self._with(self.shape, lambda: _changed(self.matrix(), change))

    def computed(
        self, shape: tuple[int, ...], change: Callable[[Tensor], Tensor] = lambda x: x
    ) -> "Stored":
        """In float32, so for small tensors."""
        return self._with(shape, lambda: Floats(change(self.values()).reshape(_as_matrix(shape))))

    def check_shape(self, *shape: int) -> None:
        if self.shape == shape:
            return
        whole = "" if self.shape == self.info.shape else f" (stored as {list(self.info.shape)})"
        raise StartupError(
            f"The tensor {self.name} of {self.info.path} has shape {list(self.shape)}{whole} where "
            f"the file's metadata implies {list(shape)}; download or convert the model again"
        )

    def _with(self, shape: tuple[int, ...], matrix: Callable[[], Weight]) -> "Stored":
        return Stored(self.name, self.info, shape, matrix)


@dataclass(frozen=True)
class Halves(Weight):
    """Two matrices, perhaps of different types, for a family that reads them as the rows of one."""

    first: Weight
    second: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.first) + len(self.second), self.first.shape[1]

    def part(self, rows: slice | Tensor, columns: slice = ALL) -> Weight:
        size = len(self.first)
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self))
            if stop <= size:
                return self.first.part(rows, columns)
            if start >= size:
                return self.second.part(slice(start - size, stop - size, step), columns)
        return Floats(self.dequantised(torch.float32)[rows, columns])

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        return torch.cat([self.first.dequantised(dtype), self.second.dequantised(dtype)])


@cache
def unpacked_bits(kind: Type) -> float:
    """That a weight of a quantised type takes as codes, with its share of the factors."""
    size, block_bytes = GGML_QUANT_SIZES[kind]
    codes = _codes(np.zeros((1, block_bytes), np.uint8), kind)
    return CODE_BITS[codes.type] + sum(8 * each.values.nbytes for each in codes.factors) / size


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def _changed(weight: Weight, change: Callable[[Codes, slice | Tensor], Codes]) -> Weight:
    assert isinstance(weight, Quantised)
    unpack = weight.unpack
    return replace(weight, unpack=lambda rows: change(unpack(rows), rows))


def _floats(info: TensorInfo, shape: tuple[int, int]) -> Weight:
    if (mapping := _mappings.get(info)) is None:
        mapping = _mappings[info] = _mapped(info.path, info.offset, info.num_bytes, "c")
    return Floats(torch.from_numpy(mapping).view(FLOAT_TYPES[info.type.name]).reshape(shape))


def _unpack(info: TensorInfo, rows: slice | Tensor) -> Codes:
    """The mapping ends with the call, and its pages leave memory."""
    mapping = np.asarray(_mapped(info.path, info.offset, info.num_bytes, "r"))
    index = rows if isinstance(rows, slice) else rows.numpy()
    return _codes(mapping.reshape(math.prod(info.shape[:-1]), -1)[index], info.type)


def _codes(rows: Bytes, kind: Type) -> Codes:
    return unpack_blocks(rows, kind) if kind in BLOCK_TYPES else widen(rows, kind)


def _mapped(path: Path, offset: int, size: int, mode: Literal["r", "c"]) -> Bytes:
    try:
        return np.memmap(path, np.uint8, mode, offset, (size,))
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path} ({error}); download it again") from error
