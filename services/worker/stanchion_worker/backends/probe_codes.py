"""The quantised matrices of the self-check: each type of code, with its usual factors."""

from dataclasses import replace

import torch
from torch import Tensor

from stanchion_worker.weights.codes import CODE_BITS, Codes, CodeType, Factor, levels
from stanchion_worker.weights.quantised import Quantised

WIDTH = 288  # more than one span of 256, and no multiple of it


def probe_matrices(num_rows: int, generator: torch.Generator) -> list[Quantised]:
    def whole(dtype: torch.dtype, span: int, low: int, high: int) -> Factor:
        shape = num_rows, -(-WIDTH // span)
        return Factor(torch.randint(low, high, shape, generator=generator).to(dtype), span)

    def scale(dtype: torch.dtype, span: int, size: float) -> Factor:
        return Factor((whole(torch.float32, span, 16, 64).values * size / 32).to(dtype), span)

    def nested(dtype: torch.dtype, span: int, low: int, size: float) -> tuple[Factor, ...]:
        return whole(dtype, span, low, low + 64), scale(torch.float16, 256, size / 32)

    def codes(kind: CodeType, *scales: Factor) -> Codes:
        values = whole(torch.uint8, 1, 0, 2 ** CODE_BITS[kind]).values
        values[levels(kind)[values.int()].isnan()] = 0
        return Codes(type=kind, values=values, scales=scales)

    def with_minima(kind: CodeType, size: float) -> Codes:
        minima = nested(torch.uint8, 32, 0, 1 / 8)
        return replace(codes(kind, *nested(torch.uint8, 32, 0, size)), minima=minima)

    def with_zeros(kind: CodeType, span: int, size: float) -> Codes:
        zeros = whole(torch.uint8, span, 0, 2 ** CODE_BITS[kind])
        return replace(codes(kind, scale(torch.bfloat16, span, size)), zero=zeros)

    backwards = torch.arange(WIDTH).flip(0)  # runs keep their inputs, and so their exact rounding
    arrangements = (
        replace(codes("int4", scale(torch.float16, 32, 2**-6)), zero=8),
        with_minima("int4", 2**-6),
        replace(with_zeros("int4", 16, 2**-6), inputs=backwards),
        with_minima("int5", 2**-7),
        replace(codes("int6", *nested(torch.int8, 16, -32, 2**-7)), zero=32),
        with_zeros("int8", 32, 2**-10),
        codes("iq4", *nested(torch.int8, 32, -32, 2**-9)),
        codes("fp4", scale(torch.float8_e8m0fnu, 32, 2**-5)),
        codes("fp4", scale(torch.float8_e4m3fn, 16, 8), scale(torch.float32, WIDTH, 2**-8)),
        codes("fp8", scale(torch.float32, 128, 2**-10)),
    )
    return [_matrix(each) for each in arrangements]


def _matrix(codes: Codes) -> Quantised:
    def unpack(rows: slice | Tensor) -> Codes:
        own = codes.with_factors(lambda factor: Factor(factor.values[rows], factor.span))
        return replace(own, values=codes.values[rows])

    return Quantised.whole((len(codes.values), WIDTH), unpack, CODE_BITS[codes.type])
