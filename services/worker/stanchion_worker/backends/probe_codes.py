"""The quantised matrices of the self-check: each type of code, with its usual factors."""

from dataclasses import replace

import torch
from torch import Tensor

from stanchion_worker.weights.codes import CODE_BITS, Codes, CodeType, Factor, levels
from stanchion_worker.weights.quantised import Quantised

WIDTH = 288  # more than one span of 256, and no multiple of it


def probe_matrices(num_rows: int, generator: torch.Generator) -> list[Quantised]:
    draw = RandomCodes((num_rows, WIDTH), generator)
    codes, scale, nested = draw.codes, draw.scale, draw.nested
    backwards = torch.arange(WIDTH).flip(0)  # runs keep their inputs, and so their exact rounding
    arrangements = (
        draw.symmetric("int4", 2**-6),
        draw.with_minima("int4", 2**-6),
        replace(draw.with_zeros("int4", 16, 2**-6), inputs=backwards),
        draw.with_minima("int5", 2**-7),
        replace(codes("int6", *nested(torch.int8, 16, -32, 2**-7)), zero=32),
        replace(draw.with_zeros("int8", 32, 2**-10), inputs=backwards),
        draw.with_zeros("int8", WIDTH, 2**-10),
        codes("iq4", *nested(torch.int8, 32, -32, 2**-9)),
        codes("fp4", scale(torch.float8_e8m0fnu, 32, 2**-5)),
        codes("fp4", scale(torch.float8_e4m3fn, 16, 8), scale(torch.float32, WIDTH, 2**-8)),
        codes("fp8", scale(torch.float32, 128, 2**-10)),
    )
    return [as_matrix(each) for each in arrangements]


class RandomCodes:
    """For matrices of one shape. A `size` is that of a typical scale."""

    def __init__(self, shape: tuple[int, int], generator: torch.Generator) -> None:
        (self._num_rows, self.width), self._generator = shape, generator

    def symmetric(self, kind: CodeType, size: float) -> Codes:
        codes = self.codes(kind, self.scale(torch.float16, 32, size))
        return replace(codes, zero=2 ** (CODE_BITS[kind] - 1))

    def with_minima(self, kind: CodeType, size: float) -> Codes:
        minima = self.nested(torch.uint8, 32, 0, 1 / 8)
        return replace(self.codes(kind, *self.nested(torch.uint8, 32, 0, size)), minima=minima)

    def with_zeros(self, kind: CodeType, span: int, size: float) -> Codes:
        zeros = self._whole(torch.uint8, span, 0, 2 ** CODE_BITS[kind])
        return replace(self.codes(kind, self.scale(torch.bfloat16, span, size)), zero=zeros)

    def codes(self, kind: CodeType, *scales: Factor) -> Codes:
        values = self._whole(torch.uint8, 1, 0, 2 ** CODE_BITS[kind]).values
        values[levels(kind)[values.int()].isnan()] = 0
        return Codes(type=kind, values=values, scales=scales)

    def scale(self, dtype: torch.dtype, span: int, size: float) -> Factor:
        steps = self._whole(torch.float32, span, 16, 64).values
        return Factor((steps * size / 32).to(dtype), span)

    def nested(self, dtype: torch.dtype, span: int, low: int, size: float) -> tuple[Factor, ...]:
        return self._whole(dtype, span, low, low + 64), self.scale(torch.float16, 256, size / 32)

    def _whole(self, dtype: torch.dtype, span: int, low: int, high: int) -> Factor:
        shape = self._num_rows, -(-self.width // span)
        return Factor(torch.randint(low, high, shape, generator=self._generator).to(dtype), span)


def as_matrix(codes: Codes) -> Quantised:
    def unpack(rows: slice | Tensor) -> Codes:
        own = codes.with_factors(lambda factor: Factor(factor.values[rows], factor.span))
        return replace(own, values=codes.values[rows])

    return Quantised.whole((len(codes.values), codes.num_inputs), unpack, CODE_BITS[codes.type])
