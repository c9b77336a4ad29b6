"""The KV cache, and the launches that write it and attend to it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import triton
from torch import Tensor

from stanchion_worker.backends import kv_format
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda.attention_tiles import AttentionTile, attention_tiles
from stanchion_worker.backends.cuda.kernels import attention as kernels
from stanchion_worker.backends.cuda.layout import GroupInputs, Tiling
from stanchion_worker.backends.cuda.tiles import Gpu
from stanchion_worker.backends.portable.attention import saturated, sharpening_gains
from stanchion_worker.backends.slots import slots_of
from stanchion_worker.backends.transfers import upload
from stanchion_worker.plan import BlockCopy, Chunk

_MAX_HEAD_SIZE = 512
_MAX_SPLITS = 32
_ROTATED_ELEMENTS = 1024
_ROUNDED_VECTORS = 16


def has_kernels(group: Geometry) -> bool:
    spec = group.attention
    if spec.indexer and spec.window:
        return False
    return (spec.latent_size or spec.head_size) <= _MAX_HEAD_SIZE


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
        self._value_size = spec.latent_size or spec.head_size
        if spec.latent_size and dtype == torch.int8:  # a run may mix it with the rotated part
            whole_runs = spec.latent_size + -spec.latent_size % kv_format.GROUP
            self._value_size = min(whole_runs, spec.head_size)
        self._padded_size = padded(self._value_size)
        self._gpu = Gpu.of(device)
        # Codes are widened to the queries' type before they are multiplied.
        value_bytes = (geometry.weight_dtype if dtype == torch.int8 else dtype).itemsize
        as_read = replace(spec, latent_size=spec.latent_size and self._value_size)
        self._narrow, self._wide = attention_tiles(as_read, value_bytes, self._gpu)
        self._frequencies = torch.tensor(spec.rope_frequencies, device=device)
        self._axes = torch.tensor(spec.rope_axes, dtype=torch.long, device=device)
        self._no_sinks = torch.full([spec.num_heads], -torch.inf, device=device)
        num_kinds = 1 if spec.latent_size else 2  # keys and values
        shape = spec.num_layers, num_kinds, self._block_size, spec.num_kv_heads
        entry_size = spec.cached_values_per_token // (num_kinds * spec.num_kv_heads)
        entry_scales = kv_format.num_scales(spec) // (num_kinds * spec.num_kv_heads)
        self._entry_sizes = {"ENTRY_SIZE": entry_size, "ENTRY_SCALES": entry_scales}
        blocks = num_blocks if pool is None else pool
        self._cache, self._scales = kv_format.allocate(
            blocks, (*shape, entry_size), (*shape, entry_scales), dtype, device
        )
        self._layers = [layer.unbind(1) for layer in self._cache.unbind(1)]
        self._sizes = {"BLOCK_SIZE": self._block_size, "BLOCK_STRIDE": self._cache.stride(0)}
        self._scale_stride = 0
        self._layer_scales: list[Sequence[Tensor | None]] = [(None, None)] * spec.num_layers
        if self._scales is not None:
            self._scale_stride = self._scales.stride(0)
            self._layer_scales = [layer.unbind(1) for layer in self._scales.unbind(1)]
        self._rounds_heads = self._scales is not None and not spec.latent_size
        if self._rounds_heads:
            width = kv_format.spread_width(spec)
            count = min(self._padded_size, kv_format.GROUP) // width
            run = kv_format.hadamard(width, device)
            self._spreader = torch.kron(torch.eye(count, device=device), run)

    def tiling(self, group: int) -> Tiling:
        return Tiling(
            group=group,
            block_size=self._block_size,
            spec=self._spec,
            narrow_tokens=self._narrow.num_tokens,
            wide_tokens=self._wide.num_tokens,
        )

    def copy(self, copies: Sequence[BlockCopy]) -> None:
        for copy in copies:
            for blocks in (self._cache, self._scales):
                if blocks is not None:
                    slots = blocks.narrow(3, 0, copy.num_tokens)
                    slots[copy.destination] = slots[copy.source]

    def clear(self, block: int) -> None:
        for blocks in (self._cache, self._scales):
            if blocks is not None:
                blocks[block] = 0

    def store(self, layer: int, block_table: list[int], keys_and_values: Tensor) -> None:
        """In torch, since it is done once for all of a sequence's steps."""
        spec, count, size = self._spec, len(keys_and_values), self._block_size
        slots = upload(np.array(slots_of([Chunk(0, count, block_table)], size)), self._cache.device)
        place = slots // size, layer, slice(None), slots % size
        heads = keys_and_values.reshape(count, 2, spec.num_kv_heads, spec.head_size)
        if self._scales is None:
            self._cache[place] = saturated(heads, self._cache.dtype)
            return
        keys = kv_format.spread(heads[:, 0], kv_format.spread_width(spec))
        entries = torch.stack([keys, heads[:, 1].float()], dim=1).flatten(1)
        codes, scales = kv_format.to_codes(entries, spec.head_size)
        self._cache[place] = codes.view_as(heads)
        self._scales[place] = scales.view(count, 2, spec.num_kv_heads, 1)

    def begin(self, inputs: GroupInputs) -> None:
        """Works out what all layers share, on the device, so that it can be captured."""
        self._inputs = inputs
        places = inputs.positions[:, None]
        if self._spec.rope_axes:
            places = inputs.places.view(-1, len(places)).T.index_select(1, self._axes)
        angles = places * self._frequencies
        self._gains = self._rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
        if self._spec.sharpening:
            self._gains = sharpening_gains(self._spec.sharpening, inputs.positions)
        if self._rounds_heads:
            self._rows = torch.arange(len(inputs.slots), dtype=torch.int32, device=angles.device)

    def __call__(self, layer: int, x: Tensor, sinks: Tensor | None = None) -> Tensor:
        """`x` is queries, and after them any keys and values to cache."""
        inputs = self._inputs
        keys, values = self._layers[layer]
        if self._scales is None:
            queries = self._rotate(x, inputs.slots, keys, values, self._block_size)
        else:
            queries = self._rotate_and_round(layer, x)
        sinks = self._no_sinks if sinks is None else sinks
        operands = queries, keys, values, *self._layer_scales[layer], sinks
        return self._attend(operands, x.new_empty(queries.shape))

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        """To what the layer has cached."""
        return self(layer, queries)

    def attend_to_latents(self, layer: int, queries: Tensor, latents: Tensor) -> Tensor:
        """Queries and the result are by head."""
        spec, (keys,), num_rows = self._spec, self._layers[layer], len(latents)
        rotated = keys.new_empty(queries.shape)
        vectors = max(_ROTATED_ELEMENTS // self._padded_size, 1)
        kernels.rotate_and_cache_latents[(triton.cdiv(num_rows * (spec.num_heads + 1), vectors),)](
            *(queries.contiguous(), latents, self._rotation, self._inputs.slots),
            *(rotated, keys, num_rows),
            LIMIT=torch.finfo(keys.dtype).max,
            ROPE_GAIN=spec.rope_gain,
            HEADS=spec.num_heads,
            LATENT_SIZE=self._value_size,
            PADDED_SIZE=self._padded_size,
            PAIRS=len(spec.rope_frequencies),
            PADDED_PAIRS=padded(len(spec.rope_frequencies)),
            VECTORS=vectors,
            **self._sizes,
        )
        output = queries.new_empty(num_rows, spec.num_heads, self._value_size)
        return self._attend((rotated, keys, None, None, None, self._no_sinks), output)

    def _rotate(
        self, x: Tensor, slots: Tensor, keys: Tensor, values: Tensor, block_size: int
    ) -> Tensor:
        """Writes any keys and values to their slots, and returns the queries in the same type."""
        spec = self._spec
        queries = keys.new_empty(len(x), spec.num_heads * spec.head_size)
        vectors = max(_ROTATED_ELEMENTS // self._padded_size, 1)
        kernels.rotate_and_cache[(triton.cdiv(x.numel() // spec.head_size, vectors),)](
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
            VECTORS=vectors,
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

    def _attend(self, operands: Sequence[Tensor | None], output: Tensor) -> Tensor:
        inputs = self._inputs
        for tiles, tile in ((inputs.narrow_tiles, self._narrow), (inputs.wide_tiles, self._wide)):
            if len(tiles):
                self._attend_tiles(operands, tiles, tile, output)
        return output

    def _attend_tiles(
        self,
        operands: Sequence[Tensor | None],
        tiles: Tensor,
        tile: AttentionTile,
        output: Tensor,
        picks: Tensor | None = None,
    ) -> None:
        """`picks` are lists of slots, to which the tiles then refer instead of to tables."""
        tables = self._inputs.tables if picks is None else picks
        ends = self._inputs.visible_ends if len(self._inputs.visible_ends) else None
        spec, num_tiles = self._spec, len(tiles) // 4
        num_groups, tail = spec.num_heads // tile.num_heads, spec.head_size - self._value_size
        num_programs = num_tiles * num_groups
        # Contexts are split until the GPU is full. Their lengths play no part: a graph fixes this.
        wanted = self._gpu.num_processors * tile.per_processor
        num_splits = min(max(wanted // num_programs, 1), _MAX_SPLITS)
        num_parts = num_programs * num_splits * tile.lanes if num_splits > 1 else 1
        sums = output.new_empty(num_parts, self._value_size, dtype=torch.float32)
        scales = output.new_empty(num_parts, 2, dtype=torch.float32)
        shape = {
            "GROUPS": num_groups,
            "GROUP": tile.num_heads,
            "HEAD_SIZE": self._value_size,
            "PADDED_SIZE": self._padded_size,
        }
        kernels.attend[num_programs, num_splits](
            *(*operands, ends, tiles, tables, output, sums, scales, num_splits),
            SCALE=math.log2(math.e) * spec.scale,
            CAP=math.log2(math.e) * (spec.score_cap or 0),
            WINDOW=spec.window.size if spec.window else 0,
            IS_FIXED=spec.window is not None and spec.window.is_fixed,
            KV_HEADS=spec.num_kv_heads,
            TAIL=tail,
            PADDED_TAIL=padded(tail),
            LISTS_SLOTS=picks is not None,
            LANES=tile.lanes,
            KEYS=tile.keys,
            SCALE_STRIDE=self._scale_stride,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self._sizes,
            **self._entry_sizes,
            **shape,
        )
        if num_splits > 1:
            num_used = min(tile.num_tokens, len(output)) * tile.num_heads
            kernels.join_splits[num_tiles, num_groups, num_used](
                tiles, output, sums, scales, num_splits, tile.lanes, MAX_SPLITS=_MAX_SPLITS, **shape
            )


def padded(size: int) -> int:
    """A tensor core takes no fewer than 16."""
    return max(int(triton.next_power_of_2(size)), 16)
