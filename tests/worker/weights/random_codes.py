"""Random codes in each arrangement of factors that published formats have."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stanchion_worker.weights.codes import CODE_BITS, Codes, CodeType, Factor, levels
from stanchion_worker.weights.quantised import Quantised

ROW = 0  # as a span: one number for the whole row
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


@dataclass(frozen=True)
class Numbers:
    dtype: torch.dtype
    span: int
    bits: int | None = None  # as stored, if fewer than the type has
    is_signed: bool = False


@dataclass(frozen=True)
class Format:
    type: CodeType
    scales: tuple[Numbers, ...]  # the last one is a float, and sets the weights' size
    zero: int | Numbers = 0
    minima: tuple[Numbers, ...] = ()
    is_shuffled: bool = False  # desc_act: a group's inputs lie anywhere in the row

    def bits(self, num_inputs: int) -> float:
        zeros = [self.zero] if isinstance(self.zero, Numbers) else []
        return CODE_BITS[self.type] + sum(
            (each.bits or 8 * each.dtype.itemsize) / (each.span or num_inputs)
            for each in (*self.scales, *self.minima, *zeros)
        )


def _zero_points(kind: CodeType, span: int, dtype: torch.dtype = F16) -> Format:
    return Format(kind, (Numbers(dtype, span),), Numbers(torch.uint8, span, CODE_BITS[kind]))


_BLOCK = (Numbers(F16, 32, is_signed=True),)
_SUPER = Numbers(F16, 256, is_signed=True)
_K = (Numbers(torch.uint8, 32, 6), Numbers(F16, 256))

FORMATS = {
    "Q4_0": Format("int4", _BLOCK, 8),
    "Q4_1": Format("int4", (Numbers(F16, 32),), minima=_BLOCK),
    "Q5_0": Format("int5", _BLOCK, 16),
    "Q5_1": Format("int5", (Numbers(F16, 32),), minima=_BLOCK),
    "Q4_K": Format("int4", _K, minima=_K),
    "Q5_K": Format("int5", _K, minima=_K),
    "Q6_K": Format("int6", (Numbers(torch.int8, 16, is_signed=True), _SUPER), 32),
    "Q8_0": Format("int8", (Numbers(F16, 32),), 128),
    "IQ4_NL": Format("iq4", _BLOCK),
    "IQ4_XS": Format("iq4", (Numbers(torch.int8, 32, 6, is_signed=True), _SUPER)),
    "int4-zeros-16": _zero_points("int4", 16),
    "int4-zeros-32": _zero_points("int4", 32, BF16),
    "int4-zeros-128": _zero_points("int4", 128),
    "int4-zeros-row": _zero_points("int4", ROW),
    "int4-symmetric-128": Format("int4", (Numbers(BF16, 128),), 8),
    "int4-desc-act": replace(_zero_points("int4", 128), is_shuffled=True),
    "int8-zeros-128": _zero_points("int8", 128),
    "int8-symmetric-row": Format("int8", (Numbers(F32, ROW),), 128),
    "int8-desc-act": replace(_zero_points("int8", 32), is_shuffled=True),
    "MXFP4": Format("fp4", (Numbers(E8M0, 32),)),
    "NVFP4": Format("fp4", (Numbers(E4M3, 16), Numbers(F32, ROW))),
    "FP8-row": Format("fp8", (Numbers(F32, ROW),)),
    "FP8-128": Format("fp8", (Numbers(F32, 128),)),
}


def random_codes(
    name: str, num_outputs: int, num_inputs: int, seed: int = 0, size: float = 0.05
) -> Codes:
    """Of `FORMATS[name]`, for weights of about this size. A row may end within a group."""
    form, generator = FORMATS[name], torch.Generator().manual_seed(seed)
    num_levels = 2 ** CODE_BITS[form.type]

    def whole_numbers(low: int, high: int, num_columns: int) -> Tensor:
        return torch.randint(low, high, (num_outputs, num_columns), generator=generator)

    def factor(numbers: Numbers, typical: float = 1) -> Factor:
        span = numbers.span or num_inputs
        num_columns = -(-num_inputs // span)
        if numbers.dtype.is_floating_point:
            values = typical * 2 ** (whole_numbers(-1000, 1000, num_columns) / 1000)
            if numbers.is_signed:
                values *= whole_numbers(0, 2, num_columns) * 2 - 1
        else:
            count = 2 ** (numbers.bits or 8)
            low = -count // 2 if numbers.is_signed else 0
            values = whole_numbers(low, low + count, num_columns)
        return Factor(values.to(numbers.dtype), span)

    def factors(each: tuple[Numbers, ...], typical: float) -> tuple[Factor, ...]:
        inner = [factor(numbers) for numbers in each[:-1]]
        for one in inner:
            typical /= max(float(one.values.float().abs().mean()), 1)
        return (*inner, *(factor(numbers, typical) for numbers in each[-1:]))

    values = whole_numbers(0, num_levels, num_inputs).to(torch.uint8)
    if form.type == "fp8":
        values[values & 0x7F == 0x7F] -= 1  # not a number
    spread = float(levels(form.type).nan_to_num().std())
    codes = Codes(
        type=form.type,
        values=values,
        scales=factors(form.scales, size / spread),
        zero=factor(form.zero) if isinstance(form.zero, Numbers) else form.zero,
        minima=factors(form.minima, size / spread * num_levels / 2),
    )
    if not form.is_shuffled:
        return codes
    return codes.in_groups(torch.randperm(num_inputs, generator=generator) // form.scales[0].span)


def random_quantised(
    name: str, num_outputs: int, num_inputs: int, seed: int = 0, size: float = 0.05
) -> Quantised:
    codes = random_codes(name, num_outputs, num_inputs, seed, size)
    return as_quantised(codes, FORMATS[name].bits(num_inputs))


def as_quantised(codes: Codes, bits: float) -> Quantised:
    def unpack(rows: slice | Tensor) -> Codes:
        own = codes.with_factors(lambda factor: replace(factor, values=factor.values[rows]))
        return replace(own, values=codes.values[rows])

    return Quantised.whole((len(codes.values), codes.num_inputs), unpack, bits)
