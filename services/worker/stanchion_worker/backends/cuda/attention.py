"""The KV cache, and the launches that write it and attend to it."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda import kernels
from stanchion_worker.backends.cuda.layout import Inputs
from stanchion_worker.plan import BlockCopy

_MAX_HEAD_SIZE = 256
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2
_NARROW_LANES = 16  # the fewest that a tensor core takes
_WIDE_LANES = 64
_KEY_TILE_BYTES = 16 * 1024  # with its values and two stages, within any GPU's shared memory
_ROTATED_VECTORS = 32


class TritonAttention:
    def __init__(
        self, geometry: Geometry, num_blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._spec = spec = geometry.attention
        if spec.head_size > _MAX_HEAD_SIZE:
            raise ValueError(
                f"the head size must be at most {_MAX_HEAD_SIZE}, got {spec.head_size}"
            )
        self._block_size = geometry.block_size
        self._group = spec.num_heads // spec.num_kv_heads
        self._padded_size = max(triton.next_power_of_2(spec.head_size), 16)
        self._narrow_lanes = max(triton.next_power_of_2(self._group), _NARROW_LANES)
        self._wide_lanes = max(self._narrow_lanes, _WIDE_LANES)
        self.narrow_tokens: int = self._narrow_lanes // self._group
        self.wide_tokens: int = self._wide_lanes // self._group
        properties = torch.get_device_module(device).get_device_properties(device)
        self._num_programs = properties.multi_processor_count * _PROGRAMS_PER_PROCESSOR
        self._frequencies = torch.tensor(spec.rope_frequencies, device=device)
        self._cache = torch.empty(
            (spec.num_layers, 2, num_blocks * self._block_size, spec.num_kv_heads, spec.head_size),
            dtype=dtype,
            device=device,
        )

    def copy(self, copies: Sequence[BlockCopy]) -> None:
        for copy in copies:
            source, destination = (
                self._cache.narrow(2, block * self._block_size, copy.num_tokens)
                for block in (copy.source, copy.destination)
            )
            destination.copy_(source)

    def begin(self, inputs: Inputs) -> None:
        """Works out what all layers share, on the device, so that it can be captured."""
        self._inputs = inputs
        angles = inputs.positions[:, None] * self._frequencies
        self._rotation = torch.cat([angles.cos(), angles.sin()], dim=1)

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        spec, inputs = self._spec, self._inputs
        keys, values = self._cache[layer]
        queries = keys.new_empty(len(qkv), spec.num_heads * spec.head_size)
        kernels.rotate_and_cache[(triton.cdiv(qkv.numel() // spec.head_size, _ROTATED_VECTORS),)](
            *(qkv, self._rotation, inputs.slots, queries, keys, values, len(qkv)),
            LIMIT=torch.finfo(keys.dtype).max,
            HEADS=spec.num_heads,
            KV_HEADS=spec.num_kv_heads,
            HEAD_SIZE=spec.head_size,
            PADDED_SIZE=self._padded_size,
            VECTORS=_ROTATED_VECTORS,
        )
        output = qkv.new_empty(queries.shape)
        for tiles, num_lanes in (
            (inputs.narrow_tiles, self._narrow_lanes),
            (inputs.wide_tiles, self._wide_lanes),
        ):
            if len(tiles):
                self._attend(queries, keys, values, tiles, num_lanes, output)
        return output

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        tiles: Tensor,
        num_lanes: int,
        output: Tensor,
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
        kernels.attend[num_tiles, spec.num_kv_heads, num_splits](
            *(queries, keys, values, tiles, self._inputs.tables, output, sums, scales, num_splits),
            SCALE=math.log2(math.e) * spec.scale,
            WINDOW=spec.window or 0,
            BLOCK_SIZE=self._block_size,
            LANES=num_lanes,
            KEYS=min(_KEY_TILE_BYTES // (self._padded_size * keys.element_size()), 64),
            num_stages=2,
            **shape,
        )
        if num_splits > 1:
            kernels.join_splits[num_tiles, spec.num_kv_heads, num_lanes](
                tiles, output, sums, scales, num_splits, MAX_SPLITS=_MAX_SPLITS, **shape
            )
