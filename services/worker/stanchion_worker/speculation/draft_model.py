"""Guesses with a smaller model, which has a runner and a KV cache of its own."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from stanchion_shared.prefixes import common_length
from stanchion_worker.cache.assembly import build_cache, pool_limit
from stanchion_worker.cache.hash_journal import HashJournal
from stanchion_worker.cache.kv_cache import Allocation
from stanchion_worker.cache.return_points import ReturnPoints
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.runner import DeviceError, Runner
from stanchion_worker.speculation.proposer import Drafted, Proposer, Question

log = logging.getLogger(__name__)

_FEW_TOKENS = 16  # so many are read on the way to a guess


@dataclass(slots=True)
class _Place:
    """How far the model has come in one sequence."""

    allocation: Allocation
    num_committed: int
    # Guesses that follow, and are in the cache. Never with a recurrent state, which stays at
    # `num_committed`: each round then runs the whole draft again.
    written_ids: list[int] = field(default_factory=list)


class DraftModel(Proposer):
    def __init__(
        self, runner: Runner, target_vocab_size: int, max_step_tokens: int, caches: bool = True
    ) -> None:
        self._runner = runner
        self._vocab_size = runner.traits.vocab_size
        self._is_alike = self._vocab_size == target_vocab_size
        self._max_step_tokens = max_step_tokens
        self._journal = HashJournal()
        self._cache = build_cache(runner.traits, max_step_tokens, self._journal, caches)
        self._places: dict[Drafted, _Place] = {}
        self.max_sequence_tokens = pool_limit(runner.traits, max_step_tokens)

    def num_unread(self, sequence: Drafted) -> int | None:
        if len(sequence.token_ids) > self.max_sequence_tokens:
            self.forget(sequence)
            return None
        place = self._places.get(sequence)
        start = place.num_committed if place else self._match(sequence).num_cached_tokens
        num_pending = len(sequence.token_ids) - start
        return 0 if num_pending <= min(_FEW_TOKENS, self._max_step_tokens) else num_pending - 1

    def read(self, sequence: Drafted, num_tokens: int) -> int:
        plan = StepPlan([], [], [], [])
        with self._giving_up_on([sequence]):
            if (place := self._open(sequence, plan)) is None:
                return 0
            start = place.num_committed
            end = min(start + min(num_tokens, self._max_step_tokens), len(sequence.token_ids) - 1)
            if end <= start or not self._grow(place, end):
                self.forget(sequence)
                return 0
            self._add_chunk(plan, place, start, sequence.token_ids[start:end])
            self._runner.forward(plan)
            self._commit(place, sequence, end)
            return end - start
        return 0

    def guess(self, questions: Sequence[Question]) -> Sequence[Sample | DrawFailure | None]:
        plan = StepPlan([], [], [], [])
        answers: dict[Drafted, Sample | DrawFailure] = {}
        with self._giving_up_on([question.sequence for question in questions]):
            if asked := [question for question in questions if self._add_question(plan, question)]:
                self._runner.forward(plan)
                draws = [self._fitted(question.draw, row) for row, question in enumerate(asked)]
                for question, answer in zip(asked, self._runner.sample(draws), strict=True):
                    answers[question.sequence] = answer
                    self._note_written(question)
        return [answers.get(question.sequence) for question in questions]

    def forget(self, sequence: Drafted) -> None:
        if place := self._places.pop(sequence, None):
            self._cache.release(place.allocation)
            self._journal.take_changes()  # nobody routes by this cache

    def _match(self, sequence: Drafted) -> Allocation:
        theirs, token_ids = sequence.return_points, sequence.token_ids
        points = ReturnPoints(set(theirs.chosen), set(theirs.minor), theirs.keeps_end)
        return self._cache.match(sequence.prefix_key, token_ids, len(token_ids) - 1, points)

    def _open(self, sequence: Drafted, plan: StepPlan) -> _Place | None:
        """The plan gets the copies that a new place needs. Run it, or forget the sequence."""
        if sequence not in self._places:
            hit = self._match(sequence)
            copies = self._cache.reserve(hit, len(sequence.token_ids), num_spare=len(self._places))
            if copies is None:
                return None
            plan.copies.extend(copies)
            self._places[sequence] = _Place(hit, hit.num_cached_tokens)
        return self._places[sequence]

    def _add_question(self, plan: StepPlan, question: Question) -> bool:
        sequence, num_copies = question.sequence, len(plan.copies)
        end = len(sequence.token_ids) + len(question.draft_ids)
        if end > self.max_sequence_tokens or (place := self._open(sequence, plan)) is None:
            return False
        token_ids = sequence.token_ids[place.num_committed :] + question.draft_ids
        del token_ids[: common_length(place.written_ids, token_ids, len(token_ids) - 1)]
        fits = 0 < len(token_ids) <= self._max_step_tokens - len(plan.token_ids)
        if not (fits and self._grow(place, end)):
            del plan.copies[num_copies:]
            self.forget(sequence)  # its blocks may let another go on
            return False
        self._add_chunk(plan, place, end - len(token_ids), token_ids)
        plan.logit_rows.append(len(plan.token_ids) - 1)
        return True

    def _grow(self, place: _Place, end: int) -> bool:
        """With a window, room is made for no more than one step's tokens."""
        return self._cache.grow(place.allocation, end) and place.allocation.capacity >= end

    def _add_chunk(self, plan: StepPlan, place: _Place, start: int, token_ids: list[int]) -> None:
        end = start + len(token_ids)
        # Any token can stand in for one that only the target has.
        plan.token_ids.extend(x if x < self._vocab_size else 0 for x in token_ids)
        # No commit stops short of a chunk's end, so no state is needed there.
        plan.chunks.append(place.allocation.chunk(start, end, num_known_tokens=end + 1))

    def _note_written(self, question: Question) -> None:
        sequence, place = question.sequence, self._places[question.sequence]
        if not question.draft_ids:
            self._commit(place, sequence, len(sequence.token_ids))
        elif place.allocation.state is None:
            place.written_ids = sequence.token_ids[place.num_committed :] + question.draft_ids

    def _commit(self, place: _Place, sequence: Drafted, end: int) -> None:
        place.num_committed = self._cache.commit(place.allocation, sequence.token_ids, end)
        place.written_ids = []

    def _fitted(self, draw: Draw, row: int) -> Draw:
        """For logits that are padded to another width than the target's."""
        if self._is_alike:
            return replace(draw, row=row)
        size, mask = self._vocab_size, draw.mask
        if mask is not None:
            num_words = -(-size // 32)
            mask = np.pad(mask[:num_words], (0, max(num_words - len(mask), 0)))
        bias = {token: x for token, x in draw.sampling.logit_bias.items() if token < size}
        return replace(
            draw,
            row=row,
            sampling=msgspec.structs.replace(draw.sampling, logit_bias=bias),
            mask=mask,
            prompt_ids={token for token in draw.prompt_ids if token < size},
            output_counts={token: n for token, n in draw.output_counts.items() if token < size},
        )

    @contextmanager
    def _giving_up_on(self, sequences: list[Drafted]) -> Iterator[None]:
        """After a failure their places are in doubt. What they had committed stays cached."""
        try:
            yield
        except Exception as error:
            for sequence in sequences:
                self.forget(sequence)
            if not isinstance(error, DeviceError):
                raise
            # If the device is lost to the target too, its next step will say so.
            log.exception("The draft model cannot go on, and guesses no more")
            self.max_sequence_tokens = 0
