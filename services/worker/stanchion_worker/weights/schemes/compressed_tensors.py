"""compressed-tensors: integers that are packed in int32 or stored as int8, and small floats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor

from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.reader import Open, refuse
from stanchion_worker.weights.schemes.bit_fields import across_rows, along_rows, num_words
from stanchion_worker.weights.schemes.small_floats import Side, read_small_floats
from stanchion_worker.weights.schemes.stored_matrix import (
    INT_CODES,
    PER_CHANNEL,
    PER_TENSOR,
    Block,
    ByRows,
    Shape,
    StoredFactor,
    grid,
    read_factor,
    read_groups,
    stored_matrix,
)
from stanchion_worker.weights.w8a8 import W8A8Reader
from stanchion_worker.weights.weight import Weight

_PACKED = "pack-quantized"
_FORMATS = (
    _PACKED,
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
)


class _Numbers(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Side, Side] | None = None
    actorder: str | bool | None = None

    @property
    def block(self) -> Block:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy in (None, "group", "tensor_group") and (self.group_size or 0) > 0:
            return 1, self.group_size or 0
        if self.strategy == "channel" or self.group_size == -1:
            return PER_CHANNEL
        if self.strategy not in (None, "tensor"):
            refuse(f"compressed-tensors' weights scaled by {self.strategy}, of no stated size")
        return PER_TENSOR

    @property
    def is_int8(self) -> bool:
        return (self.type, self.num_bits) == ("int", 8)


class _Group(msgspec.Struct):
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    format: str | None = None


class _Settings(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class CompressedTensorsReader(W8A8Reader):
    integers: Sequence[_Numbers]  # the kinds of weights that may occur
    float_blocks: Sequence[Block]
    is_w8a8: bool  # whether every matrix of int8 is
    is_packed: bool  # whether any matrix is

    def weight(self, module: str, shape: Shape) -> Weight:
        source = self.source
        if found := read_small_floats(source, module, shape, self.float_blocks):
            return found
        if self.integers and self._is_int8(module) and not self.is_w8a8:
            codes = source.entry(f"{module}.weight", shape, ["I8"])
            return self._integers(
                module, shape, 8, lambda rows: _raised(codes.load()[rows], 8), self.integers
            )
        name = f"{module}.weight_packed"
        is_lost = (
            self.is_packed and f"{module}.weight_scale" in source and not source.matrix(module)
        )
        if name not in source and not is_lost:
            return super().weight(module, shape)
        words, (num_rows, width) = source.entry(name, types=["I32"] if self.integers else []), shape
        widths: dict[tuple[int, ...], int] = {
            (num_rows, num_words(width, x.num_bits)): x.num_bits for x in self.integers
        }
        if (bits := widths.get(words.shape)) is None:
            source.refuse_shape(name, widths)
        kinds = [each for each in self.integers if each.num_bits == bits]
        return self._integers(
            module, shape, bits, lambda rows: along_rows(words.load()[rows], bits, width), kinds
        )

    def _integers(
        self, module: str, shape: Shape, bits: int, codes: ByRows, kinds: Sequence[_Numbers]
    ) -> Quantised:
        """The codes are raised by half their range, as the packed ones are stored."""
        source, blocks = self.source, [each.block for each in kinds]
        scales = read_factor(source, f"{module}.weight_scale", shape, blocks)
        kinds = [each for each in kinds if grid(shape, each.block)[1] == scales.num_columns]
        points, order = f"{module}.weight_zero_point", f"{module}.weight_g_idx"
        has_points = points in source or not any(each.symmetric for each in kinds)
        has_order = order in source or all(x.actorder in (True, "group", "dynamic") for x in kinds)
        return stored_matrix(
            shape,
            INT_CODES[bits],
            codes,
            scales,
            zero=self._zero(points, shape, bits, scales, kinds) if has_points else 2 ** (bits - 1),
            is_symmetric=all(each.symmetric for each in kinds),
            groups=read_groups(source, order, shape[1], scales.num_columns) if has_order else None,
        )

    def _zero(
        self, name: str, shape: Shape, bits: int, scales: StoredFactor, kinds: Sequence[_Numbers]
    ) -> StoredFactor:
        if self.source.entry(name, types=["I8", "I32"]).type == "I8":
            signed = read_factor(self.source, name, shape, [x.block for x in kinds], ["I8"])
            return replace(signed, of_rows=lambda rows: _raised(signed.of_rows(rows), bits))
        words = self.source.entry(name, (num_words(shape[0], bits), scales.num_columns), ["I32"])
        return replace(
            scales, of_rows=lambda rows: across_rows(words.load(), bits, rows), dtype=torch.uint8
        )


def _raised(signed: Tensor, bits: int) -> Tensor:
    return signed.contiguous().view(torch.uint8) + (1 << bits - 1)


def compressed_tensors(fields: dict[str, Any]) -> Open:
    settings = msgspec.convert(fields, _Settings)
    if (sparsity := (settings.sparsity_config or {}).get("format", "dense")) != "dense":
        refuse(f"compressed-tensors' sparsity format {sparsity}")
    integers, float_blocks, is_w8a8 = [], [], True
    groups = (settings.config_groups or {}).values()
    for group in groups:
        if (weights := group.weights) is None:
            continue
        layout, inputs = group.format or settings.format, group.input_activations
        if layout not in (*_FORMATS, "mixed-precision"):
            refuse(f"compressed-tensors' format {layout}")
        if weights.type not in ("int", "float") or weights.num_bits not in INT_CODES:
            refuse(f"compressed-tensors' weights of {weights.num_bits} bits ({weights.type})")
        if weights.type == "float":
            if not weights.symmetric:
                refuse("compressed-tensors' asymmetric floats")
            float_blocks.append(weights.block)
            continue
        if weights.strategy == "tensor_group":  # which has a global scale too
            refuse("compressed-tensors' integers scaled by tensor_group")
        integers.append(weights)
        is_per_row = weights.block in (PER_CHANNEL, PER_TENSOR)
        has_int8_products = weights.is_int8 and inputs is not None and inputs.is_int8
        is_w8a8 &= layout == _PACKED or (has_int8_products and weights.symmetric and is_per_row)
    return partial(
        CompressedTensorsReader,
        integers=integers,
        float_blocks=float_blocks,
        is_w8a8=is_w8a8,
        is_packed=any((x.format or settings.format).endswith(_PACKED) for x in groups),
    )
