"""Paged attention in plain torch: gather each sequence's context, then attend."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.slots import blocks_of, positions_of, slots_of
from stanchion_worker.plan import StepPlan

# Torch may hold all of a call's scores, and the pool is sized from a step with short contexts.
_MAX_SCORES = 2**26


@dataclass(frozen=True)
class _Context:
    rows: slice  # of the step
    blocks: Tensor
    slots: slice  # of those blocks: from the first visible one to the last that is written
    visible: Tensor  # [rows, slots]


class PagedAttention:
    def __init__(
        self, geometry: Geometry, num_blocks: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._spec = spec = geometry.attention
        self._block_size = geometry.block_size
        self._device = device
        num_heads = 1 if spec.latent_size else 2 * spec.num_kv_heads
        # Slots come first, so that a pool that is little used touches few pages.
        shape = num_blocks, self._block_size, spec.num_layers, num_heads, spec.head_size
        self._blocks = torch.empty(shape, dtype=dtype, device=device)
        self._cache = self._blocks.flatten(0, 1)

    def begin(self, plan: StepPlan) -> None:
        """Makes the plan's copies, and works out what all layers share."""
        size = self._block_size
        for copy in plan.copies:
            slots = slice(copy.num_tokens)
            self._blocks[copy.destination, slots] = self._blocks[copy.source, slots]
        self._contexts: list[_Context] = []
        row = 0
        for chunk in plan.chunks:
            end = chunk.start + chunk.num_tokens
            window = self._spec.window or end
            first = max(chunk.start + 1 - window, 0)
            positions = torch.arange(first, end, device=self._device)
            blocks = torch.tensor(blocks_of(chunk, size)[first // size :], device=self._device)
            own, rows = positions[-chunk.num_tokens :, None], slice(row, row + chunk.num_tokens)
            slots = slice(first % size, first % size + end - first)
            visible = (positions <= own) & (positions > own - window)
            self._contexts.append(_Context(rows, blocks, slots, visible))
            row = rows.stop
        self._new_slots = torch.tensor(slots_of(plan.chunks, size), device=self._device)
        table = self._spec.rope_table(torch.tensor(positions_of(plan.chunks), device=self._device))
        self._cos, self._sin = table[:, None].chunk(2, dim=-1)

    def __call__(self, layer: int, x: Tensor, latents: Tensor | None = None) -> Tensor:
        """`x` is queries, keys and values; beside latents, only queries, by head."""
        spec, size = self._spec, self._spec.latent_size
        if latents is None:
            queries, keys, values = x.view(len(x), -1, spec.head_size).split_with_sizes(
                [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
            )
            queries, new = self._rotated(queries), torch.cat([self._rotated(keys), values], dim=1)
        else:
            queries = torch.cat([x[..., :size], self._rotated(x[..., size:]) * spec.rope_gain], 2)
            new = torch.cat([latents[:, None, :size], self._rotated(latents[:, None, size:])], 2)
        self._cache[:, layer][self._new_slots] = saturated(new, self._cache.dtype)
        outputs = []
        for context in self._contexts:
            entries = self._blocks[:, :, layer][context.blocks].flatten(0, 1)[context.slots]
            entries = entries.to(x.dtype)
            # Values as wide as the keys let torch use a kernel that never holds all the scores.
            keys, values = (entries, entries) if size else entries.chunk(2, dim=1)
            outputs.append(self._attend(queries, keys, values, context)[..., :size])
        return torch.cat(outputs).flatten(1)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, context: _Context) -> Tensor:
        """All are [tokens, heads, head_size].

        A group's queries pass as rows of one head, or torch may copy the keys for each of them.
        """
        num_heads, (num_keys, num_kv_heads, _) = queries.shape[1], keys.shape
        group, num_rows = num_heads // num_kv_heads, max(_MAX_SCORES // (num_heads * num_keys), 1)
        own, outputs = queries[context.rows], []
        for first in range(0, len(own), num_rows):
            rows, visible = own[first : first + num_rows], context.visible[first : first + num_rows]
            attended = functional.scaled_dot_product_attention(
                rows.transpose(0, 1).reshape(1, num_kv_heads, group * len(rows), -1),
                keys.transpose(0, 1)[None],
                values.transpose(0, 1)[None],
                attn_mask=visible.repeat(group, 1),
                scale=self._spec.scale,
            )
            outputs.append(attended.reshape(num_heads, len(rows), -1).transpose(0, 1))
        return torch.cat(outputs)

    def _rotated(self, heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, dim=-1)
        halves = [low * self._cos - high * self._sin, high * self._cos + low * self._sin]
        return torch.cat(halves, dim=-1).to(heads.dtype)


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return x.float().clamp(-limit, limit).to(dtype)
