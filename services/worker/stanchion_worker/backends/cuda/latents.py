"""Attention to latents that are in an 8-bit cache, or that an indexer picks among.

A token's entry is its latent, the rotated part and any index key. Its scales are in that order too.
"""

from dataclasses import replace

import torch
import triton
from torch import Tensor

from stanchion_worker.backends import kv_format
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda.attention import TritonAttention, padded
from stanchion_worker.backends.cuda.kernels import indexer as indexer_kernels
from stanchion_worker.backends.cuda.kernels import latents as kernels
from stanchion_worker.backends.cuda.layout import Tiling
from stanchion_worker.operations import Indexer

_VECTORS = 16
_SCORED_BYTES = 128  # of one channel, of all the keys that are scored at once
_SCORERS_PER_PROCESSOR = 4
_SEARCHED_AT_ONCE = 2048
# A row of merits is as long as a context can be, so the profiling step takes as much as any other.
_MAX_MERITS = 2**26


def needs_transforms(group: Geometry) -> bool:
    """Other latents are rotated and cached by a single kernel of `TritonAttention`."""
    spec = group.attention
    return bool(spec.latent_size and (spec.indexer or spec.sharpening or group.cache_type == "fp8"))


class TransformedLatents(TritonAttention):
    def __init__(
        self,
        geometry: Geometry,
        num_blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        pool: Tensor | None = None,
    ) -> None:
        super().__init__(geometry, num_blocks, dtype, device, pool)
        self._query_type, self._hadamard = dtype, None
        if self._scales is not None:
            self._query_type = geometry.weight_dtype
            self._hadamard = kv_format.hadamard(kv_format.GROUP, device)
        # In whole steps, which also hold the self-check's prompt under any --max-model-len.
        self._num_merits = geometry.context_length + -geometry.context_length % _SEARCHED_AT_ONCE

    def tiling(self, group: int) -> Tiling:
        """Tokens that pick for themselves share no keys."""
        tiling = super().tiling(group)
        return replace(tiling, narrow_tokens=1, wide_tokens=1) if self._spec.indexer else tiling

    def attend_to_latents(
        self, layer: int, queries: Tensor, latents: Tensor, *for_indexer: Tensor
    ) -> Tensor:
        spec, size = self._spec, self._spec.latent_size or 0
        entries, scales = self._layers[layer][0], self._layer_scales[layer][0]
        self._transform(latents[:, None], entries, scales, first_turned=size, is_cached=True)
        prepared = queries.new_empty(queries.shape, dtype=self._query_type)
        gains = self._gains if spec.sharpening else None
        self._transform(queries, prepared, first_turned=size, gains=gains)

        operands = prepared, entries, None, scales, None, self._no_sinks
        mixed = queries.new_empty(len(queries), spec.num_heads, self._value_size)
        if spec.indexer:
            self._attend_to_picks(spec.indexer, operands, mixed, *for_indexer)
        else:
            self._attend(operands, mixed)
        if scales is None:
            return mixed
        output = mixed.new_empty(len(mixed), spec.num_heads, size)
        self._transform(mixed, output)
        return output

    def _attend_to_picks(
        self,
        indexer: Indexer,
        operands: tuple[Tensor, Tensor, None, Tensor | None, None, Tensor],
        output: Tensor,
        *for_indexer: Tensor,
    ) -> None:
        (queries, new_keys, weights), (_, entries, _, scales, _, _) = for_indexer, operands
        inputs, first = self._inputs, self._spec.head_size
        keys = entries[..., first:]
        scales = None if scales is None else scales[..., triton.cdiv(first, kv_format.GROUP) :]
        self._transform(new_keys[:, None], keys, scales, first_turned=0, is_cached=True)
        queries = queries.view(len(queries), indexer.num_heads, indexer.head_size)
        prepared = queries.new_empty(queries.shape, dtype=self._query_type)
        self._transform(queries, prepared, first_turned=0)

        # The wide tile pays only if one token's heads fill it.
        wide = self._wide if self._wide.num_tokens == 1 else self._narrow
        most_words = 4 * max(_MAX_MERITS // self._num_merits, 1)
        for every, tile in ((inputs.narrow_tiles, self._narrow), (inputs.wide_tiles, wide)):
            for start in range(0, len(every), most_words):
                tiles = every[start : start + most_words]
                picked_tiles, picks = self._pick(indexer, tiles, prepared, weights, keys, scales)
                self._attend_tiles(operands, picked_tiles, tile, output, picks)

    def _pick(
        self,
        indexer: Indexer,
        tiles: Tensor,
        queries: Tensor,
        weights: Tensor,
        keys: Tensor,
        scales: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Tiles that stand for these in `attend`, and the slots that those refer to."""
        num_tiles, tables = len(tiles) // 4, self._inputs.tables
        merits = tiles.new_empty(num_tiles, self._num_merits)
        sizes = {"PICKED": indexer.num_picked, "WIDTH": self._num_merits}
        num_keys = _SCORED_BYTES // queries.element_size()
        wanted = triton.cdiv(self._gpu.num_processors * _SCORERS_PER_PROCESSOR, num_tiles)
        indexer_kernels.score_context[num_tiles, min(wanted, self._num_merits // num_keys)](
            *(queries, weights.contiguous(), keys, scales, tiles, tables, merits),
            HEADS=indexer.num_heads,
            PADDED_HEADS=padded(indexer.num_heads),
            SIZE=indexer.head_size,
            PADDED_SIZE=padded(indexer.head_size),
            SCALE_STRIDE=self._scale_stride,
            KEYS=num_keys,
            **sizes | self._sizes | self._entry_sizes,
        )
        picked_tiles, picks = (
            torch.empty_like(tiles),
            tiles.new_empty(num_tiles, indexer.num_picked),
        )
        indexer_kernels.pick_best[(num_tiles,)](
            *(merits, tiles, tables, picks, picked_tiles),
            BLOCK_SIZE=self._block_size,
            STEP=_SEARCHED_AT_ONCE,
            num_warps=8,
            **sizes,
        )
        return picked_tiles, picks

    def _transform(
        self,
        x: Tensor,
        output: Tensor,
        scales: Tensor | None = None,
        *,
        first_turned: int | None = None,
        gains: Tensor | None = None,
        is_cached: bool = False,
    ) -> None:
        """Rotates `[rows, heads, size]`, and takes it to an 8-bit cache's basis or back."""
        spec, (num_rows, num_heads, size) = self._spec, x.shape
        entry_sizes = self._entry_sizes | ({} if is_cached else {"ENTRY_SIZE": output.shape[2]})
        grid = triton.cdiv(num_rows * num_heads, _VECTORS), triton.cdiv(size, kv_format.GROUP)
        kernels.transform[grid](
            *(x.contiguous(), self._rotation, gains, self._hadamard),
            *(self._inputs.slots if is_cached else None, output, scales, num_rows * num_heads),
            LIMIT=torch.finfo(self._query_type).max,
            ROPE_GAIN=1.0 if is_cached else spec.rope_gain,
            HEADS=num_heads,
            SIZE=size,
            FIRST_TURNED=first_turned or 0,
            PAIRS=0 if first_turned is None else len(spec.rope_frequencies),
            SCALE_STRIDE=self._scale_stride,
            VECTORS=_VECTORS,
            **self._sizes | entry_sizes,
        )
