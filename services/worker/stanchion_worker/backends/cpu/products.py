"""Packs weights into the native matrix products."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stanchion_worker import _kernels
from stanchion_worker.backends.portable.int8 import all_w8a8
from stanchion_worker.operations import (
    Activation,
    ClampedSwiglu,
    FeedForward,
    Projection,
    Router,
    joined_bias,
)
from stanchion_worker.weights.weight import Weight


class Products:
    def __init__(
        self, processor: _kernels.Processor, weight_dtype: torch.dtype, quantization: str | None
    ) -> None:
        self._processor = processor
        self._weight_dtype = weight_dtype
        self.format = format_of(quantization or weight_dtype)
        self.grouped = _kernels.GroupedProduct(processor)

    def matrix(
        self, parts: Sequence[Weight], format_: _kernels.Format, is_gated: bool = False
    ) -> _kernels.Matrix:
        values = [part.dequantised(self._weight_dtype).contiguous() for part in parts]
        return _kernels.Matrix(self._processor, values, format_, is_gated)

    def linear(self, *parts: Projection) -> _kernels.Linear:
        bias = listed(joined_bias(parts))
        return _kernels.Linear(self._processor, self._joined(parts, False), bias)

    def gated(
        self, gate: Projection, up: Projection, activation: Activation | ClampedSwiglu
    ) -> _kernels.Linear:
        if isinstance(activation, ClampedSwiglu):
            gating = _kernels.Gating.clamped_swiglu(activation.limit, activation.sharpness)
        else:
            gating = _kernels.Gating(_kernels.Activation[activation])
        matrix, bias = self._joined((gate, up), True), listed(joined_bias((gate, up)))
        return _kernels.Linear(self._processor, matrix, bias, gating)

    def exact(self, weight: Tensor, bias: Tensor | None = None) -> _kernels.Linear:
        """For the small matrices that `--quantization` leaves alone."""
        matrix = _kernels.Matrix(self._processor, [weight.contiguous()], format_of(weight.dtype))
        return _kernels.Linear(self._processor, matrix, listed(bias))

    def experts(
        self, router: Router, experts: Iterable[FeedForward], activation: Activation | ClampedSwiglu
    ) -> _kernels.Operation:
        """Takes the experts' input, the router's, and perhaps a residual."""
        ups, downs, after_ups = [], [], None
        for expert in experts:
            if expert.gate is not None:
                ups.append(self.gated(expert.gate, expert.up, activation))
            elif isinstance(activation, ClampedSwiglu):
                raise ValueError("a clamped SwiGLU needs experts that have a gate")
            else:
                ups.append(self.linear(expert.up))
                after_ups = _kernels.Activation[activation]
            downs.append(self.linear(expert.down))
        scorer = self.exact(router.weight, router.bias)
        return _kernels.experts(self.grouped, scorer, router, ups, after_ups, downs)

    def _joined(self, parts: Sequence[Projection], is_gated: bool) -> _kernels.Matrix:
        if not (int8 := all_w8a8(parts)):
            return self.matrix([part.weight for part in parts], self.format, is_gated)
        values = [each.values.contiguous() for each in int8]
        scales = torch.cat([each.scales for each in int8]).tolist()
        return _kernels.Matrix(self._processor, values, _kernels.Format.w8a8, is_gated, scales)


def listed(values: Tensor | None) -> list[float]:
    return [] if values is None else values.tolist()


def format_of(name: str | torch.dtype) -> _kernels.Format:
    return _kernels.Format[str(name).removeprefix("torch.")]
