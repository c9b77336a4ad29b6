"""Fits groups of layers and recurrent states into blocks of one size, so that they share a pool.

A group that caches less for each token gets more tokens in a block. That costs no hit, since part
of a block can be reused. A sequence's states lie end to end in a few blocks, its slot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

_GOOD_FILL = 0.9
_MAX_GROWTH = 4  # of a block beyond the least possible size, for the sake of filling it


@dataclass(frozen=True)
class PoolLayout:
    block_sizes: tuple[int, ...]  # in tokens, by group
    state_blocks: tuple[int, ...]  # by state: which of the slot's blocks it is in

    @property
    def blocks_per_state(self) -> int:
        return len(set(self.state_blocks))

    @property
    def is_shared(self) -> bool:
        """If so, each storage is given the pool as `[blocks, bytes]`, and stays within a row."""
        return len(self.block_sizes) > 1 or bool(self.state_blocks)


def lay_out(
    token_bytes: Sequence[int], state_bytes: Sequence[Sequence[int]], unit: int
) -> list[PoolLayout]:
    """The smallest blocks that every kind of content fills well. Sizes are multiples of `unit`.

    Each stage has a pool of its own, and so packs only its own states.
    """
    unit_bytes = [unit * each for each in token_bytes]
    least = max(chain(unit_bytes, *state_bytes), default=0)
    candidates = {least} | {
        size
        for step in unit_bytes
        for size in range(least + -least % step, _MAX_GROWTH * least + 1, step)
    }

    def fill(size: int) -> float:
        fills = [1 - size % each / size for each in unit_bytes]
        if num_blocks := max(len(set(_packed(own, size))) for own in state_bytes):
            fills.append(max(map(sum, state_bytes)) / (size * num_blocks))
        return min([*fills, _GOOD_FILL])

    size = max(sorted(candidates), key=fill)
    block_sizes = tuple(size // each * unit for each in unit_bytes)
    return [PoolLayout(block_sizes, _packed(own, size)) for own in state_bytes]


def _packed(state_bytes: Sequence[int], block_bytes: int) -> tuple[int, ...]:
    """Each goes into the first block that has room."""
    rooms, blocks = [block_bytes] * len(state_bytes), []
    for size in state_bytes:
        blocks.append(next(index for index, room in enumerate(rooms) if room >= size))
        rooms[blocks[-1]] -= size
    return tuple(blocks)
