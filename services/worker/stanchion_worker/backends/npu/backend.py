"""torch-npu's norm, SwiGLU, attention and int8 product, between torch's own products."""

import torch_npu
from torch import Tensor

from stanchion_worker.backends.accelerator import AcceleratorBackend
from stanchion_worker.backends.npu.attention import FusedAttention
from stanchion_worker.backends.npu.int8 import QuantMatmul
from stanchion_worker.operations import Linear, Projection, Unary


class NpuBackend(AcceleratorBackend):
    """The fused operations refuse empty tensors, which a step without logit rows ends in."""

    name = "npu"
    kernels = frozenset({"rms_norm", "swiglu", "attention", "int8_linear"})

    def rms_norm(self, weight: Tensor, epsilon: float) -> Unary[Tensor]:
        if "rms_norm" not in self._in_use:
            return super().rms_norm(weight, epsilon)
        gamma = self._held(weight)
        return lambda x: torch_npu.npu_rms_norm(x, gamma, epsilon=epsilon)[0] if len(x) else x

    def swiglu(self, gate: Projection, up: Projection) -> Unary[Tensor]:
        if "swiglu" not in self._in_use:
            return super().swiglu(gate, up)
        project, width = self.linear(gate, up), len(up.weight)
        return lambda x: torch_npu.npu_swiglu(project(x)) if len(x) else x.new_empty(0, width)

    def allocate_cache(self, num_blocks: int, pool: Tensor | None = None) -> None:
        if "attention" in self._in_use:
            self._allocate(FusedAttention, num_blocks)
        else:
            super().allocate_cache(num_blocks, pool)

    def _int8_linear(self, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Linear[Tensor]:
        if "int8_linear" not in self._in_use:
            return super()._int8_linear(weight, scales, bias)
        return QuantMatmul(weight, scales, bias, self.device)

    def _library(self) -> str:
        return f"torch-npu {torch_npu.__version__}"
