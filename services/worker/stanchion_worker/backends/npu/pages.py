"""A step's chunks as torch-npu's attention takes them: by pages of 128 tokens, with host lists.

The operation validates little of what it is given, so its documented limits are kept here.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion_worker.backends import graphs
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.npu.input_buffer import InputBuffer
from stanchion_worker.backends.transfers import upload
from stanchion_worker.plan import Chunk

PAGE_SIZE = 128
SPARE_BLOCKS = -(-graphs.MAX_ROWS // PAGE_SIZE)  # end the pool, for the rows that pad a graph
MAX_LONE_CONTEXT = 262_144  # that the documents allow a step of lone tokens
NO_MASK, CAUSAL, BAND = 0, 3, 4  # values of `sparse_mode`; the last query meets the last key

_MAX_SPANS = 4096
_MASK_SIZE = 2048  # whatever the sequences' lengths


class Span(NamedTuple):
    """Consecutive rows that are the last tokens of one list of pages."""

    num_rows: int
    length: int  # in tokens, from the start of the first page
    pages: list[int]


@dataclass(frozen=True)
class Call:
    rows: slice  # of the step
    query_ends: list[int]  # cumulative, by span
    lengths: list[int]
    table: Tensor  # [spans, pages]


class Paging:
    """Of one group of layers."""

    def __init__(
        self, geometry: Geometry, num_blocks: int, stride: int, num_pages: int, device: torch.device
    ) -> None:
        """Block `b` begins at page `b * stride`, in tensors of `num_pages`."""
        self._window, self._cross_length = (
            geometry.attention.window,
            geometry.attention.cross_length,
        )
        self._per_block = geometry.block_size // PAGE_SIZE
        self._stride = stride
        self._spare_blocks = list(range(num_blocks, num_blocks + SPARE_BLOCKS))
        self.capacity = num_pages  # that a call may list; a shared one may count for each span
        self.device = device
        most_written = self._cross_length or geometry.max_step_tokens
        self._slots = InputBuffer((most_written,), torch.int32, device)
        longest = self._cross_length or min(geometry.context_length, MAX_LONE_CONTEXT)
        shape = graphs.MAX_ROWS, count_pages(longest)
        self._graph_table = torch.zeros(shape, dtype=torch.int32, device=device)

    def pages(self, chunk: Chunk, first: int, end: int) -> list[int]:
        """Those that hold these positions."""
        numbers = range(first // PAGE_SIZE, count_pages(end))
        if self._stride == 1:
            return chunk.block_table[numbers.start : numbers.stop]
        places = (divmod(number, self._per_block) for number in numbers)
        return [chunk.block_table[index] * self._stride + page for index, page in places]

    def pages_of_block(self, block: int) -> range:
        return range(block * self._stride, block * self._stride + self._per_block)

    def padded(self, chunks: list[Chunk], num_rows: int) -> list[Chunk]:
        return [*chunks, Chunk(0, num_rows - sum(x.num_tokens for x in chunks), self._spare_blocks)]

    def slots(self, chunks: list[Chunk]) -> Tensor:
        slots: list[int] = []
        for chunk in chunks:
            start, end = chunk.start, chunk.start + chunk.num_tokens
            pages, first = self.pages(chunk, start, end), start // PAGE_SIZE
            for position in range(start, end):
                slots.append(
                    pages[position // PAGE_SIZE - first] * PAGE_SIZE + position % PAGE_SIZE
                )
        return self._slots.load(torch.tensor(slots, dtype=torch.int32))

    def spans(self, chunks: Iterable[Chunk], max_rows: int) -> Iterator[Span]:
        """Pages that a window has left are not listed: they may hold any bytes."""
        window = self._window
        for chunk in chunks:
            if length := self._cross_length:  # a lone row counts as the last token, and sees all
                yield from [Span(1, length, self.pages(chunk, 0, length))] * chunk.num_tokens
                continue
            end = chunk.start + chunk.num_tokens
            cuts = {*range(chunk.start, end, max_rows), end}
            if window and window.is_fixed:
                cuts.update(range(window.start(chunk.start) + window.size, end, window.size))
            for start, stop in pairwise(sorted(cuts)):
                first = window.start(start) // PAGE_SIZE * PAGE_SIZE if window else 0
                yield Span(stop - start, stop - first, self.pages(chunk, first, stop))

    def calls(self, spans: Iterable[Span], first_row: int = 0) -> Iterator[Call]:
        """One, unless the spans list more pages than there are."""
        for group in self._within_limits(spans):
            ends = list(accumulate(span.num_rows for span in group))
            rows = slice(first_row, first_row := first_row + ends[-1])
            yield Call(rows, ends, [x.length for x in group], upload(_table(group), self.device))

    def graph_call(self, chunks: list[Chunk], num_rows: int) -> Call:
        """Every row is a span, so that only the lengths and the table's values ever differ."""
        spans = list(self.spans(chunks, 1))
        spans += [Span(1, 1, [self._spare_blocks[0] * self._stride])] * (num_rows - len(spans))
        listed, table = _table(spans), self._graph_table[:num_rows]
        table[:, : listed.shape[1]].copy_(upload(listed, self.device))
        ends = list(range(1, num_rows + 1))
        return Call(slice(num_rows), ends, [span.length for span in spans], table)

    def _within_limits(self, spans: Iterable[Span]) -> Iterator[list[Span]]:
        group: list[Span] = []
        num_listed = 0
        for span in spans:
            num_listed += len(span.pages)
            if group and (num_listed > self.capacity or len(group) == _MAX_SPANS):
                yield group
                group, num_listed = [], len(span.pages)
            group.append(span)
        if group:
            yield group


def count_pages(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


@cache
def causal_mask(device: torch.device) -> Tensor:
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8).triu(1).to(device)


def _table(spans: list[Span]) -> NDArray[np.int32]:
    table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
    for row, span in zip(table, spans, strict=True):
        row[: len(span.pages)] = span.pages
    return table
