"""Products with quantised weights."""

import torch

from tests.worker.backends.accelerators.torch_npu_stand_in.registry import HALF_TYPES, operation


@operation
def npu_dynamic_quant(input):
    assert input.dtype in HALF_TYPES
    assert input.dim() >= 2
    assert input.numel()
    return rounded_rows(input)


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


@operation
def npu_convert_weight_to_int4pack(weight):
    assert weight.dtype == torch.int32
    assert weight.dim() == 2
    assert weight.is_contiguous()
    assert weight.shape[1] % 8 == 0
    assert -8 <= weight.min() <= weight.max() <= 7
    fields = (weight & 15).to(torch.uint8)
    return (fields[:, ::2] | fields[:, 1::2] << 4).contiguous().view(torch.int32)


@operation
def npu_weight_quant_batchmatmul(
    x,
    weight,
    antiquant_scale,
    antiquant_offset=None,
    quant_scale=None,
    quant_offset=None,
    bias=None,
    antiquant_group_size=0,
):
    codes = unpacked(weight)
    (num_inputs, num_outputs), size = codes.shape, antiquant_group_size
    assert quant_scale is quant_offset is None
    assert x.dtype in HALF_TYPES
    assert x.numel()
    assert x.shape[1:] == (num_inputs,)
    assert all(each.is_contiguous() for each in (x, weight, antiquant_scale))
    assert max(num_inputs, num_outputs) <= 65535
    assert size == 0 or (size % 32 == 0 and 32 <= size < num_inputs)
    assert antiquant_scale.shape == (-(-num_inputs // size) if size else 1, num_outputs)
    weights = widened(codes, antiquant_scale, antiquant_offset, size or num_inputs, x.dtype)
    return biased(x.float() @ weights, bias, x.dtype)


def rounded_rows(x):
    scale = x.float().abs().amax(-1) / 127
    return (x / scale[..., None]).round().to(torch.int8), scale


def unpacked(weight):
    """An int32 holds eight 4-bit codes of its last axis."""
    if weight.dtype == torch.int8:
        return weight
    assert weight.dtype == torch.int32
    octets = weight.view(torch.int8)
    return torch.stack([octets << 4 >> 4, octets >> 4], dim=-1).flatten(-2)


def widened(codes, scales, offsets, group_size, dtype):
    """Rounded to the inputs' type, in which the product is made."""

    def by_input(factors):
        assert (factors.dtype, factors.shape) == (dtype, scales.shape)
        return factors.float().repeat_interleave(group_size, 0)[: len(codes)]

    shifted = codes if offsets is None else codes + by_input(offsets)
    return (shifted * by_input(scales)).to(dtype).float()


def biased(product, bias, dtype):
    if bias is None:
        return product.to(dtype)
    assert bias.dtype == (torch.float16 if dtype == torch.float16 else torch.float32)
    assert bias.shape == product.shape[1:]
    assert bias.is_contiguous()
    return (product + bias).to(dtype)
