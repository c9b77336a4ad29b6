"""Writes any tiny checkpoint in each scheme, together with a float twin of the same weights.

Every matrix is quantised: embeddings, output layers and routers too. The formats' own tools vouch
for the layouts in test_published.py.
"""

import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from stanchion_worker.checkpoint.text_part import is_of_tower
from stanchion_worker.weights.codes import levels
from tests.architectures import with_config

_STACK = re.compile(r"(.*\.experts\.(gate_up|up|down)_proj)$|(.*\.(in|out)put_linear)\.weight$")


def spread(factors, block, shape):
    wide = factors.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return wide[: shape[0], : shape[1]]


def largest(matrix, block):
    return functional.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0]


def packed(codes, bits, order=None):
    """Along the last axis, in int32."""
    count = 32 // bits
    fields = functional.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (fields[..., order or slice(None)] << torch.arange(count) * bits).sum(-1).int()


def fp8(matrix, block, scale_name):
    block = [side or size for side, size in zip(block, matrix.shape, strict=True)]
    scales = largest(matrix, block) / 448
    codes = (matrix / spread(scales, block, matrix.shape)).to(torch.float8_e4m3fn)
    values = codes.float() * spread(scales, block, matrix.shape)
    return {"weight": codes, scale_name: scales}, values


def _fp4(matrix, scales, size):
    wide = spread(scales, (1, size), matrix.shape)
    codes = ((matrix / wide)[..., None] - levels("fp4")).abs().argmin(2)
    return (codes[:, ::2] | codes[:, 1::2] << 4).byte(), levels("fp4")[codes] * wide


def mxfp4(matrix):
    exponents = (largest(matrix, (1, 32)) / 6).log2().ceil()
    codes, values = _fp4(matrix, exponents.exp2(), 32)
    blocks = functional.pad(codes, (0, -codes.shape[1] % 16)).unflatten(1, (-1, 16))
    return {"blocks": blocks, "scales": (exponents + 127).byte()}, values


def nvfp4(matrix):
    whole = matrix.abs().max() / (6 * 448)
    scales = (largest(matrix, (1, 16)) / (6 * whole)).to(torch.float8_e4m3fn)
    codes, values = _fp4(matrix, scales.float() * whole, 16)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": whole}, values


def _integers(matrix, bits, size, is_ordered):
    """Codes, scales, zero points, each input's group, and the values."""
    generator, width = torch.Generator().manual_seed(matrix.numel()), matrix.shape[1]
    places = torch.randperm(width, generator=generator) if is_ordered else torch.arange(width)
    groups = places // size
    scales = (largest(matrix[:, places.argsort()], (1, size)) / 2 ** (bits - 1)).half()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 2, scales.shape, generator=generator)
    codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups]


def gptq(matrix, bits, size):
    codes, scales, zeros, groups, values = _integers(matrix, bits, size, True)
    tensors = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros.T - 1, bits)}
    return tensors | {"scales": scales.T, "g_idx": groups}, values


