"""A step as one array of int32, so that it reaches the device in one copy."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stanchion_worker.backends.slots import blocks_of, positions_of, slots_of
from stanchion_worker.plan import StepPlan

_ALIGNMENT = 4  # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes
_NO_SLOT = -1
_EMPTY_TILE = [0, 0, 0, 0]


class Inputs(NamedTuple):
    """Views of a layout on the device. `kernels.attend` describes the tiles."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    narrow_tiles: Tensor
    wide_tiles: Tensor
    tables: Tensor  # last, so that nothing moves when its length changes


@dataclass(frozen=True)
class Layout:
    words: NDArray[np.int32]
    sizes: list[int]  # of all the `Inputs` but the last

    def views(self, words: Tensor) -> Inputs:
        """`words` starts with a copy of this layout's."""
        *starts, last = accumulate(map(_aligned, self.sizes), initial=0)
        parts = [words[start : start + n] for start, n in zip(starts, self.sizes, strict=True)]
        return Inputs._make([*parts, words[last:]])


def lay_out(plan: StepPlan, block_size: int, narrow_tokens: int, wide_tokens: int) -> Layout:
    """A chunk that fits one narrow tile gets it. Longer ones are cut into wide tiles."""
    positions, slots = positions_of(plan.chunks), slots_of(plan.chunks, block_size)
    tables: list[int] = []
    narrow: list[int] = []
    wide: list[int] = []
    row = 0
    for chunk in plan.chunks:
        tiles = narrow if chunk.num_tokens <= narrow_tokens else wide
        for first in range(0, chunk.num_tokens, wide_tokens):
            count = min(wide_tokens, chunk.num_tokens - first)
            tiles += row + first, count, chunk.start + first, len(tables)
        tables += blocks_of(chunk, block_size)
        row += chunk.num_tokens
    return _packed(plan.token_ids, positions, slots, plan.logit_rows, narrow, wide, tables)


def lay_out_padded(plan: StepPlan, block_size: int, num_rows: int) -> Layout:
    """Its sizes depend on `num_rows` alone: every row is a narrow tile, and yields logits."""
    positions, slots = positions_of(plan.chunks), slots_of(plan.chunks, block_size)
    tables: list[int] = []
    tiles: list[int] = []
    for chunk in plan.chunks:
        for position in range(chunk.start, chunk.start + chunk.num_tokens):
            tiles += len(tiles) // len(_EMPTY_TILE), 1, position, len(tables)
        tables += blocks_of(chunk, block_size)
    num_spare = num_rows - len(positions)
    return _packed(
        plan.token_ids + [0] * num_spare,
        positions + [0] * num_spare,
        slots + [_NO_SLOT] * num_spare,
        list(range(num_rows)),
        tiles + _EMPTY_TILE * num_spare,
        [],
        tables,
    )


def _packed(*parts: list[int]) -> Layout:
    words: list[int] = []
    for part in parts:
        words += part
        words += [0] * (-len(words) % _ALIGNMENT)
    return Layout(np.array(words, np.int32), [len(part) for part in parts[:-1]])


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
