"""W8A8 by torch's integer product: each row of activations is rounded with a scale of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.operations import Projection
from stanchion_worker.weights.w8a8 import W8A8

# On CUDA the product wants more than 16 rows, and inputs and outputs in multiples of 8.
_MIN_ROWS = 17
_UNIT = 8


class Int8Linear:
    def __init__(
        self, weight: Tensor, scales: Tensor, bias: Tensor | None, device: torch.device
    ) -> None:
        num_outputs, num_inputs = weight.shape
        padding = (0, -num_inputs % _UNIT, 0, -num_outputs % _UNIT)
        self._weight = functional.pad(weight, padding).to(device).T  # [inputs, outputs]
        self._scales = scales.to(device)
        self._bias = None if bias is None else bias.to(device)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        row_scales = (x.abs().amax(1, keepdim=True).float() / 127).clamp(min=1e-20)
        rounded = (x / row_scales).round().to(torch.int8)
        padding = (0, len(self._weight) - x.shape[1], 0, max(_MIN_ROWS - len(x), 0))
        sums = torch._int_mm(functional.pad(rounded, padding), self._weight)
        product = sums[: len(x), : len(self._scales)] * row_scales * self._scales
        if self._bias is not None:
            product += self._bias
        return product.to(x.dtype) if residual is None else product.to(x.dtype).add_(residual)


def all_w8a8(parts: Sequence[Projection]) -> list[W8A8]:
    """The parts' weights, if all are W8A8."""
    weights = [part.weight for part in parts if isinstance(part.weight, W8A8)]
    return weights if len(weights) == len(parts) else []
