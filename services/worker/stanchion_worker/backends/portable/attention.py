"""Paged attention in plain torch: gather each sequence's context, then attend."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.base import Geometry
from stanchion_worker.models.rope import rope_table
from stanchion_worker.plan import StepPlan

# Torch may hold all of a call's scores, and the pool is sized from a step with short contexts.
_MAX_SCORES = 2**26


@dataclass(frozen=True)
class _Context:
    rows: slice  # of the step
    slots: Tensor  # from the first visible one to the chunk's end; unwritten ones are never read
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
        self._cache = torch.empty(
            (num_blocks * self._block_size, spec.num_layers, num_heads, spec.head_size),
            dtype=dtype,
            device=device,
        )

    def begin(self, plan: StepPlan) -> None:
        """Makes the plan's copies, and works out what all layers share."""
        size = self._block_size
        for copy in plan.copies:
            source = self._cache.narrow(0, copy.source * size, copy.num_tokens)
            self._cache.narrow(0, copy.destination * size, copy.num_tokens).copy_(source)
        self._contexts: list[_Context] = []
        new_positions, new_slots, row = [], [], 0
        for chunk in plan.chunks:
            end = chunk.start + chunk.num_tokens
            window = self._spec.window or end
            positions = torch.arange(max(chunk.start + 1 - window, 0), end, device=self._device)
            blocks = torch.tensor(chunk.block_table, device=self._device)
            slots = blocks[positions // size] * size + positions % size
            own = positions[-chunk.num_tokens :, None]
            visible = (positions <= own) & (positions > own - window)
            self._contexts.append(_Context(slice(row, row + chunk.num_tokens), slots, visible))
            new_positions.append(own[:, 0])
            new_slots.append(slots[-chunk.num_tokens :])
            row += chunk.num_tokens
        if plan.chunks:
            self._new_slots = torch.cat(new_slots)
            table = rope_table(self._spec.rope_frequencies, torch.cat(new_positions))
            self._cos, self._sin = table[:, None].chunk(2, dim=-1)

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        spec, cache = self._spec, self._cache[:, layer]
        queries, keys, values = qkv.view(len(qkv), -1, spec.head_size).split_with_sizes(
            [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1
        )
        queries = self._rotated(queries)
        self._store(cache, torch.cat([self._rotated(keys), values], dim=1))
        outputs = []
        for context in self._contexts:
            keys, values = cache[context.slots].to(qkv.dtype).chunk(2, dim=1)
            outputs.append(self._attend(queries, keys, values, context).flatten(1))
        return torch.cat(outputs)

    def attend_to_latents(self, layer: int, queries: Tensor, latents: Tensor) -> Tensor:
        """Queries are [tokens, heads, head_size], and the result is as wide as a latent."""
        spec, cache, size = self._spec, self._cache[:, layer], self._spec.latent_size
        rotated = self._rotated(queries[..., size:]) * spec.rope_gain
        queries, latents = torch.cat([queries[..., :size], rotated], dim=2), latents[:, None]
        self._store(cache, torch.cat([latents[..., :size], self._rotated(latents[..., size:])], 2))
        outputs = []
        for context in self._contexts:
            keys = cache[context.slots].to(queries.dtype)
            # Values as wide as the keys let torch use a kernel that never holds all the scores.
            outputs.append(self._attend(queries, keys, keys, context)[..., :size])
        return torch.cat(outputs)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, context: _Context) -> Tensor:
        """All are [tokens, heads, head_size].

        A group's queries pass as rows of one head, or torch may copy the keys for each of them.
        """
        num_heads, (num_keys, num_kv_heads, _) = queries.shape[1], keys.shape
        group, num_rows = num_heads // num_kv_heads, max(_MAX_SCORES // (num_heads * num_keys), 1)
        outputs = []
        for rows, visible in zip(
            torch.split(queries[context.rows], num_rows),
            torch.split(context.visible, num_rows),
            strict=True,
        ):
            attended = functional.scaled_dot_product_attention(
                rows.transpose(0, 1).reshape(1, num_kv_heads, group * len(rows), -1),
                keys.transpose(0, 1)[None],
                values.transpose(0, 1)[None],
                attn_mask=visible.repeat(group, 1),
                scale=self._spec.scale,
            )
            outputs.append(attended.reshape(num_heads, len(rows), -1).transpose(0, 1))
        return torch.cat(outputs)

    def _store(self, cache: Tensor, entries: Tensor) -> None:
        limit = torch.finfo(cache.dtype).max
        cache[self._new_slots] = entries.float().clamp(-limit, limit).to(cache.dtype)

    def _rotated(self, heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, dim=-1)
        halves = [low * self._cos - high * self._sin, high * self._cos + low * self._sin]
        return torch.cat(halves, dim=-1).to(heads.dtype)
