"""The caches and the steps that the self-check runs its probes on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

import torch
from msgspec import structs

from stanchion_worker.backends.base import Backend, Geometry
from stanchion_worker.backends.pool_layout import PoolLayout
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.plan import BlockCopy, Chunk, StateWrite, StepPlan, Window

VOCAB_SIZE = 75
LONG_PROMPT = 270  # more than one span of the native attention
SHORT_PROMPT = 30
_NUM_REUSED = 21
_STEP_TOKENS = 288
# Small enough for the long prompt to feel.
_WINDOW = 100
_FIXED_WINDOW = 128  # like real ones, a whole number of Ascend's pages
_PERIOD = 50
_NUM_PICKED = 60
_SCORE_CAP = 2.0
_CROSS_LENGTH = 300  # it ends inside a page, and beyond the long prompt
_OTHER_STATE = 48  # values, which lie before those under test


def without_cache(geometry: Geometry) -> Geometry:
    return replace(geometry, layers=(), states=(), max_step_tokens=_STEP_TOKENS, agreed_layout=None)


def with_state(geometry: Geometry, size: int) -> Geometry:
    """The state is number 1."""
    layout = PoolLayout((), (0, 0))
    return replace(without_cache(geometry), states=(_OTHER_STATE, size), agreed_layout=layout)


def with_two_layers_a_group(geometry: Geometry) -> Geometry:
    """Its blocks hold as many tokens as the model's, and its pool is shared if that one is."""
    specs = [_shortened(group.layers[0], index) for index, group in enumerate(geometry.groups)]
    states = (_OTHER_STATE,) if geometry.states else ()
    layout = PoolLayout(geometry.layout.block_sizes, (0,) * len(states))
    small = without_cache(geometry)
    return replace(small, layers=(*specs, *specs), states=states, agreed_layout=layout)


def _shortened(spec: AttentionSpec, index: int) -> AttentionSpec:
    """The index keeps apart those that differ in nothing else."""
    return replace(
        spec,
        window=spec.window and _short_window(spec.window, index),
        score_cap=spec.score_cap and _SCORE_CAP + index,
        sharpening=spec.sharpening and replace(spec.sharpening, period=_PERIOD + index),
        indexer=spec.indexer and replace(spec.indexer, num_picked=_NUM_PICKED + index),
        cross_length=spec.cross_length and _CROSS_LENGTH + index,
    )


def _short_window(window: Window, index: int) -> Window:
    return Window(_FIXED_WINDOW * (index + 1), True) if window.is_fixed else Window(_WINDOW + index)


class Steps:
    """A prompt; its next token, beside a sequence that reuses a prefix mid-block; and so on."""

    def __init__(self, geometry: Geometry, length: int) -> None:
        blocks, layout = count(), geometry.layout
        self._length, self._block_sizes, self._layers = length, layout.block_sizes, geometry.layers
        self._specs = list(dict.fromkeys(geometry.layers))
        self._tables = [
            list(islice(blocks, (spec.cross_length or length + 1) // size + 1))[::-1]
            for spec, size in zip(self._specs, layout.block_sizes, strict=True)
        ]
        self._spares = [next(blocks) for _ in layout.block_sizes]
        self._slots = [list(islice(blocks, layout.blocks_per_state)) for _ in range(4)]
        self.num_blocks = next(blocks)

    def store(self, backend: Backend[Any]) -> None:
        """Fills the layers of cross-attention, alike on every backend."""
        generator = torch.Generator().manual_seed(0)
        for layer, spec in enumerate(self._layers):
            if spec.cross_length:
                shape = spec.cross_length, spec.cached_values_per_token
                # Around 1, since a mean of so many values around 0 would magnify any rounding.
                entries = torch.randn(shape, generator=generator) + 1
                backend.store(layer, self._tables[self._specs.index(spec)], entries)

    def __iter__(self) -> Iterator[StepPlan]:
        length, tables = self._length, self._tables
        tokens = [7 * position % VOCAB_SIZE for position in range(length)]
        snapshot, end, next_end, forked_end = self._slots
        prompt = _chunk(0, length, tables, None, {_NUM_REUSED: snapshot, length: end})
        yield StepPlan(tokens, [self._pictured(prompt)], [], [0, length - 1])
        forked, copies = [], []
        groups = zip(self._specs, self._block_sizes, tables, self._spares, strict=True)
        for spec, size, table, spare in groups:
            if spec.cross_length:
                forked.append(table)
                continue
            num_shared, num_copied = divmod(_NUM_REUSED, size)
            forked.append([*table[:num_shared], spare])
            copies.append(BlockCopy(table[num_shared], spare, num_copied))
        chunks = [
            self._pictured(_chunk(length, 1, tables, end, {length + 1: next_end})),
            _chunk(_NUM_REUSED, 5, forked, snapshot, {_NUM_REUSED + 2: forked_end}),
        ]
        yield StepPlan(tokens[:6], chunks, copies, [0, 5])
        # It shows what state that step wrote, and a lone row may have kernels of its own.
        lone = _chunk(_NUM_REUSED + 2, 1, forked, forked_end, {})
        yield StepPlan(tokens[:1], [lone], [], [0])
        if not tables:
            return
        # So may decoding past a window, and a long chunk after a cached prefix. Their results are
        # means of many values and so are small, which the lone row's are not.
        middle = max(length // 2, _NUM_REUSED)  # past the blocks that the two share
        for start, size in ((length + 1, 1), (middle, length - middle)):
            chunks = [self._pictured(_chunk(start, size, tables, next_end, {})), lone]
            yield StepPlan(tokens[: size + 1], chunks, [], [0])

    def _pictured(self, chunk: Chunk) -> Chunk:
        """With what images give it, if a layer heeds that. The last chunk begins inside a run."""
        positions = range(chunk.start, chunk.start + chunk.num_tokens)
        if any(spec.rope_axes for spec in self._specs):
            time, height, width = ([p // 2 + p % n for p in positions] for n in (1, 3, 7))
            chunk = structs.replace(chunk, rope_places=(time, height, width))
        if any(spec.sees_ahead for spec in self._specs):
            runs = (2, 9), (self._length // 2 - 4, self._length - 3)
            own = tuple((start, end) for start, end in runs if end - 1 in positions)
            chunk = structs.replace(chunk, two_way_runs=own)
        return chunk


def _chunk(
    start: int,
    num_tokens: int,
    tables: list[list[int]],
    state: list[int] | None,
    slots: dict[int, list[int]],
) -> Chunk:
    writes = tuple(StateWrite(end, slot) for end, slot in slots.items() if slot)
    first, *further = tables or [[]]
    return Chunk(start, num_tokens, first, tuple(further), state or None, writes)
