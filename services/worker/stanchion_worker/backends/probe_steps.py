"""The caches and the steps that the self-check runs its probes on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from stanchion_worker.backends.base import Geometry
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
    )


def _short_window(window: Window, index: int) -> Window:
    return Window(_FIXED_WINDOW * (index + 1), True) if window.is_fixed else Window(_WINDOW + index)


class Steps:
    """A prompt; its next token, beside a sequence that reuses a prefix mid-block; and so on."""

    def __init__(self, layout: PoolLayout, length: int) -> None:
        blocks, self._length, self._block_sizes = count(), length, layout.block_sizes
        self._tables = [
            list(islice(blocks, (length + 1) // x + 1))[::-1] for x in layout.block_sizes
        ]
        self._spares = [next(blocks) for _ in layout.block_sizes]
        self._slots = [list(islice(blocks, layout.blocks_per_state)) for _ in range(4)]
        self.num_blocks = next(blocks)

    def __iter__(self) -> Iterator[StepPlan]:
        length, tables = self._length, self._tables
        tokens = [7 * position % VOCAB_SIZE for position in range(length)]
        snapshot, end, next_end, forked_end = self._slots
        prompt = _chunk(0, length, tables, None, {_NUM_REUSED: snapshot, length: end})
        yield StepPlan(tokens, [prompt], [], [0, length - 1])
        forked, copies = [], []
        for size, table, spare in zip(self._block_sizes, tables, self._spares, strict=True):
            num_shared, num_copied = divmod(_NUM_REUSED, size)
            forked.append([*table[:num_shared], spare])
            copies.append(BlockCopy(table[num_shared], spare, num_copied))
        chunks = [
            _chunk(length, 1, tables, end, {length + 1: next_end}),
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
            chunks = [_chunk(start, size, tables, next_end, {}), lone]
            yield StepPlan(tokens[: size + 1], chunks, [], [0])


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
