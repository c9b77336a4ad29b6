"""One matrix of every expert, as [experts, inputs, outputs] for torch-npu's grouped product.

A stack is allocated whole and filled an expert at a time, so that no second copy is ever held.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.npu import limits, signed_codes
from stanchion_worker.backends.npu.signed_codes import Arrangement, InputOrder, SignedCodes
from stanchion_worker.operations import Projection, joined_bias
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8

Matrices = Sequence[Sequence[Projection]]  # for each expert, parts that lie side by side

_MAX_EXPERTS = 1024
_SWIGLU_UNIT, _MAX_SWIGLU_WIDTH = 64, 10_496


class SortedRows(NamedTuple):
    """Each expert's rows in turn. After them there may be rows that hold anything, even NaN."""

    values: Tensor
    counts: Tensor  # [experts], in int64
    scales: Tensor | None = None  # [rows], if the values are rounded to int8


class FloatStack:
    rounds_scales = False

    def __init__(self, experts: Matrices, dtype: torch.dtype, device: torch.device) -> None:
        self._weights = torch.empty(_shape(experts), dtype=dtype, device=device)
        for held, parts in zip(self._weights, experts, strict=True):
            held.copy_(torch.cat([part.weight.dequantised(dtype) for part in parts]).to(device).T)
        self._biases = _biases(experts, self._weights.shape[2], limits.bias_type(dtype), device)

    def __call__(self, rows: SortedRows) -> Tensor:
        return _multiply(rows, self._weights, bias=_listed(self._biases))


class Int8Stack:
    """W8A8."""

    def __init__(
        self, experts: Matrices, dtype: torch.dtype, device: torch.device, feeds_swiglu: bool
    ) -> None:
        """One that `feeds_swiglu` is used through that method alone."""
        limits.require_16_bits(dtype)
        weights = [[cast(W8A8, part.weight) for part in parts] for parts in experts]
        self._weights = torch.empty(_shape(experts), dtype=torch.int8, device=device)
        for held, parts in zip(self._weights, weights, strict=True):
            held.copy_(torch.cat([part.values for part in parts]).to(device).T)
        exact = torch.stack([torch.cat([part.scales for part in parts]) for parts in weights])
        # A product yields bfloat16 only from scales of that type.
        scales = exact.to(dtype) if dtype == torch.bfloat16 and not feeds_swiglu else exact
        self.rounds_scales = not torch.equal(scales.float(), exact)
        self._scales, self._dtype = scales.to(device), dtype
        self._biases = _biases(experts, exact.shape[1], dtype, device)

    def __call__(self, rows: SortedRows) -> Tensor:
        if rows.scales is None:
            values, scales = torch_npu.npu_dynamic_quant(rows.values)
            rows = SortedRows(values, rows.counts, scales)
        factors = {"scale": [self._scales], "per_token_scale": [rows.scales]}
        product = _multiply(rows, self._weights, output_dtype=self._dtype, **factors)
        if self._biases is not None:  # the product's own bias would be scaled with its row
            product += self._biases.index_select(0, _experts_of(rows))
        return product

    def swiglu(self, rows: SortedRows) -> SortedRows:
        """From rounded rows to rounded rows, with float32 in between."""
        values, scales = torch_npu.npu_dequant_swiglu_quant(
            _multiply(rows, self._weights, output_dtype=torch.int32),
            weight_scale=self._scales,
            activation_scale=rows.scales,
            group_index=rows.counts,
            activate_left=True,
            quant_mode=1,
        )
        return SortedRows(values, rows.counts, scales)


def can_feed_swiglu(experts: Matrices) -> bool:
    """Of gates and values in W8A8."""
    width = len(experts[0][0].weight)
    is_biased = any(part.bias is not None for parts in experts for part in parts)
    return not is_biased and width % _SWIGLU_UNIT == 0 and width <= _MAX_SWIGLU_WIDTH


class CodeStack:
    """Integer codes beside 16-bit inputs.

    The product has groups only for symmetric 4-bit codes. So a wider code in a group is held as two
    of those, and the groups' shifts are a small product of their own, with the inputs' means.
    """

    def __init__(self, experts: Matrices, dtype: torch.dtype, device: torch.device) -> None:
        limits.require_16_bits(dtype)
        form = self._form = _common_arrangement(experts)
        count, _, self._width = _shape(experts)
        num_outputs, num_planes = signed_codes.padded_outputs(self._width), _num_planes(form)
        shape = count, num_planes * form.num_places, num_outputs
        _check_widths(*shape[1:])
        self._codes = signed_codes.empty_codes(shape, form.code_bits == 4 or num_planes > 1, device)

        def factors(num_groups: int) -> Tensor:
            return torch.empty(count, num_groups, num_outputs, dtype=dtype, device=device)

        self._scales = factors(num_planes * form.num_groups)
        self._shifts = factors(form.num_groups) if _has_shifts(form) else None
        self.rounds_scales = False
        for index, parts in enumerate(experts):
            self._write(index, signed_codes.read_signed(_quantised(parts), form))
        self._scales = self._scales.squeeze(1)  # whole rows' are [experts, outputs]
        self._offsets = _zeros(self._scales.shape, dtype, device)
        self._biases = _biases(experts, num_outputs, limits.bias_type(dtype), device)
        self._order = InputOrder(form, device)

    def __call__(self, rows: SortedRows) -> Tensor:
        form, x = self._form, self._order(rows.values)
        product = _multiply(
            SortedRows(torch.cat([x, x], dim=1) if _num_planes(form) > 1 else x, rows.counts),
            self._codes,
            bias=_listed(self._biases),
            antiquant_scale=[self._scales],
            antiquant_offset=[self._offsets],
            output_dtype=x.dtype,
        )
        if self._shifts is not None:
            means = x.view(len(x), form.num_groups, -1).mean(2)  # a sum could overflow float16
            product += _multiply(SortedRows(means, rows.counts), self._shifts)
        return product[:, : self._width].contiguous()

    def _write(self, index: int, codes: SignedCodes) -> None:
        form, dtype = self._form, self._scales.dtype
        if _num_planes(form) > 1:
            codes = _in_two_planes(codes, form.code_bits)
        scales, shifts = codes.scales.to(dtype), (codes.shifts * form.group_size).to(dtype)
        held_bits = 4 if _num_planes(form) > 1 else form.code_bits
        self.rounds_scales |= signed_codes.check_rounding(
            codes, scales, shifts.float() / form.group_size, held_bits
        )
        signed_codes.write_codes(self._codes[index], codes.values)
        self._scales[index].copy_(scales.T.contiguous())
        if self._shifts is not None:
            self._shifts[index].copy_(shifts[:, : form.num_groups].T.contiguous())


