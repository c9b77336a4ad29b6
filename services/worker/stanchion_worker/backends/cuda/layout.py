"""A step as one array of int32, so that it reaches the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stanchion_worker.backends.graphs import Bucket
from stanchion_worker.backends.slots import (
    adapters_of,
    group_chunks,
    places_of,
    positions_of,
    slots_of,
    visible_ends,
)
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.plan import Chunk, StepPlan

_ALIGNMENT = 4  # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes
_NO_SLOT = -1
_EMPTY_TILE = [0, 0, 0, 0]
_GROUP_PARTS = 5


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """How the kernels take one group of layers."""

    group: int
    block_size: int
    spec: AttentionSpec
    narrow_tokens: int
    wide_tokens: int

    def live_blocks(self, chunk: Chunk) -> tuple[int, list[int]]:
        """The entries of its table that the chunk reads or writes, after how many stale ones."""
        window = self.spec.window
        first = window.start(chunk.start) // self.block_size if window else 0
        end = -(-(self.spec.cross_length or chunk.start + chunk.num_tokens) // self.block_size)
        return first, chunk.table(self.group)[first:end]


class GroupInputs(NamedTuple):
    """`kernels.attend` describes the tiles."""

    positions: Tensor
    slots: Tensor
    places: Tensor  # [axes, rows]; empty unless its rope has axes
    visible_ends: Tensor  # empty if every token sees up to itself
    narrow_tiles: Tensor
    wide_tiles: Tensor
    tables: Tensor  # of all groups


class StateInputs(NamedTuple):
    """A slot is given as the offset of its blocks in `slots`, or as -1 for none."""

    chunks: Tensor  # [chunks, 2]: first row, number of tokens
    rows: Tensor  # [rows, 3]: tokens before it in its chunk, the chunk's slot, the slot to write
    slots: Tensor


class Inputs(NamedTuple):
    """Views of a layout on the device."""

    token_ids: Tensor
    positions: Tensor
    logit_rows: Tensor
    adapter_slots: Tensor  # empty if no row has an adapter
    states: StateInputs
    groups: list[GroupInputs]


@dataclass(frozen=True)
class Layout:
    words: NDArray[np.int32]
    sizes: list[int]  # of all parts but the tables, which are last so that their length moves none

    def views(self, words: Tensor) -> Inputs:
        """`words` starts with a copy of this layout's."""
        *starts, last = accumulate(map(_aligned, self.sizes), initial=0)
        token_ids, positions, logit_rows, adapter_slots, chunks, rows, *rest = (
            words[start : start + n] for start, n in zip(starts, self.sizes, strict=True)
        )
        groups = [
            GroupInputs._make([positions, *rest[first : first + _GROUP_PARTS], words[last:]])
            for first in range(0, len(rest), _GROUP_PARTS)
        ]
        states = StateInputs(chunks, rows, words[last:])
        return Inputs(token_ids, positions, logit_rows, adapter_slots, states, groups)


def lay_out(plan: StepPlan, tilings: Sequence[Tiling], has_states: bool) -> Layout:
    """A chunk that fits one narrow tile gets it. Longer ones are cut into wide tiles."""
    tables: list[int] = []
    parts = [plan.token_ids, positions_of(plan.chunks), plan.logit_rows]
    parts.append(adapters_of(plan.chunks) if any(x.adapter for x in plan.chunks) else [])
    parts += _states(plan.chunks, tables, 0) if has_states else [[], []]
    for tiling in tilings:
        narrow: list[int] = []
        wide: list[int] = []
        row = 0
        for chunk in plan.chunks:
            tiles = narrow if chunk.num_tokens <= tiling.narrow_tokens else wide
            table = _append_table(tables, tiling, chunk)
            for first in range(0, chunk.num_tokens, tiling.wide_tokens):
                count = min(tiling.wide_tokens, chunk.num_tokens - first)
                tiles += row + first, count, chunk.start + first, table
            row += chunk.num_tokens
        parts += *_by_row(plan, tiling, 0), narrow, wide
    return _packed(parts, tables)


def lay_out_padded(
    plan: StepPlan, tilings: Sequence[Tiling], has_states: bool, bucket: Bucket
) -> Layout:
    """Its sizes depend on the bucket alone: every row is a narrow tile, and yields logits."""
    num_rows = bucket.num_rows
    tables: list[int] = []
    zeros = [0] * (num_spare := num_rows - len(plan.token_ids))
    parts = [plan.token_ids + zeros, positions_of(plan.chunks) + zeros, list(range(num_rows))]
    parts.append(adapters_of(plan.chunks) + zeros if bucket.has_adapters else [])
    parts += _states(plan.chunks, tables, num_rows) if has_states else [[], []]
    for tiling in tilings:
        tiles: list[int] = []
        for chunk in plan.chunks:
            table = _append_table(tables, tiling, chunk)
            for position in range(chunk.start, chunk.start + chunk.num_tokens):
                tiles += len(tiles) // len(_EMPTY_TILE), 1, position, table
        parts += *_by_row(plan, tiling, num_spare), tiles + _EMPTY_TILE * num_spare, []
    return _packed(parts, tables)


def _states(chunks: list[Chunk], tables: list[int], num_rows: int) -> list[list[int]]:
    """Both are padded to `num_rows` entries. A spare row is a chunk of its own."""

    def offset(slot: list[int] | None) -> int:
        if slot is None:
            return _NO_SLOT
        tables.extend(slot)
        return len(tables) - len(slot)

    spans: list[int] = []
    rows: list[int] = []
    row = 0
    for chunk in chunks:
        source = offset(chunk.state)
        targets = {write.end - chunk.start - 1: offset(write.slot) for write in chunk.state_writes}
        spans += row, chunk.num_tokens
        for token in range(chunk.num_tokens):
            rows += token, source, targets.get(token, _NO_SLOT)
        row += chunk.num_tokens
    for spare in range(row, num_rows):
        spans += spare, 1
        rows += 0, _NO_SLOT, _NO_SLOT
    return [spans + [0] * (2 * num_rows - len(spans)), rows]


def _append_table(tables: list[int], tiling: Tiling, chunk: Chunk) -> int:
    """Leaves out the stale entries. Returns where the table would begin with them."""
    num_stale, blocks = tiling.live_blocks(chunk)
    tables += blocks
    return len(tables) - len(blocks) - num_stale


def _by_row(plan: StepPlan, tiling: Tiling, num_spare: int) -> list[list[int]]:
    """A group's slots, places and visible ends, each followed by so many spare rows."""
    spec, num_rows, zeros = tiling.spec, len(plan.token_ids), [0] * num_spare
    if spec.cross_length:
        return [[_NO_SLOT] * (num_rows + num_spare), [], [spec.cross_length] * num_rows + zeros]
    slots = slots_of(group_chunks(plan.chunks, tiling.group), tiling.block_size)
    places = [x for axis in places_of(plan.chunks) for x in axis + zeros] if spec.rope_axes else []
    ends = (
        [x for each in plan.chunks for x in visible_ends(each)] + zeros if spec.sees_ahead else []
    )
    return [slots + [_NO_SLOT] * num_spare, places, ends]


def _packed(parts: list[list[int]], tables: list[int]) -> Layout:
    words: list[int] = []
    for part in (*parts, tables):
        words += part
        words += [0] * (-len(words) % _ALIGNMENT)
    return Layout(np.array(words, np.int32), [len(part) for part in parts])


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