def awq(matrix):
    codes, scales, zeros, _, values = _integers(matrix, 4, 32, False)
    words = partial(packed, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": words(codes.T), "qzeros": words(zeros.T), "scales": scales.T}, values


def w4a16(matrix):
    codes, scales, zeros, groups, values = _integers(matrix, 4, 32, True)
    tensors = {"weight_packed": packed(codes, 4), "weight_zero_point": packed(zeros.T, 4).T}
    return tensors | {"weight_scale": scales, "weight_g_idx": groups}, values


def int8_in_groups(matrix):
    codes, scales, zeros, _, values = _integers(matrix, 8, 16, False)
    codes, zeros = ((each - 128).to(torch.int8) for each in (codes, zeros))
    return {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}, values


def compressed(layout, **weights):
    groups = {"group_0": {"weights": {"strategy": "group", "symmetric": False} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@dataclass(frozen=True)
class Format:
    quantise: Callable
    settings: dict
    stacks: str | None = None  # "as stored", or "by rows" if never transposed; else taken apart


FORMATS = {
    "fp8-block": Format(
        partial(fp8, block=(32, 64), scale_name="weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [32, 64]},
        "as stored",
    ),
    "fp8-channel": Format(
        partial(fp8, block=(1, 0), scale_name="weight_scale"),
        compressed("float-quantized", type="float", strategy="channel", symmetric=True),
        "as stored",
    ),
    "fp8-tensor": Format(
        partial(fp8, block=(0, 0), scale_name="weight_scale"),
        {"quant_method": "fp8", "activation_scheme": "static"},
        "as stored",
    ),
    "mxfp4": Format(mxfp4, {"quant_method": "mxfp4"}, "by rows"),
    "nvfp4": Format(nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "as stored"),
    "gptq": Format(
        partial(gptq, bits=4, size=32),
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True},
    ),
    "awq": Format(awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}),
    "w4a16": Format(
        w4a16, compressed("pack-quantized", num_bits=4, group_size=32, actorder="group")
    ),
    "int8": Format(int8_in_groups, compressed("int-quantized", group_size=16), "by rows"),
}


def write_quantised(source, name, *, is_transposed=False, is_interleaved=False, only=""):
    """Returns the checkpoint and its twin. The options describe the source's stacks of experts.

    `only` is a pattern for the names of the tensors to quantise.
    """
    kind, floats = FORMATS[name], load_file(source / "model.safetensors")
    tensors, twin = {}, {key: x.float() for key, x in floats.items()}
    for key, x in floats.items():
        stack = _STACK.match(key) if x.ndim == 3 else None
        is_matrix = x.ndim == 2 and key.endswith(".weight")
        if is_of_tower(key) or not re.search(only, key) or not (stack or is_matrix):
            tensors[key] = x
        elif stack:
            experts = [kind.quantise(m.T if is_transposed else m) for m in twin[key]]
            twin[key] = torch.stack([m.T if is_transposed else m for _, m in experts])
            if kind.stacks:
                tensors |= _stacked(stack, experts, is_transposed and kind.stacks == "as stored")
            else:
                matrices = twin[key].mT if is_transposed else twin[key]
                original = x.float().mT if is_transposed else x.float()
                bias = floats.get(f"{key}_bias")
                tensors |= _taken_apart(stack, kind, original, matrices, bias, is_interleaved)
        else:
            own, twin[key] = kind.quantise(twin[key])
            tensors |= {key.removesuffix("weight") + end: y for end, y in own.items()}
    folders = (
        source.with_name(f"{source.name}-{name}"),
        source.with_name(f"{source.name}-{name}-twin"),
    )
    for folder, contents in zip(folders, (tensors, twin), strict=True):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(
            {key: x.contiguous() for key, x in contents.items()}, folder / "model.safetensors"
        )
    return with_config(folders[0], quantization_config=kind.settings), folders[1]


def _stacked(stack, experts, is_transposed):
    tensors = {}
    for end in experts[0][0]:
        x = torch.stack([own[end] for own, _ in experts])
        if stack[3]:
            key = f"{stack[3]}.{end}"
        elif end in ("weight", "weight_scale_inv"):
            key = stack[1] + end.removeprefix("weight")
        else:
            key = f"{stack[1]}_{end}"
        tensors[key] = x.mT if is_transposed and x.ndim == 3 else x
    return tensors


def _taken_apart(stack, kind, original, values, bias, is_interleaved):
    """Overwrites `values`, since each part is quantised on its own."""
    parent, _, name = (stack[1] or stack[3]).rpartition(".")
    half, tensors = original.shape[1] // 2, {}
    if name not in ("gate_up_proj", "input_linear"):
        parts = {"up_proj" if name == "up_proj" else "down_proj": slice(None)}
    elif is_interleaved:
        parts = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    else:
        parts = {"gate_proj": slice(half), "up_proj": slice(half, None)}
    for index, matrix in enumerate(original):
        for part, rows in parts.items():
            own, values[index, rows] = kind.quantise(matrix[rows])
            own |= {} if bias is None else {"bias": bias[index, rows].clone()}
            module = f"{parent.removesuffix('.experts')}.experts.{index}.{part}"
            tensors |= {f"{module}.{end}": x for end, x in own.items()}
    return tensors
