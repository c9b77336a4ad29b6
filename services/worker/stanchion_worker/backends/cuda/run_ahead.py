"""Starts the next decode step before the host has seen this one's tokens.

The tokens are already on the device, and the next step is nearly always the same sequences, one
position on. So that step is queued at once, and runs while the host commits, reports and plans.
If the plan then asks for it, or for some of its rows, the logits are there. If not, it wrote only
the slot after each sequence's end, which holds nothing yet.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from stanchion_worker.backends.cuda.graphs import DecodeGraphs
from stanchion_worker.backends.cuda.layout import Tiling
from stanchion_worker.backends.transfers import upload
from stanchion_worker.plan import Chunk, Draw, StepPlan

# A wrong guess delays the real step by a whole one, so arrivals and drafts pause the guessing.
_MIN_STREAK = 2


@dataclass
class _Guess:
    chunks: list[Chunk]
    logits: Tensor | None = None  # None: only noted, to see whether it would have been right
    token_ids: list[int] = field(default_factory=list)  # empty until they reach the host


class RunAhead:
    def __init__(
        self,
        run: Callable[[StepPlan], Tensor],
        graphs: DecodeGraphs,
        tilings: Sequence[Tiling],
        context_length: int,
    ) -> None:
        self._run = run
        self._graphs = graphs
        self._tilings = tilings
        self._context_length = context_length
        self._chunks: list[Chunk] = []  # of the last step, if it only decoded
        self._guess: _Guess | None = None
        self._streak = 0

    def run(self, plan: StepPlan) -> Tensor:
        guess, self._guess, self._chunks = self._guess, None, []
        decodes = self._graphs.covers(plan) and len(plan.chunks) == len(plan.token_ids)
        rows = self._guessed_rows(guess, plan) if guess and decodes else None
        self._streak = 0 if rows is None else self._streak + 1
        if guess is None or guess.logits is None or rows is None:
            logits = self._run(plan)
        elif rows == list(range(len(guess.chunks))):
            logits = guess.logits
        else:
            logits = guess.logits[upload(np.array(rows), guess.logits.device)]
        if decodes:
            self._chunks = plan.chunks
        return logits

    def start(self, draws: Sequence[Draw], token_ids: Tensor) -> None:
        """`token_ids` are what `draws` yield. They are in the vocabulary even if a draw failed."""
        self._guess = None
        rows = [draw.row for draw in draws if draw.given_token_id is None]
        if len(draws) != len(self._chunks) or rows != list(range(len(draws))):
            return
        chunks = [_successor(chunk) for chunk in self._chunks]
        if any(chunk.start >= self._capacity(chunk) for chunk in chunks):
            return
        plan = StepPlan([0] * len(chunks), chunks, [], rows)
        is_steady = self._streak >= _MIN_STREAK
        self._guess = _Guess(chunks, self._graphs.replay(plan, token_ids) if is_steady else None)

    def learn(self, token_ids: list[int]) -> None:
        """The same tokens as `start` was given, once they are on the host."""
        if self._guess is not None:
            self._guess.token_ids = token_ids

    def forget(self) -> None:
        """Something that a step reads has changed, which its plan does not show."""
        self._guess = None

    def _guessed_rows(self, guess: _Guess, plan: StepPlan) -> list[int] | None:
        """Equal tokens, places, adapters and blocks, with no step between: equal logits."""
        if plan.copies or not guess.token_ids:
            return None
        tables = [self._live_blocks(chunk) for chunk in guess.chunks]
        row_by_ends = {_last_blocks(own): row for row, own in enumerate(tables)}
        rows = []
        for chunk, token_id in zip(plan.chunks, plan.token_ids, strict=True):
            own = self._live_blocks(chunk)
            if (row := row_by_ends.get(_last_blocks(own))) is None:
                return None
            guessed = guess.token_ids[row], _setting(guess.chunks[row]), tables[row]
            if (token_id, _setting(chunk), own) != guessed:
                return None
            rows.append(row)
        return rows

    def _live_blocks(self, chunk: Chunk) -> list[list[int]]:
        return [tiling.live_blocks(chunk)[1] for tiling in self._tilings]

    def _capacity(self, chunk: Chunk) -> int:
        written = (x for x in self._tilings if not x.spec.cross_length)
        return min(
            [self._context_length, *(len(chunk.table(x.group)) * x.block_size for x in written)]
        )


def _successor(chunk: Chunk) -> Chunk:
    """Of a lone token. The tables are copied, since their owner goes on changing them."""
    places = None
    if chunk.rope_places:
        (time,), (height,), (width,) = chunk.rope_places
        places = [time + 1], [height + 1], [width + 1]
    first, *further = map(list, (chunk.block_table, *chunk.further_tables))
    return Chunk(
        chunk.start + 1, 1, first, tuple(further), adapter=chunk.adapter, rope_places=places
    )


def _setting(chunk: Chunk) -> tuple[object, ...]:
    """Of a lone token, which ends any two-way run that it is in."""
    return chunk.start, chunk.adapter, chunk.rope_places


def _last_blocks(tables: list[list[int]]) -> tuple[int, ...]:
    return tuple(table[-1] for table in tables)
