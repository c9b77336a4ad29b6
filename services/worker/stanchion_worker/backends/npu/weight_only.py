"""Products of 16-bit inputs with 4- and 8-bit codes, which torch-npu widens as it multiplies."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.npu import limits, signed_codes
from stanchion_worker.backends.npu.signed_codes import Arrangement, InputOrder, SignedCodes
from stanchion_worker.weights.quantised import Quantised


class WeightOnlyLinear:
    """Neighbouring weights share a product if they are arranged alike."""

    def __init__(
        self,
        weights: Sequence[Quantised],
        bias: Tensor | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        limits.require_16_bits(dtype)
        self._products: list[_Product] = []
        self._width = 0
        for arrangement, alike in groupby(weights, signed_codes.arrangement_of):
            for some in _within_the_limit(list(alike)):
                rows = slice(self._width, self._width + sum(map(len, some)))
                own_bias = None if bias is None else bias[rows]
                self._products.append(_Product(some, own_bias, arrangement, dtype, device))
                self._width = rows.stop
        self.rounds_scales = any(each.rounds_scales for each in self._products)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not len(x):
            return x.new_empty(0, self._width)
        parts = [product(x) for product in self._products]
        joined = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim=1)
        return joined if residual is None else joined.add_(residual)


def held_bytes(weight: Quantised) -> int:
    form = signed_codes.arrangement_of(weight)
    code_bytes = form.num_places // (2 if form.code_bits == 4 else 1)
    return len(weight) * (code_bytes + 2 * form.num_groups * (1 + form.has_shifts))


class _Product:
    def __init__(
        self,
        weights: Sequence[Quantised],
        bias: Tensor | None,
        form: Arrangement,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        most = limits.MAX_WIDTH
        limits.require(form.num_places <= most, f"at most {most} inputs", form.num_places)
        codes = _without_zero_scales(signed_codes.read_signed(weights, form))
        scales = codes.scales.to(dtype)
        offsets = (codes.shifts / codes.scales).where(codes.shifts != 0, 0).to(dtype)
        shifts = offsets.float() * scales
        self.rounds_scales = signed_codes.check_rounding(codes, scales, shifts, form.code_bits)

        self._width, self._order = sum(map(len, weights)), InputOrder(form, device)
        self._group_size = form.group_size if form.num_groups > 1 else 0
        self._codes = signed_codes.empty_codes(codes.values.T.shape, form.code_bits == 4, device)
        signed_codes.write_codes(self._codes, codes.values)
        self._scales = scales.T.contiguous().to(device)  # [groups, outputs]
        self._offsets = offsets.T.contiguous().to(device) if form.has_shifts else None
        if bias is not None:
            bias = functional.pad(bias, (0, len(scales) - len(bias)))
        self._bias = None if bias is None else bias.to(device, limits.bias_type(dtype))

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = torch_npu.npu_weight_quant_batchmatmul(
            self._order(x).contiguous(),
            self._codes,
            self._scales,
            self._offsets,
            bias=self._bias,
            antiquant_group_size=self._group_size,
        )
        return product[:, : self._width]


def _without_zero_scales(codes: SignedCodes) -> SignedCodes:
    """The product adds an offset before it scales, so a group of one value has that as a scale."""
    is_constant = (codes.scales == 0) & (codes.shifts != 0)
    if is_constant.any():
        codes.values.view(*is_constant.shape, -1)[is_constant] = 0
    return codes._replace(scales=codes.shifts.where(is_constant, codes.scales))


def _within_the_limit(weights: Sequence[Quantised]) -> Iterator[Sequence[Quantised]]:
    step = limits.OUTPUTS_AT_ONCE
    if sum(map(len, weights)) <= step:
        yield weights
        return
    for weight in weights:
        yield from ([weight.part(slice(row, row + step))] for row in range(0, len(weight), step))
