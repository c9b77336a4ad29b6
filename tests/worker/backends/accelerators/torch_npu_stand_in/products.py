"""Products with quantised weights."""

import torch

from tests.worker.backends.accelerators.torch_npu_stand_in.registry import HALF_TYPES, operation


@operation
def npu_dynamic_quant(input):
    assert input.dtype in HALF_TYPES
    assert input.dim() >= 2
    assert input.numel()
    scale = input.float().abs().amax(-1) / 127
    return (input / scale[..., None]).round().to(torch.int8), scale


@operation
def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, output_dtype=None):
    (num_rows, _), (_, num_outputs) = x1.shape, x2.shape
    assert x1.dtype == x2.dtype == torch.int8
    assert x1.numel()
    assert max(x2.shape) <= 65535
    assert output_dtype in HALF_TYPES  # left out, it would be int8
    assert scale.dtype == pertoken_scale.dtype == torch.float32
    assert scale.shape in ((num_outputs,), (1,))
    assert pertoken_scale.shape == (num_rows,)
    return (x1.double() @ x2.double() * scale * pertoken_scale[:, None]).to(output_dtype)
