"""The one form that every quantised scheme unpacks to: small codes, and factors that they share.

A weight is `product(scales) * (level(code) - zero) - product(minima)`. Unpacking only moves bits,
so the values stay the published ones. Backends pack this form, and know no scheme.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

# An integer code is its own level, from 0 up. "iq4" indexes ggml's table; the floats are E2M1 and
# E4M3.
CodeType = Literal["int4", "int5", "int6", "int8", "iq4", "fp4", "fp8"]
CODE_BITS: dict[CodeType, int] = {
    "int4": 4,
    "int5": 5,
    "int6": 6,
    "int8": 8,
    "iq4": 4,
    "fp4": 4,
    "fp8": 8,
}
UNUSED = -1  # in `Codes.inputs`

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_GROUP_UNIT, _LEAST_GROUP_UNIT = 32, 16  # no factor changes within a run of this many codes


def levels(kind: CodeType) -> Tensor:
    """By code, in float32."""
    match kind:
        case "iq4":
            return torch.tensor(_IQ4_LEVELS, dtype=torch.float32)
        case "fp4":
            return torch.tensor([sign * x for sign in (1.0, -1.0) for x in _FP4_MAGNITUDES])
        case "fp8":
            return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    return torch.arange(2 ** CODE_BITS[kind], dtype=torch.float32)


@dataclass(frozen=True)
class Factor:
    """A number for each run of `span` codes in a row. A lone column serves the whole row.

    It keeps its stored type, which is what it costs: int8, uint8, float16, bfloat16, float32,
    float8_e4m3fn or float8_e8m0fnu.
    """

    values: Tensor  # [outputs, ceil(codes in a row / span)]
    span: int

    @property
    def is_per_row(self) -> bool:
        return self.values.shape[1] == 1

    def at(self, places: Tensor, span: int) -> "Factor":
        """For new runs of `span` codes, each of which begins with the code at that place."""
        if self.is_per_row:
            return Factor(self.values, span * len(places))
        return Factor(self.values.index_select(1, places // self.span), span)

    def expanded(self, width: int) -> Tensor:
        """In float32, to broadcast against [outputs, width]."""
        values = self.values.float()
        return values if self.is_per_row else values.repeat_interleave(self.span, 1)[:, :width]


@dataclass(frozen=True, kw_only=True)
class Codes:
    type: CodeType
    values: Tensor  # [outputs, places], in uint8
    scales: tuple[Factor, ...]  # one or two
    zero: int | Factor = 0  # only of integer codes
    minima: tuple[Factor, ...] = ()  # up to two, and only beside a `zero` that is one number
    # [places]: the input that each code multiplies, or `UNUSED`. By default, the one at its place.
    inputs: Tensor | None = None

    @property
    def factors(self) -> list[Factor]:
        return [*self.scales, *self.minima, *([self.zero] if isinstance(self.zero, Factor) else [])]

    @property
    def num_inputs(self) -> int:
        return self.values.shape[1] if self.inputs is None else int((self.inputs != UNUSED).sum())

    @property
    def group_size(self) -> int:
        """Of the runs in which no factor changes; 0 if that is the whole row."""
        return math.gcd(*(each.span for each in self.factors if not each.is_per_row))

    def with_factors(self, change: Callable[[Factor], Factor]) -> "Codes":
        return replace(
            self,
            scales=tuple(map(change, self.scales)),
            zero=change(self.zero) if isinstance(self.zero, Factor) else self.zero,
            minima=tuple(map(change, self.minima)),
        )

    def in_groups(self, groups: Tensor) -> "Codes":
        """Where `groups`, and not its place, says which column of the factors serves each code."""
        places = torch.arange(self.values.shape[1])
        span = self.group_size
        if not span or groups.equal(places // span):
            return self
        inputs = places if self.inputs is None else self.inputs
        return self._gathered(places, groups.long(), inputs)

    def of_inputs(self, columns: range) -> "Codes":
        """The result's `group_size` is a multiple of 16."""
        width, span = self.values.shape[1], self.group_size
        if self.inputs is not None or span % _LEAST_GROUP_UNIT:
            if len(columns) == self.num_inputs and span % _LEAST_GROUP_UNIT == 0:
                return self
            inputs = torch.arange(width) if self.inputs is None else self.inputs
            places = ((inputs >= columns.start) & (inputs < columns.stop)).nonzero().flatten()
            return self._gathered(places, places // (span or width), inputs[places] - columns.start)
        if len(columns) == width:
            return self
        lead = columns.start % math.gcd(span, _GROUP_UNIT) if span else 0
        start, stop = columns.start - lead, columns.stop

        def cut(factor: Factor) -> Factor:
            span = stop - start if factor.is_per_row else math.gcd(factor.span, start)
            return factor.at(torch.arange(start, stop, span), span)

        shifted = torch.arange(-lead, len(columns)).clamp(min=UNUSED) if lead else None
        return replace(self.with_factors(cut), values=self.values[:, start:stop], inputs=shifted)

    def dequantised(self) -> Tensor:
        """[outputs, inputs], in float32."""
        width = self.values.shape[1]

        def product(factors: tuple[Factor, ...]) -> Tensor:
            return reduce(torch.mul, (each.expanded(width) for each in factors))

        weights = levels(self.type).to(self.values.device)[self.values.int()]
        weights -= self.zero.expanded(width) if isinstance(self.zero, Factor) else self.zero
        weights *= product(self.scales)
        if self.minima:
            weights -= product(self.minima)
        if self.inputs is None:
            return weights
        return weights[:, self.inputs.argsort()[width - self.num_inputs :]]

    def _gathered(self, places: Tensor, groups: Tensor, inputs: Tensor) -> "Codes":
        """The codes at these places, sorted by group, with each group padded to whole runs."""
        order = groups.argsort(stable=True)
        present, counts = torch.unique(groups, return_counts=True)
        unit = _GROUP_UNIT if counts.max() > _LEAST_GROUP_UNIT else _LEAST_GROUP_UNIT
        padded = (counts + unit - 1) // unit * unit
        gaps = (padded - counts).cumsum(0) - (padded - counts)
        targets = torch.arange(len(order)) + gaps.repeat_interleave(counts)
        sources = torch.zeros(int(padded.sum()), dtype=torch.long)
        new_inputs = torch.full_like(sources, UNUSED)
        sources[targets], new_inputs[targets] = places[order], inputs[order]
        span = math.gcd(*padded.tolist())
        starts = (present * self.group_size).repeat_interleave(padded // span)
        moved = self.with_factors(lambda factor: factor.at(starts, span))
        values = self.values.gather(1, sources.expand(len(self.values), -1))
        return replace(moved, values=values, inputs=new_inputs)
