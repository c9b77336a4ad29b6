"""Carries recurrent states through a step's chunks, from the slots read to those written."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from stanchion_worker.backends.base import STATE_TYPE, Geometry
from stanchion_worker.backends.shared_pool import Region
from stanchion_worker.plan import Chunk

# From states, [chunks, values], and rows, [chunks, tokens, width], to the same two after them.
Recurrence = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

MAX_BATCH = 32  # chunks; each needs a few copies of its state
_MAX_PIECE = 64  # tokens; a recurrence's work grows with the square of this


@dataclass(frozen=True)
class _Batch:
    """Chunks of one length, which write their states after the same numbers of tokens."""

    rows: Tensor  # [chunks, tokens], of the step
    sources: Tensor | None  # [chunks, blocks]
    targets: dict[int, Tensor]  # the same, by that number


class States:
    def __init__(self, geometry: Geometry, pool: Tensor) -> None:
        self._device = pool.device
        self._sizes = geometry.states
        self._places = []  # by state: which of a slot's blocks holds it, and where
        for state, size in enumerate(geometry.states):
            block, offset = geometry.state_place(state)
            region = Region(pool, offset * STATE_TYPE.itemsize, (1, size), STATE_TYPE)
            self._places.append((block, region))

    def begin(self, chunks: list[Chunk]) -> None:
        alike, row = defaultdict(list), 0
        for chunk in chunks:
            counts = tuple(write.end - chunk.start for write in chunk.state_writes)
            alike[chunk.num_tokens, counts, chunk.state is None].append((row, chunk))
            row += chunk.num_tokens
        self._batches = [
            self._batch(members[first : first + MAX_BATCH])
            for members in alike.values()
            for first in range(0, len(members), MAX_BATCH)
        ]

    def __call__(self, state: int, advance: Recurrence, x: Tensor, width: int) -> Tensor:
        (block, region), output = self._places[state], x.new_empty(len(x), width)
        for batch in self._batches:
            num_chunks, num_tokens = batch.rows.shape
            if batch.sources is None:
                values = x.new_zeros(num_chunks, self._sizes[state], dtype=STATE_TYPE)
            else:
                values = region.read(batch.sources[:, block])
            cuts = sorted({*range(0, num_tokens, _MAX_PIECE), *batch.targets, num_tokens})
            for first, end in pairwise(cuts):
                rows = batch.rows[:, first:end]
                values, results = advance(values, x[rows].to(STATE_TYPE))
                output[rows] = results.to(x.dtype)
                if end in batch.targets:
                    region.write(batch.targets[end][:, block], values)
        return output

    def _batch(self, members: list[tuple[int, Chunk]]) -> _Batch:
        def indices(lists: object) -> Tensor:
            return torch.tensor(lists, device=self._device)

        chunks = [chunk for _, chunk in members]
        return _Batch(
            indices([range(row, row + chunk.num_tokens) for row, chunk in members]),
            None if chunks[0].state is None else indices([chunk.state for chunk in chunks]),
            {
                write.end - chunks[0].start: indices([x.state_writes[index].slot for x in chunks])
                for index, write in enumerate(chunks[0].state_writes)
            },
        )
