"""Packs weights into the native matrix products."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import cast

import torch
from torch import Tensor

from stanchion_worker import _kernels
from stanchion_worker.backends.cpu.code_matrix import CodeScheme, code_matrix, scheme_of
from stanchion_worker.operations import (
    Activation,
    ClampedSwiglu,
    FeedForward,
    Projection,
    Router,
    joined_bias,
)
from stanchion_worker.runner import ProductType
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats, Weight

Packing = _kernels.Format | CodeScheme  # the parts of one native matrix have the same


class Products:
    def __init__(
        self,
        processor: _kernels.Processor,
        weight_dtype: torch.dtype,
        product_type: ProductType | None,
        keeps_float32: bool,
    ) -> None:
        """`keeps_float32`: activations are not rounded on their way into a product with codes."""
        self._processor = processor
        self._weight_dtype = weight_dtype
        self._keeps_float32 = keeps_float32
        self._product_type = product_type
        self.grouped = _kernels.GroupedProduct(processor)

    @property
    def float_bytes(self) -> float:
        """What a weight of the checkpoint's own type takes once it is packed."""
        match self._format(self._weight_dtype):
            case _kernels.Format.int8:
                return 1
            case _kernels.Format.int16:
                return 1.5 if self._weight_dtype == torch.bfloat16 else 2
            case _:
                return self._weight_dtype.itemsize

    def table(self, weight: Weight, is_multiplied: bool) -> _kernels.Matrix:
        if isinstance(weight, Quantised):
            return self._matrix([weight], scheme_of(weight), False)
        # Rounding a table that is only looked up would gain no speed.
        dtype = self._float_type(weight)
        packing = self._format(dtype) if is_multiplied else format_of(dtype)
        return self._matrix([weight], packing, False)

    def linears(self, *parts: Projection) -> list[_kernels.Linear]:
        """One for each run of parts that are packed alike."""
        runs = groupby(parts, lambda part: self._packing(part.weight))
        return [self._linear([*run], packing) for packing, run in runs]

    def gated(
        self, gate: Projection, up: Projection, activation: Activation | ClampedSwiglu
    ) -> _kernels.Linear | None:
        """None if the two are packed differently."""
        if (packing := self._packing(gate.weight)) != self._packing(up.weight):
            return None
        return self._linear([gate, up], packing, _gating(activation))

    def exact(self, weight: Tensor, bias: Tensor | None = None) -> _kernels.Linear:
        """For the small matrices that `--quantization` leaves alone."""
        values = [weight.contiguous()]
        matrix = _kernels.dense_matrix(self._processor, values, format_of(weight.dtype))
        return _kernels.Linear(self._processor, matrix, listed(bias))

    def experts(
        self, router: Router, experts: Iterable[FeedForward], activation: Activation | ClampedSwiglu
    ) -> _kernels.Operation:
        """Takes the experts' input, the router's, and perhaps a residual."""
        gates: list[_kernels.Linear | None] = []
        ups, downs, after_ups = [], [], None
        for expert in experts:
            if expert.gate is None:
                if isinstance(activation, ClampedSwiglu):
                    raise ValueError("a clamped SwiGLU needs experts that have a gate")
                after_ups = _kernels.Activation[activation]
            fused = expert.gate and self.gated(expert.gate, expert.up, activation)
            gates.append(self.linears(expert.gate)[0] if expert.gate and not fused else None)
            ups.append(fused or self.linears(expert.up)[0])
            downs += self.linears(expert.down)
        scorer, gating = self.exact(router.weight, router.bias), _gating(activation)
        return _kernels.experts(self.grouped, scorer, router, ups, after_ups, downs, gates, gating)

    def _packing(self, weight: Weight) -> Packing:
        if isinstance(weight, Quantised):
            return scheme_of(weight)
        if isinstance(weight, W8A8):
            return _kernels.Format.w8a8
        return self._format(self._float_type(weight))

    def _float_type(self, weight: Weight) -> torch.dtype:
        """Floats that have a type of their own keep it, unless all are to be float32."""
        if self._weight_dtype == torch.float32 or not isinstance(weight, Floats):
            return self._weight_dtype
        return weight.rounded_to or weight.values.dtype

    def _format(self, dtype: torch.dtype) -> _kernels.Format:
        """`--quantization` leaves alone what a checkpoint keeps wider than its other weights."""
        if self._product_type and dtype.itemsize <= self._weight_dtype.itemsize:
            return format_of(self._product_type)
        return {
            torch.bfloat16: self._processor.bfloat16_format,
            torch.float16: self._processor.float16_format,
        }.get(dtype, _kernels.Format.float32)

    def _linear(
        self, parts: Sequence[Projection], packing: Packing, *gating: _kernels.Gating
    ) -> _kernels.Linear:
        matrix = self._matrix([part.weight for part in parts], packing, bool(gating))
        return _kernels.Linear(self._processor, matrix, listed(joined_bias(parts)), *gating)

    def _matrix(self, parts: Sequence[Weight], packing: Packing, is_gated: bool) -> _kernels.Matrix:
        processor = self._processor
        if isinstance(packing, CodeScheme):
            codes, in_float32 = cast(list[Quantised], parts), self._keeps_float32
            return code_matrix(processor, codes, packing, is_gated=is_gated, in_float32=in_float32)
        if packing == _kernels.Format.w8a8:
            int8 = cast(list[W8A8], parts)
            values = [each.values.contiguous() for each in int8]
            scales = torch.cat([each.scales for each in int8]).tolist()
            return _kernels.dense_matrix(processor, values, packing, is_gated, scales)
        values = [part.dequantised(self._float_type(part)).contiguous() for part in parts]
        return _kernels.dense_matrix(processor, values, packing, is_gated)


def _gating(activation: Activation | ClampedSwiglu) -> _kernels.Gating:
    if isinstance(activation, ClampedSwiglu):
        return _kernels.Gating.clamped_swiglu(activation.limit, activation.sharpness)
    return _kernels.Gating(_kernels.Activation[activation])


def listed(values: Tensor | None) -> list[float]:
    return [] if values is None else values.tolist()


def format_of(name: str | torch.dtype) -> _kernels.Format:
    return _kernels.Format[str(name).removeprefix("torch.")]
