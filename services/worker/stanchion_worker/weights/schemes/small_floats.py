"""FP8, MXFP4 and NVFP4: a weight is a float of 8 or 4 bits, times its block's scale."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import msgspec
import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.reader import Open, WeightReader, refuse
from stanchion_worker.weights.schemes.bit_fields import along_rows
from stanchion_worker.weights.schemes.stored_matrix import (
    PER_CHANNEL,
    PER_TENSOR,
    Block,
    Shape,
    StoredFactor,
    read_factor,
    stored_matrix,
)
from stanchion_worker.weights.source import FLOAT_TYPES, Source
from stanchion_worker.weights.weight import Weight

MX_BLOCK, NV_BLOCK, DEEPSEEK_BLOCK = (1, 32), (1, 16), (128, 128)
Side = Annotated[int, msgspec.Meta(gt=0)]

_POWERS_OF_TWO = ("U8", "F8_E8M0")
# Whatever their names suggest, all of them multiply.
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")


@dataclass(frozen=True)
class SmallFloatReader(WeightReader):
    blocks: Collection[Block] = ()  # that FP8 may have scales for, beside tensors and channels

    def weight(self, module: str, shape: Shape) -> Weight:
        found = read_small_floats(self.source, module, shape, self.blocks)
        return found or super().weight(module, shape)


def read_small_floats(
    source: Source, module: str, shape: Shape, blocks: Collection[Block]
) -> Quantised | None:
    """None if the module holds none."""
    if (name := source.matrix(module)) is None:
        return None
    kind = source.entries[name].type
    if kind == "F8_E4M3":
        return _fp8(source, module, shape, blocks)
    if kind == "U8":
        return _fp4(source, module, name, shape)
    scale = source.first(module, _FP8_SCALES[:2])
    if scale and kind in FLOAT_TYPES:
        raise StartupError(
            f"{source.label(name)} is stored as {kind} but has the scale {source.label(scale)}, "
            "which may or may not have been applied; use the checkpoint as it was published"
        )
    return None


def _fp8(source: Source, module: str, shape: Shape, blocks: Collection[Block]) -> Quantised:
    codes = source.entry(name := f"{module}.weight", shape, ["F8_E4M3"])
    scale = source.first(module, _FP8_SCALES)
    if scale is None:
        raise StartupError(
            f"{source.path} lacks the weight_scale or weight_scale_inv of {source.label(name)}; "
            "download the model again"
        )
    allowed, types = [*blocks, PER_CHANNEL, PER_TENSOR], [*FLOAT_TYPES, *_POWERS_OF_TWO]
    scales = read_factor(source, scale, shape, allowed, types)
    return stored_matrix(
        shape, "fp8", lambda rows: codes.load().view(torch.uint8)[rows].contiguous(), scales
    )


def _fp4(source: Source, module: str, name: str, shape: Shape) -> Quantised:
    num_rows, width = shape
    if name.endswith(".blocks"):  # as gpt-oss has them
        stored: tuple[int, ...] = (num_rows, -(-width // MX_BLOCK[1]), MX_BLOCK[1] // 2)
        scale = f"{module}.scales"
    else:
        stored, scale = (num_rows, -(-width // 2)), f"{module}.weight_scale"
    codes = source.entry(name, stored, ["U8"])
    if source.entry(scale, types=[*_POWERS_OF_TWO, "F8_E4M3"]).type in _POWERS_OF_TWO:
        scales = [read_factor(source, scale, shape, [MX_BLOCK], _POWERS_OF_TWO)]
    else:
        own = read_factor(source, scale, shape, [NV_BLOCK], ["F8_E4M3"])
        scales = [own, _global_scale(source, module, name, shape)]
    return stored_matrix(
        shape, "fp4", lambda rows: along_rows(codes.load()[rows], 4, width), *scales
    )


def _global_scale(source: Source, module: str, name: str, shape: Shape) -> StoredFactor:
    """ModelOpt multiplies by it, and compressed-tensors divides."""
    if name.endswith(".weight"):
        return read_factor(source, f"{module}.weight_scale_2", shape, [PER_TENSOR])
    divisor = read_factor(source, f"{module}.weight_global_scale", shape, [PER_TENSOR], ["F32"])
    return replace(divisor, of_rows=lambda rows: divisor.of_rows(rows).reciprocal())


class _Fp8(msgspec.Struct):
    fmt: str | None = None
    weight_block_size: tuple[Side, Side] | None = DEEPSEEK_BLOCK  # as transformers assumes


def fp8(fields: dict[str, Any]) -> Open:
    settings = msgspec.convert(fields, _Fp8)
    if settings.fmt not in (None, "e4m3", "float8_e4m3fn"):
        refuse(f"FP8 in the format {settings.fmt}")
    block = settings.weight_block_size
    return partial(SmallFloatReader, blocks=[block] if block else [])


def mxfp4(fields: dict[str, Any]) -> Open:
    return SmallFloatReader
