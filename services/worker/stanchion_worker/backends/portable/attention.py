"""Paged attention in plain torch: gather each sequence's context, then attend."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends import kv_format
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.portable.activations import capped
from stanchion_worker.backends.portable.rope import Rotation, rope_places
from stanchion_worker.backends.shared_pool import Region, copy_blocks, planar_pool
from stanchion_worker.backends.slots import (
    blocks_of,
    positions_of,
    slots_of,
    visible_ends,
)
from stanchion_worker.operations import AttentionSpec, Sharpening
from stanchion_worker.plan import Chunk, StepPlan

# Torch may hold all of a call's scores, and the pool is sized from a step with short contexts.
_MAX_SCORES = 2**26


@dataclass(frozen=True)
class Context:
    rows: slice  # of the step
    blocks: Tensor
    slots: slice  # of those blocks: from the first visible one to the last that is written
    visible: Tensor  # [rows, slots]

    def gather(self, region: Region) -> Tensor:
        """`[slots, width]`."""
        return region.read(self.blocks)[self.slots]

    def parts(self, num_heads: int) -> Iterator[tuple[slice, Tensor]]:
        """Its rows and what they see, in runs whose scores are few enough."""
        num_rows = max(_MAX_SCORES // (num_heads * self.visible.shape[1]), 1)
        for first in range(0, len(self.visible), num_rows):
            visible, row = self.visible[first : first + num_rows], self.rows.start + first
            yield slice(row, row + len(visible)), visible


class PagedAttention:
    def __init__(
        self,
        geometry: Geometry,
        num_blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        pool: Tensor | None = None,
    ) -> None:
        self._spec = spec = geometry.attention
        self._block_size = size = geometry.block_size
        self._dtype, self._device = dtype, device
        layer_bytes = size * kv_format.token_bytes(spec, dtype)
        if pool is None:  # layers first
            pool = planar_pool(num_blocks, spec.num_layers, layer_bytes, device)
        self._pool = pool
        width, starts = (
            spec.cached_values_per_token,
            range(0, spec.num_layers * layer_bytes, layer_bytes),
        )
        self._entries = [Region(pool, start, (size, width), dtype) for start in starts]
        self._scales: list[Region] = []
        if dtype == torch.int8:
            shape, kind = (size, kv_format.num_scales(spec)), kv_format.SCALE_TYPE
            self._scales = [Region(pool, start + size * width, shape, kind) for start in starts]
        self._scale_group = kv_format.GROUP if spec.latent_size else spec.head_size

    def begin(self, plan: StepPlan) -> None:
        """Makes the plan's copies, and works out what all layers share."""
        spec = self._spec
        copy_blocks(self._pool, plan.copies)
        self._contexts: list[Context] = []
        row = 0
        for chunk in plan.chunks:
            self._contexts.append(context_of(spec, chunk, row, self._block_size, self._device))
            row += chunk.num_tokens
        if not spec.cross_length:
            self._aim_at(plan.chunks)
        self._positions = self._integers(positions_of(plan.chunks))
        places = rope_places(spec, plan.chunks).to(self._device)
        self._rotate = Rotation(places, spec.rope_frequencies)

    def store(self, layer: int, block_table: list[int], keys_and_values: Tensor) -> None:
        count = len(keys_and_values)
        keys, values = keys_and_values.reshape(count, 2, self._spec.num_kv_heads, -1).unbind(1)
        self._aim_at([Chunk(0, count, block_table)])
        self._write(layer, self._spread(keys, torch.float32), values)

    def __call__(self, layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
        spec = self._spec
        queries, keys, values = qkv.view(len(qkv), -1, spec.head_size).split_with_sizes(
            [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
        )
        self._write(layer, self._spread(self._rotate(keys), torch.float32), values)
        return self.attend(layer, queries, sinks)

    def attend(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        """To what the layer has cached."""
        spec, outputs = self._spec, []
        queries = self._prepared(queries.view(len(queries), spec.num_heads, spec.head_size))
        for context in self._contexts:
            entries = self._read(layer, context, queries.dtype)
            keys, values = entries.view(len(entries), 2, spec.num_kv_heads, -1).unbind(1)
            for rows, visible in context.parts(spec.num_heads):
                outputs.append(mix(spec, queries[rows], keys, values, visible, sinks))
        return torch.cat(outputs).flatten(1)

    def attend_to_latents(
        self, layer: int, queries: Tensor, latents: Tensor, *for_indexer: Tensor
    ) -> Tensor:
        """Queries and the result are by head."""
        spec, indexer, size = self._spec, self._spec.indexer, self._spec.latent_size or 0
        queries, new, outputs = self._prepared(queries), [self._rotate(latents[:, None], size)], []
        if indexer:
            probes, index_keys, weights = for_indexer
            probes = probes.view(len(probes), indexer.num_heads, indexer.head_size)
            probes = self._spread(self._rotate(probes, gain=spec.rope_gain), torch.float32)
            new.append(self._rotate(index_keys[:, None]))
        self._write(layer, *(self._spread(part, torch.float32) for part in new))
        for context in self._contexts:
            entries = self._read(layer, context, queries.dtype)
            keys, index_keys = entries[:, None, : spec.head_size], entries[:, spec.head_size :]
            for rows, visible in context.parts(
                spec.num_heads + (indexer.num_heads if indexer else 0)
            ):
                if indexer and len(keys) > indexer.num_picked:
                    scores = (probes[rows].float() @ index_keys.float().T).relu_()
                    merits = scores.mul_(weights[rows, :, None]).sum(1)
                    visible = _best(merits, visible, indexer.num_picked)
                # Values as wide as the keys let torch use a kernel that never holds all the scores.
                outputs.append(mix(spec, queries[rows], keys, keys, visible))
        return torch.cat([self._spread(mixed, mixed.dtype)[..., :size] for mixed in outputs])

    def _aim_at(self, chunks: list[Chunk]) -> None:
        """Writes go to these tokens' slots."""
        slots = self._integers(slots_of(chunks, self._block_size))
        self._new_slots = slots // self._block_size, slots % self._block_size

    def _prepared(self, queries: Tensor) -> Tensor:
        spec = self._spec
        queries = self._rotate(queries, spec.latent_size or 0, spec.rope_gain)
        if spec.sharpening is not None:
            gains = sharpening_gains(spec.sharpening, self._positions)
            queries = (queries * gains[:, None, None]).to(queries.dtype)
        return self._spread(queries, queries.dtype)

    def _spread(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Into the basis of an 8-bit cache's keys, or back. With any other cache it stays."""
        if not self._scales:
            return x
        return saturated(kv_format.spread(x, kv_format.spread_width(self._spec)), dtype)

    def _write(self, layer: int, *parts: Tensor) -> None:
        rows = [part.flatten(1) for part in parts]
        blocks, slots = self._new_slots
        if not self._scales:
            entries = saturated(torch.cat(rows, dim=1), self._dtype)
        else:
            rounded = zip(*(kv_format.to_codes(x, self._scale_group) for x in rows), strict=True)
            entries, scales = (torch.cat(each, dim=1) for each in rounded)
            self._scales[layer].write(blocks, scales, slots)
        self._entries[layer].write(blocks, entries, slots)

    def _read(self, layer: int, context: Context, dtype: torch.dtype) -> Tensor:
        entries = context.gather(self._entries[layer])
        if not self._scales:
            return entries.to(dtype)
        scales, group = context.gather(self._scales[layer]), self._scale_group
        if not self._spec.indexer:
            return saturated(kv_format.from_codes(entries, scales, group), dtype)
        size = self._spec.head_size  # the indexer's key starts a group of its own
        count = -(-size // group)
        latents = kv_format.from_codes(entries[:, :size], scales[:, :count], group)
        keys = kv_format.from_codes(entries[:, size:], scales[:, count:], group)
        return saturated(torch.cat([latents, keys], dim=1), dtype)

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def context_of(
    spec: AttentionSpec, chunk: Chunk, first_row: int, block_size: int, device: torch.device
) -> Context:
    integers = partial(torch.tensor, dtype=torch.long, device=device)
    rows, window = slice(first_row, first_row + chunk.num_tokens), spec.window
    if length := spec.cross_length:
        blocks = integers(chunk.block_table[: -(-length // block_size)])
        visible = blocks.new_ones(chunk.num_tokens, length, dtype=torch.bool)
        return Context(rows, blocks, slice(length), visible)
    first, end = window.start(chunk.start) if window else 0, chunk.start + chunk.num_tokens
    positions = torch.arange(first, end, device=device)
    if spec.sees_ahead and chunk.two_way_runs:
        visible = positions < integers(visible_ends(chunk))[:, None]
    else:
        visible = positions <= positions[-chunk.num_tokens :, None]
    if window:
        starts = integers([window.start(own) for own in range(chunk.start, end)])
        visible &= positions >= starts[:, None]
    num_stale, offset = divmod(first, block_size)
    blocks = integers(blocks_of(chunk, block_size)[num_stale:])
    return Context(rows, blocks, slice(offset, offset + end - first), visible)


def mix(
    spec: AttentionSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    """Queries, keys, values and the result are [tokens, heads, head_size].

    A group's queries pass as rows of one head, or torch may copy the keys for each of them.
    """
    (num_rows, num_heads, _), num_kv_heads = queries.shape, keys.shape[1]
    group = num_heads // num_kv_heads
    queries = queries.transpose(0, 1).reshape(1, num_kv_heads, group * num_rows, -1)
    keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    visible = visible.repeat(group, 1)
    if sinks is None and spec.score_cap is None:
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=visible, scale=spec.scale
        )
    else:
        scores = (queries.float() * spec.scale) @ keys.float().mT
        if spec.score_cap is not None:
            scores = capped(spec.score_cap, scores)
        totals = scores.masked_fill_(~visible, -torch.inf).logsumexp(3, keepdim=True)
        if sinks is not None:
            totals = totals.logaddexp(sinks.repeat_interleave(num_rows).view_as(totals))
        mixed = scores.sub_(totals).exp_().to(values.dtype) @ values
    return mixed.reshape(num_heads, num_rows, -1).transpose(0, 1)


def _best(merits: Tensor, visible: Tensor, count: int) -> Tensor:
    """What remains visible. Of equal merits the earlier is kept."""
    order = merits.masked_fill(~visible, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return torch.zeros_like(visible).scatter_(1, order[:, :count], True) & visible


def sharpening_gains(sharpening: Sharpening, positions: Tensor) -> Tensor:
    periods = (positions + sharpening.lead) // sharpening.period
    return periods.float().log1p() * sharpening.strength + 1


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return x.float().clamp(-limit, limit).to(dtype)
