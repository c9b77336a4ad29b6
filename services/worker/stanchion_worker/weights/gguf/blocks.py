"""Unpacks ggml's blocks to codes. It only moves bits, so the values are those of the file."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from stanchion_worker.weights.codes import Codes, CodeType, Factor

Bytes = npt.NDArray[np.integer[Any]]  # [rows, bytes], in uint8, which numpy's stubs lose track of


class _Fields:
    """Takes the fields of all blocks, in the order in which one block holds them."""

    def __init__(self, rows: Bytes, kind: Type) -> None:
        self._size, block_bytes = GGML_QUANT_SIZES[kind]
        self._blocks = rows.reshape(len(rows), rows.shape[1] // block_bytes, block_bytes)
        self._start = 0

    def take(self, count: int) -> Bytes:
        field = self._blocks[:, :, self._start : self._start + count]
        self._start += count
        # Copied as items of `count` bytes, since numpy is slow at short inner loops.
        return field.view(f"V{count}")[:, :, 0].copy().view(np.uint8)

    def half(self) -> Factor:
        return _factor(self.take(2), self._size, torch.float16)


def _factor(values: Bytes, span: int, dtype: torch.dtype = torch.uint8) -> Factor:
    return Factor(torch.from_numpy(values).view(dtype), span)


def _side_by_side(parts: list[Bytes], run: int) -> Bytes:
    """The parts take turns, `run` bytes at a time."""
    joined = np.stack([part.view(f"V{run}") for part in parts], axis=2)
    return joined.reshape(len(joined), joined.shape[1] * len(parts)).view(np.uint8)


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` of bytes gives its lowest bits as that many numbers, then its next bits."""
    mask = 2**bits - 1
    return _side_by_side([(packed >> shift) & mask for shift in range(0, 8, bits)], run)


def _joined(low: Bytes, high: Bytes, low_bits: int = 4) -> Tensor:
    high *= 2**low_bits
    low |= high
    return torch.from_numpy(low)


def _nibbles(fields: _Fields, count: int = 16, run: int = 16) -> Tensor:
    return torch.from_numpy(_spread(fields.take(count), 4, run))


def _five_bits(fields: _Fields) -> Tensor:
    high = np.unpackbits(fields.take(4).view(np.uint8), axis=1, bitorder="little")
    return _joined(_spread(fields.take(16), 4, 16), high)


def _centred(kind: CodeType, zero: int, codes: Callable[[_Fields], Tensor], f: _Fields) -> Codes:
    scale = f.half()
    return Codes(type=kind, values=codes(f), scales=(scale,), zero=zero)


def _offset(kind: CodeType, codes: Callable[[_Fields], Tensor], f: _Fields) -> Codes:
    scale, added = f.half(), f.half()
    minimum = Factor(-added.values, added.span)
    return Codes(type=kind, values=codes(f), scales=(scale,), minima=(minimum,))


def _signed_bytes(fields: _Fields) -> Tensor:
    return torch.from_numpy(fields.take(32) ^ 128)


def _q2_k(f: _Fields) -> Codes:
    both, values = f.take(16), torch.from_numpy(_spread(f.take(64), 2, 32))
    scales, minima = (f.half(), _factor(both & 15, 16)), (f.half(), _factor(both >> 4, 16))
    return Codes(type="int4", values=values, scales=scales, minima=minima)


def _q3_k(f: _Fields) -> Codes:
    high, low = _spread(f.take(32), 1, 32), _spread(f.take(64), 2, 32)
    small = _joined(_spread(f.take(8), 4, 8), _spread(f.take(4), 2, 4)).view(torch.int8) - 32
    scales = f.half(), Factor(small, 16)
    return Codes(type="int4", values=_joined(low, high, 2), scales=scales, zero=4)


def _k_factors(f: _Fields) -> tuple[tuple[Factor, Factor], tuple[Factor, Factor]]:
    """Twelve bytes hold eight scales and eight minima of six bits."""
    scale, minimum = f.half(), f.half()
    first_scales, first_minima, rest = f.take(4), f.take(4), f.take(4)

    def eight(first: Bytes, low: Bytes) -> Factor:
        return _factor(_side_by_side([first & 63, low | (first >> 2) & 48], 4), 32)

    return (scale, eight(first_scales, rest & 15)), (minimum, eight(first_minima, rest >> 4))


def _q4_k(f: _Fields) -> Codes:
    scales, minima = _k_factors(f)
    return Codes(type="int4", values=_nibbles(f, 128, 32), scales=scales, minima=minima)


def _q5_k(f: _Fields) -> Codes:
    scales, minima = _k_factors(f)
    high, low = _spread(f.take(32), 1, 32), _spread(f.take(128), 4, 32)
    return Codes(type="int5", values=_joined(low, high), scales=scales, minima=minima)


def _q6_k(f: _Fields) -> Codes:
    values = _joined(_spread(f.take(128), 4, 64), _spread(f.take(64), 2, 32))
    small = _factor(f.take(16), 16, torch.int8)
    return Codes(type="int6", values=values, scales=(f.half(), small), zero=32)


def _iq4_xs(f: _Fields) -> Codes:
    scale, high, low = f.half(), _spread(f.take(2), 2, 1), _spread(f.take(4), 4, 1)
    small = Factor(_joined(low, high).view(torch.int8) - 32, 32)
    return Codes(type="iq4", values=_nibbles(f, 128), scales=(scale, small))


def _mxfp4(f: _Fields) -> Codes:
    scale = _factor(f.take(1), 32, torch.float8_e8m0fnu)
    return Codes(type="fp4", values=_nibbles(f), scales=(scale,))


def _nvfp4(f: _Fields) -> Codes:
    scales = f.take(4) & 127
    scales[scales == 127] = 0  # ggml's scales have no sign, and it reads their NaN as 0
    factor = _factor(scales, 16, torch.float8_e4m3fn)
    return Codes(type="fp4", values=_nibbles(f, 32, 8), scales=(factor,))


_UNPACKERS: dict[Type, Callable[[_Fields], Codes]] = {
    Type.Q4_0: partial(_centred, "int4", 8, _nibbles),
    Type.Q4_1: partial(_offset, "int4", _nibbles),
    Type.Q5_0: partial(_centred, "int5", 16, _five_bits),
    Type.Q5_1: partial(_offset, "int5", _five_bits),
    Type.Q8_0: partial(_centred, "int8", 128, _signed_bytes),
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: partial(_centred, "iq4", 0, _nibbles),
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
    Type.NVFP4: _nvfp4,
}
BLOCK_TYPES = _UNPACKERS.keys()


def unpack_blocks(rows: Bytes, kind: Type) -> Codes:
    """The result shares no memory with `rows`."""
    return _UNPACKERS[kind](_Fields(rows, kind))