Stack = FloatStack | Int8Stack | CodeStack


def held_bytes(experts: Matrices) -> int:
    """By a `CodeStack`."""
    form = signed_codes.arrangement_of(_quantised(experts[0])[0])
    code_bytes = form.num_places // (2 if form.code_bits == 4 else 1)
    row_bytes = code_bytes + 2 * form.num_groups * (_num_planes(form) + _has_shifts(form))
    return row_bytes * sum(len(part.weight) for parts in experts for part in parts)


def _multiply(rows: SortedRows, weights: Tensor, **options: Any) -> Tensor:
    product: Tensor = torch_npu.npu_grouped_matmul(
        [rows.values],
        [weights],
        group_list=rows.counts,
        split_item=2,
        group_type=0,
        # A list of counts may not be of one, which is its own running sum.
        group_list_type=int(len(weights) > 1),
        **options,
    )[0]
    return product


def _experts_of(rows: SortedRows) -> Tensor:
    """In floats, since scans of int64 run on the slow AI CPU."""
    ends = rows.counts.float().cumsum(0)[:-1]
    places = torch.arange(len(rows.values), dtype=torch.float32, device=ends.device)
    return (places[:, None] >= ends).sum(1, dtype=torch.float32).int()


def _shape(experts: Matrices) -> tuple[int, int, int]:
    shapes = {(sum(len(x.weight) for x in parts), parts[0].weight.shape[1]) for parts in experts}
    limits.require(len(shapes) == 1, "experts of one size", f"{len(shapes)} sizes")
    limits.require(len(experts) <= _MAX_EXPERTS, f"at most {_MAX_EXPERTS} experts", len(experts))
    num_outputs, num_inputs = shapes.pop()
    _check_widths(num_inputs, num_outputs)
    return len(experts), num_inputs, num_outputs


def _check_widths(*widths: int) -> None:
    is_met = 0 < min(widths) <= max(widths) <= limits.MAX_WIDTH
    limits.require(is_met, f"from 1 to {limits.MAX_WIDTH} inputs and outputs", widths)


def _biases(
    experts: Matrices, width: int, dtype: torch.dtype, device: torch.device
) -> Tensor | None:
    joined = joined_bias([part for parts in experts for part in parts])
    if joined is None:
        return None
    biases = joined.view(len(experts), -1)
    return functional.pad(biases, (0, width - biases.shape[1])).to(device, dtype)


def _listed(tensor: Tensor | None) -> list[Tensor] | None:
    return None if tensor is None else [tensor]


def _quantised(parts: Sequence[Projection]) -> list[Quantised]:
    return [cast(Quantised, part.weight) for part in parts]


def _common_arrangement(experts: Matrices) -> Arrangement:
    forms = {signed_codes.arrangement_of(each) for parts in experts for each in _quantised(parts)}
    wanted = "one type of code and one order of inputs (no desc_act)"
    limits.require(len(forms) == 1, wanted, "several")
    return forms.pop()


def _num_planes(form: Arrangement) -> int:
    return 2 if form.code_bits > 4 and form.num_groups > 1 else 1


def _has_shifts(form: Arrangement) -> bool:
    return form.has_shifts or (_num_planes(form) > 1 and form.code_bits == 8)


def _in_two_planes(codes: SignedCodes, code_bits: int) -> SignedCodes:
    """A code is `low + 16 * high + lift`. The high parts' groups follow the low ones'."""
    lift = 8 if code_bits == 8 else 0  # two signed parts alone reach from -136 to 119
    raised = codes.values + (8 - lift)
    return SignedCodes(
        torch.cat([(raised & 15) - 8, raised >> 4], dim=1),
        torch.cat([codes.scales, 16 * codes.scales], dim=1),
        functional.pad(codes.shifts + lift * codes.scales, (0, codes.scales.shape[1])),
    )


@cache
def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The product wants offsets all the same. All layers share these."""
    return torch.zeros(shape, dtype=dtype, device=device)
