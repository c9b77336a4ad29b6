"""The KV cache, and the launches that write it and attend to it."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from stanchion_worker.backends import kv_format
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda import kernels
from stanchion_worker.backends.cuda.layout import GroupInputs, Tiling
from stanchion_worker.backends.portable.attention import sharpening_gains
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.plan import BlockCopy

_MAX_HEAD_SIZE = 256
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2
_NARROW_LANES = 16  # the fewest that a tensor core takes
_WIDE_LANES = 64
_KEY_TILE_BYTES = 16 * 1024  # with its values and two stages, within any GPU's shared memory
_ROTATED_VECTORS = 32
_ROUNDED_VECTORS = 16


def has_kernels(spec: AttentionSpec) -> bool:
    return spec.head_size <= _MAX_HEAD_SIZE and not spec.latent_size


class TritonAttention:
    def __init__(
        self,
        geometry: Geometry,
        num_blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        pool: Tensor | None = None,
    ) -> None:
        self._spec = spec = geometry.attention
        self._block_size = geometry.block_size
        self._group = spec.num_heads // spec.num_kv_heads
        self._padded_size = max(triton.next_power_of_2(spec.head_size), 16)
        self._narrow_lanes = max(triton.next_power_of_2(self._group), _NARROW_LANES)
        self._wide_lanes = max(self._narrow_lanes, _WIDE_LANES)
        properties = torch.get_device_module(device).get_device_properties(device)
        self._num_programs = properties.multi_processor_count * _PROGRAMS_PER_PROCESSOR
        self._frequencies = torch.tensor(spec.rope_frequencies, device=device)
        self._no_sinks = torch.full([spec.num_heads], -torch.inf, device=device)
        shape = spec.num_layers, 2, self._block_size, spec.num_kv_heads, spec.head_size
        self._cache, self._scales = kv_format.allocate(
            num_blocks if pool is None else pool, shape, shape[:-1], dtype, device
        )
        self._layers = [layer.unbind(1) for layer in self._cache.unbind(1)]  # keys and values
        self._sizes = {"BLOCK_SIZE": self._block_size, "BLOCK_STRIDE": self._cache.stride(0)}
        self._scale_stride = 0
        self._layer_scales: list[Sequence[Tensor | None]] = [(None, None)] * spec.num_layers
        if self._scales is not None:
            self._scale_stride = self._scales.stride(0)
            self._layer_scales = [layer.unbind(1) for layer in self._scales.unbind(1)]
            width = kv_format.spread_width(spec)
            count = min(self._padded_size, kv_format.GROUP) // width
            run = kv_format.hadamard(width, device)
            self._spreader = torch.kron(torch.eye(count, device=device), run)

    def tiling(self, group: int) -> Tiling:
        return Tiling(
            group=group,
            block_size=self._block_size,
            window=self._spec.window,
            narrow_tokens=self._narrow_lanes // self._group,
            wide_tokens=self._wide_lanes // self._group,
        )

    def copy(self, copies: Sequence[BlockCopy]) -> None:
        for copy in copies:
            for blocks in (self._cache, self._scales):
                if blocks is not None:
                    slots = blocks.narrow(3, 0, copy.num_tokens)
                    slots[copy.destination] = slots[copy.source]

    def begin(self, inputs: GroupInputs) -> None:
        """Works out what all layers share, on the device, so that it can be captured."""
        self._inputs = inputs
        angles = inputs.positions[:, None] * self._frequencies
        self._gains = self._rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
        if self._spec.sharpening:
            self._gains = sharpening_gains(self._spec.sharpening, inputs.positions)
        if self._scales is not None:
            self._rows = torch.arange(len(inputs.slots), dtype=torch.int32, device=angles.device)

    def __call__(self, layer: int, x: Tensor, sinks: Tensor | None = None) -> Tensor:
        """`x` is queries, and after them any keys and values to cache."""
        inputs = self._inputs
        keys, values = self._layers[layer]
        if self._scales is None:
            queries = self._rotate(x, inputs.slots, keys, values, self._block_size)
        else:
            queries = self._rotate_and_round(layer, x)
        output = x.new_empty(queries.shape)
        sinks = self._no_sinks if sinks is None else sinks
        operands = queries, keys, values, *self._layer_scales[layer], sinks
        for tiles, num_lanes in (
            (inputs.narrow_tiles, self._narrow_lanes),
            (inputs.wide_tiles, self._wide_lanes),
        ):
            if len(tiles):
                self._attend(operands, tiles, num_lanes, output)
        return output

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        """To what the layer has cached."""
        return self(layer, queries)

    def _rotate(
        self, x: Tensor, slots: Tensor, keys: Tensor, values: Tensor, block_size: int
    ) -> Tensor:
        """Writes any keys and values to their slots, and returns the queries in the same type."""
        spec = self._spec
        queries = keys.new_empty(len(x), spec.num_heads * spec.head_size)
        kernels.rotate_and_cache[(triton.cdiv(x.numel() // spec.head_size, _ROTATED_VECTORS),)](
            *(x, self._rotation, self._gains, slots, queries, keys, values, len(x)),
            LIMIT=torch.finfo(keys.dtype).max,
            ROPE_GAIN=spec.rope_gain,
            IS_SHARPENED=spec.sharpening is not None,
            HEADS=spec.num_heads,
            KV_HEADS=0 if x.shape == queries.shape else spec.num_kv_heads,
            HEAD_SIZE=spec.head_size,
            PADDED_SIZE=self._padded_size,
            PAIRS=len(spec.rope_frequencies),
            BLOCK_SIZE=block_size,
            BLOCK_STRIDE=keys.stride(0),
            VECTORS=_ROTATED_VECTORS,
        )
        return queries

    def _rotate_and_round(self, layer: int, x: Tensor) -> Tensor:
        """For an 8-bit cache, by way of float32 buffers with a slot for each row."""
        spec = self._spec
        shape = len(x), spec.num_kv_heads * spec.head_size
        keys, values = (x.new_empty(shape, dtype=torch.float32) for _ in ("keys", "values"))
        rotated = self._rotate(x, self._rows, keys, values, 1)
        queries = torch.empty_like(rotated, dtype=x.dtype)
        kernels.spread_and_round[(triton.cdiv(x.numel() // spec.head_size, _ROUNDED_VECTORS),)](
            *(rotated, keys, values, self._spreader, self._inputs.slots, queries),
            *(*self._layers[layer], *self._layer_scales[layer], len(x)),
            LIMIT=torch.finfo(x.dtype).max,
            HEADS=spec.num_heads,
            KV_HEADS=0 if x.shape == queries.shape else spec.num_kv_heads,
            HEAD_SIZE=spec.head_size,
            PADDED_SIZE=self._padded_size,
            RUN=len(self._spreader),
            SCALE_STRIDE=self._scale_stride,
            VECTORS=_ROUNDED_VECTORS,
            **self._sizes,
        )
        return queries

    def _attend(
        self, operands: Sequence[Tensor | None], tiles: Tensor, num_lanes: int, output: Tensor
    ) -> None:
        spec, num_tiles = self._spec, len(tiles) // 4
        # Contexts are split until the GPU is full. Their lengths play no part: a graph fixes this.
        num_splits = min(max(self._num_programs // (num_tiles * spec.num_kv_heads), 1), _MAX_SPLITS)
        num_parts = num_tiles * spec.num_kv_heads * num_splits * num_lanes if num_splits > 1 else 1
        sums = output.new_empty(num_parts, spec.head_size, dtype=torch.float32)
        scales = output.new_empty(num_parts, 2, dtype=torch.float32)
        shape = {
            "KV_HEADS": spec.num_kv_heads,
            "GROUP": self._group,
            "HEAD_SIZE": spec.head_size,
            "PADDED_SIZE": self._padded_size,
        }
        # Codes are widened to the queries' type before they are multiplied.
        key_bytes = (self._cache if self._scales is None else output).element_size()
        kernels.attend[num_tiles, spec.num_kv_heads, num_splits](
            *(*operands, tiles, self._inputs.tables, output, sums, scales, num_splits),
            SCALE=math.log2(math.e) * spec.scale,
            CAP=math.log2(math.e) * (spec.score_cap or 0),
            WINDOW=spec.window.size if spec.window else 0,
            IS_FIXED=spec.window is not None and spec.window.is_fixed,
            LANES=num_lanes,
            KEYS=min(_KEY_TILE_BYTES // (self._padded_size * key_bytes), 64),
            SCALE_STRIDE=self._scale_stride,
            num_stages=2,
            **self._sizes,
            **shape,
        )
        if num_splits > 1:
            kernels.join_splits[num_tiles, spec.num_kv_heads, num_lanes](
                tiles, output, sums, scales, num_splits, MAX_SPLITS=_MAX_SPLITS, **shape
            )
