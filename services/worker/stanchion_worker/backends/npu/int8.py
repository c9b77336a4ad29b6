"""W8A8 by torch-npu: each row of activations is rounded with a scale of its own."""

import torch
import torch_npu
from torch import Tensor

from stanchion_worker.backends.npu.limits import OUTPUTS_AT_ONCE


class QuantMatmul:
    def __init__(
        self, weight: Tensor, scales: Tensor, bias: Tensor | None, device: torch.device
    ) -> None:
        self._parts = [
            (part.T.contiguous().to(device), part_scales.to(device))  # [inputs, outputs]
            for part, part_scales in zip(
                *(torch.split(each, OUTPUTS_AT_ONCE) for each in (weight, scales)), strict=True
            )
        ]
        self._width = len(weight)
        self._bias = None if bias is None else bias.to(device)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not len(x):
            return x.new_empty(0, self._width)
        rounded, row_scales = torch_npu.npu_dynamic_quant(x)
        products: list[Tensor] = [
            torch_npu.npu_quant_matmul(
                rounded, weight, scales, pertoken_scale=row_scales, output_dtype=x.dtype
            )
            for weight, scales in self._parts
        ]
        product = products[0] if len(products) == 1 else torch.cat(products, dim=1)
        if self._bias is not None:
            product += self._bias
        return product if residual is None else product.add_(residual)
