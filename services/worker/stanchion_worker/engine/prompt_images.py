"""The images in one sequence's prompt: which is needed next, and what they add to a chunk."""

import sys
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stanchion_shared.errors import bad_request
from stanchion_shared.wire.images import ImageSpan, ImageTraits
from stanchion_shared.wire.sequences import SequenceSpec
from stanchion_worker.plan import Chunk, ImageRows

Features = NDArray[np.float32]  # [an image's own tokens, the tower's width]


class PromptImages:
    def __init__(self, spec: SequenceSpec, traits: ImageTraits, max_step_tokens: int) -> None:
        self._spans = spec.images
        bounds = [
            0,
            *(edge for x in self._spans for edge in (x.start, x.end)),
            len(spec.prompt_ids),
        ]
        if any(first > second for first, second in pairwise(bounds)):
            raise bad_request("The images overlap, or lie outside the prompt")
        is_own = np.array(spec.prompt_ids) == traits.token_id
        self._positions = {
            x: x.start + np.flatnonzero(is_own[x.start : x.end]) for x in self._spans
        }
        own = self._positions.values() if traits.is_two_way else ()
        # An image that is cropped has several, with text between.
        self._two_way_runs = [run for positions in own for run in _runs(positions)]
        if any(end - start > max_step_tokens for start, end in self._two_way_runs):
            raise bad_request("An image has more tokens than --max-num-batched-tokens allows")
        self._features: dict[str, Features] = {}
        self.missing: ImageSpan | None = None  # the next that the tower must encode
        self.ready_until = sys.maxsize  # the end of the last image before that one

    @property
    def holds_features(self) -> bool:
        return bool(self._features)

    def look_ahead(self, start: int) -> None:
        """For a sequence that goes on at this position. It lets go of the images before."""
        ahead = [span for span in self._spans if span.end > start]
        digests = {span.digest for span in ahead}
        self._features = {key: rows for key, rows in self._features.items() if key in digests}
        self.missing, self.ready_until = None, sys.maxsize
        for index, span in enumerate(ahead):
            if span.digest not in self._features:
                self.missing, self.ready_until = span, ahead[index - 1].end if index else 0
                return

    def provide(self, features: Features) -> None:
        """Those of the missing image."""
        assert self.missing is not None
        if len(features) != (num_tokens := len(self._positions[self.missing])):
            raise ValueError(f"the tower gave {len(features)} rows for {num_tokens} tokens")
        self._features[self.missing.digest] = features
        self.missing, self.ready_until = None, sys.maxsize

    def chunk_end(self, start: int, end: int, furthest: int) -> int:
        """Near `end`, but before a missing image and not within one whose tokens see each other."""
        end = max(min(end, self.ready_until), start)
        for first, stop in self._two_way_runs:
            if max(first, start) < end < stop:
                return stop if first <= start and stop <= furthest else max(first, start)
        return end

    def describe(self, chunk: Chunk) -> Chunk:
        start, end = chunk.start, chunk.start + chunk.num_tokens
        if runs := tuple(run for run in self._two_way_runs if run[0] < end and start < run[1]):
            chunk = replace(chunk, two_way_runs=runs)
        if any(span.grid and span.start < end for span in self._spans):
            time, height, width = map(list, zip(*self._places(start, end), strict=True))
            chunk = replace(chunk, rope_places=(time, height, width))
        return chunk

    def rows(self, start: int, end: int, first_row: int) -> Iterator[ImageRows]:
        """Of a chunk whose first token is in this row of its step."""
        for span, positions in self._positions.items():
            if span.end <= start or end <= span.start:
                continue
            own = slice(*np.searchsorted(positions, [start, end]))
            if rows := (positions[own] + first_row - start).tolist():
                yield ImageRows(rows, self._features[span.digest][own].tobytes())

    def _places(self, start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """An image takes up as many places as its longer side has tokens."""
        position, num_saved = start, 0
        for span in self._spans:
            if span.grid is None or span.start >= end:
                continue
            yield from ((x - num_saved,) * 3 for x in range(position, span.start))
            corner = span.start - num_saved
            for own in range(max(position, span.start), min(span.end, end)):
                row, column = divmod(own - span.start, span.grid[1])
                yield corner, corner + row, corner + column
            position = max(position, span.end)
            num_saved += span.end - span.start - max(span.grid)
        yield from ((x - num_saved,) * 3 for x in range(position, end))


def _runs(positions: NDArray[np.intp]) -> Iterator[tuple[int, int]]:
    for run in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1):
        if len(run):
            yield int(run[0]), int(run[-1]) + 1
