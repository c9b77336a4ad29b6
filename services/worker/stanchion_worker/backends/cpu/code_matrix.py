"""Packs quantised weights for the kernels, a few rows at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stanchion_worker import _kernels
from stanchion_worker.weights.codes import Codes, Factor
from stanchion_worker.weights.quantised import Quantised

_BLOCK_INPUTS = 256  # which a factor's span must divide

Planes = tuple[tuple[_kernels.FactorType, int], ...]  # types and spans


@dataclass(frozen=True)
class CodeScheme:
    """All that the parts of one native matrix must have in common."""

    type: _kernels.CodeType
    zero: int
    scales: Planes
    minima: Planes
    zeros: Planes
    num_places: int
    inputs: bytes  # of int32; empty if each code multiplies the input at its place


def scheme_of(weight: Quantised) -> CodeScheme:
    codes, _ = _in_blocks(weight.part(slice(1)).codes())
    zero = codes.zero
    return CodeScheme(
        type=_kernels.CodeType[codes.type],
        zero=0 if isinstance(zero, Factor) else zero,
        scales=_planes(codes.scales),
        minima=_planes(codes.minima),
        zeros=_planes([zero] if isinstance(zero, Factor) else []),
        num_places=codes.values.shape[1],
        inputs=b"" if codes.inputs is None else codes.inputs.int().numpy().tobytes(),
    )


def code_matrix(
    processor: _kernels.Processor,
    parts: Sequence[Quantised],
    scheme: CodeScheme,
    *,
    is_gated: bool = False,
    in_float32: bool = False,
) -> _kernels.CodeMatrix:
    matrix = _kernels.CodeMatrix(processor, scheme, sum(map(len, parts)), is_gated, in_float32)
    first = 0
    for piece in (piece for part in parts for piece in part.pieces()):
        codes, row_scales = _in_blocks(piece)
        factors = [_bytes_of(each.values) for each in codes.factors]
        matrix.fill(processor, first, codes.values.contiguous(), factors, row_scales)
        first += len(row_scales)
    return matrix


def _in_blocks(codes: Codes) -> tuple[Codes, Tensor]:
    """With spans that divide a block, the finer first, and apart from them a scale for each row."""
    num_rows, width = codes.values.shape
    row_scales = torch.ones(num_rows)
    if not codes.minima:  # which that scale would multiply too
        for each in codes.scales:
            if each.is_per_row:
                row_scales *= each.values[:, 0].float()
        codes = replace(codes, scales=tuple(x for x in codes.scales if not x.is_per_row))

    def fit(factor: Factor) -> Factor:
        span = _BLOCK_INPUTS if factor.is_per_row else math.gcd(factor.span, _BLOCK_INPUTS)
        if span == factor.span and not factor.is_per_row:
            return factor
        values = factor.at(torch.arange(0, width, span), span).values
        return Factor(values.expand(num_rows, -(-width // span)), span)

    def in_order(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        return tuple(sorted(factors, key=lambda factor: factor.span))

    codes = codes.with_factors(fit)
    return replace(codes, scales=in_order(codes.scales), minima=in_order(codes.minima)), row_scales


def _planes(factors: Sequence[Factor]) -> Planes:
    names = (str(each.values.dtype).removeprefix("torch.") for each in factors)
    return tuple((_kernels.FactorType[x], y.span) for x, y in zip(names, factors, strict=True))


def _bytes_of(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
