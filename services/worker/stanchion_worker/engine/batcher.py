"""Decides which tokens each step computes. It knows nothing of models, clocks or the bus.

Interactive sequences are planned as if there were no others. Background ones get what is left.
"""

import sys
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from stanchion_worker.cache.kv_cache import KVCache
from stanchion_worker.engine.preemption import Lane, Occupancy
from stanchion_worker.engine.sequence import Sequence
from stanchion_worker.engine.step_budget import Allowance, StepBudget
from stanchion_worker.plan import StepPlan
from stanchion_worker.runner import RunnerTraits

_MAX_LOOKAHEAD = 32  # waiting sequences considered in one step
_MATCHED_TOKENS_PER_STEP = 2048  # of each, on average, while a long prompt keeps them waiting
_MAX_PROMPT_LOGIT_ROWS = 128  # each is as wide as the vocabulary


@dataclass(frozen=True, slots=True)
class ScheduledChunk:
    """One sequence's part of a step."""

    sequence: Sequence
    end: int  # the position after its last token, drafts included
    rows: range  # into the plan's logit rows: those of its last tokens


@dataclass(slots=True)
class Step:
    allowance: Allowance
    decodes: bool = True  # whether it takes sequences that lack a single token
    prefills: bool = True  # whether it takes those that lack more
    plan: StepPlan = field(default_factory=lambda: StepPlan([], [], [], []))
    scheduled: list[ScheduledChunk] = field(default_factory=list)


class Batcher:
    def __init__(
        self, cache: KVCache, occupancy: Occupancy, budget: StepBudget, traits: RunnerTraits
    ) -> None:
        self._cache = cache
        self._occupancy = occupancy
        self._budget = budget
        self._traits = traits
        self._is_prompts_turn = self._is_suspects_turn = False
        self._too_large: Sequence | None = None  # its next image did not fit beside the others
        self.running = occupancy.running

    def schedule(self) -> Step | None:
        interactive, background = self._occupancy.interactive, self._occupancy.background
        if suspect := interactive.suspect():
            return self._schedule_alone(suspect, Step(self._budget.open([])))
        if suspect := background.suspect():
            return self._take_turns_with(suspect)
        if self._too_large and (step := self._schedule_image(self._too_large)):
            return step
        return self._schedule(interactive, then=background) or self._schedule(background)

    def retry_smaller(self, step: Step) -> bool:
        """Takes back a step that failed, and halves those to come. False if none can be smaller."""
        num_tokens, least = len(step.plan.token_ids), self._traits.min_step_tokens
        first = step.plan.chunks[0]
        is_one_run = any(end - max(x, first.start) == num_tokens for x, end in first.two_way_runs)
        if num_tokens <= least or is_one_run:
            return False
        self._budget.token_limit = max(num_tokens // 2, least)
        # A copy may not have been made, and its source may be gone by now.
        for sequence, allocation in reversed(list(self.running.items())):
            if allocation.awaits_copy:
                self._occupancy.requeue(sequence)
        return True

    def _schedule(self, lane: Lane, then: Lane | None = None) -> Step | None:
        for sequence in [s for s in lane.running if not s.sits_out]:
            self._occupancy.make_room(sequence)
        decoding = _decoding(lane)[: self._budget.token_limit]
        room = self._budget.token_limit - len(decoding)
        if self._traits.takes_mixed_steps and room >= self._traits.min_step_tokens:
            return self._fill(lane, then, decoding, decodes=True, prefills=True)
        for _ in range(2):
            self._is_prompts_turn = prefills = not self._is_prompts_turn
            if step := self._fill(lane, then, decoding, decodes=not prefills, prefills=prefills):
                return step
        return None

    def _fill(
        self,
        lane: Lane,
        then: Lane | None,
        decoding: list[Sequence],
        *,
        decodes: bool,
        prefills: bool,
    ) -> Step | None:
        if decoding and not decodes:
            step = Step(self._budget.open_between_decodes(), decodes, prefills)
        else:
            starts = [sequence.num_computed_tokens for sequence in decoding]
            step = Step(self._budget.open(starts), decodes, prefills)
            for sequence in decoding:
                self._decode(step, sequence)
        self._add_prompts(step, lane)
        if then and (then.running or then.waiting) and (step.scheduled or decoding):
            self._top_up(step, then)
        return step if step.scheduled else None

    def _top_up(self, step: Step, lane: Lane) -> None:
        """The oldest get what is left of the step. The others keep their blocks and pause."""
        self._budget.keep_short(step.allowance)
        for sequence in _decoding(lane) if step.decodes else ():
            if step.allowance.is_spent:
                return
            if self._occupancy.make_room(sequence):
                step.allowance.spend(sequence.num_computed_tokens, 1)
                self._decode(step, sequence)
        self._add_prompts(step, lane)

    def _add_prompts(self, step: Step, lane: Lane) -> None:
        prefilling = [s for s in lane.running if s.num_pending_tokens > 1 and not s.sits_out]
        if prefilling:
            self._admit(step, lane, only_short=True)
        for sequence in prefilling:
            self._prefill(step, sequence)
        self._admit(step, lane, only_short=False)

    def _take_turns_with(self, suspect: Sequence) -> Step | None:
        """A background suspect has every other step, and no other background work runs."""
        interactive = self._occupancy.interactive
        self._is_suspects_turn = not self._is_suspects_turn
        if not self._is_suspects_turn and (step := self._schedule(interactive)):
            return step
        step = Step(self._budget.open([]))
        if interactive.running:
            self._budget.keep_short(step.allowance)
        return self._schedule_alone(suspect, step) or self._schedule(interactive)

    def _schedule_alone(self, sequence: Sequence, step: Step) -> Step | None:
        """None if it needs an encoder first, or is in the background and others need its room."""
        occupancy = self._occupancy
        while sequence not in self.running:
            hit = occupancy.match(sequence)
            if not self._chunk_length(step, sequence, hit.num_cached_tokens):
                return None
            if occupancy.start(sequence, hit, step.plan.copies):
                break
            if not occupancy.preempt(sequence):
                return None
        while not self._cache.grow(self.running[sequence], len(sequence.token_ids)):
            if not occupancy.preempt(sequence, spares_needy=True):
                return None
        self._prefill(step, sequence)
        return step if step.scheduled else None

    def _schedule_image(self, sequence: Sequence) -> Step | None:
        """A step of its own, for an image that must be computed whole."""
        self._too_large, occupancy, step = None, self._occupancy, Step(self._budget.open([]))
        if sequence.sits_out:  # started without a chunk, it would never get its hit's copy
            return None
        self._budget.keep_short(step.allowance)
        if sequence in occupancy.interactive.waiting or sequence in occupancy.background.waiting:
            hit = occupancy.match(sequence)
            if self._chunk_length(step, sequence, hit.num_cached_tokens):
                occupancy.start(sequence, hit, step.plan.copies)
        if sequence in self.running:
            self._prefill(step, sequence)
        return step if step.scheduled else None

    def _admit(self, step: Step, lane: Lane, *, only_short: bool) -> None:
        """Short prompts may pass a long one in progress, but leave it half of the step."""
        if not lane.waiting:
            return
        half = max(step.allowance.affordable(0) // 2, self._traits.min_step_tokens)
        reserve = half if only_short and step.prefills else 0
        for sequence in list(islice(self._occupancy.candidates(lane), _MAX_LOOKAHEAD)):
            room = step.allowance.affordable(0) - reserve
            if min(room, self._spare_logit_rows(step)) <= 0 or not self._occupancy.may_start(lane):
                return
            if self._occupancy.lacks_slot(sequence):  # the last has just been taken
                continue
            if only_short and sequence.num_turns_to_skip:
                sequence.num_turns_to_skip -= 1
                continue
            hit = self._occupancy.match(sequence)
            sequence.num_turns_to_skip = hit.parting // _MATCHED_TOKENS_PER_STEP
            if only_short and len(sequence.token_ids) - hit.num_cached_tokens > room:
                continue
            if self._is_being_computed(sequence, lane, hit.num_cached_tokens):
                continue
            if not self._chunk_length(step, sequence, hit.num_cached_tokens):
                continue
            if not self._occupancy.start(sequence, hit, step.plan.copies):
                return
            self._prefill(step, sequence)

    def _is_being_computed(self, sequence: Sequence, lane: Lane, index: int) -> bool:
        """Whether waiting for another prompt in progress would lengthen this one's hit."""
        if not self._cache.reuses_prefixes or index >= sequence.first_logit_index:
            return False
        # An interactive prompt never waits for a background one, which may be paused.
        others = self.running if sequence.attempt.is_background else lane.running
        for other in others:
            is_alike = not other.sits_out and sequence.agrees_at(index, other)
            if is_alike and (end := sequence.num_reusable(other)) > index:
                other.return_points.chosen.add(end)
                return True
        return False

    def _decode(self, step: Step, sequence: Sequence) -> None:
        """A draft is never worth a preemption."""
        start = sequence.num_computed_tokens
        draft_ids = sequence.draft_ids[
            : min(step.allowance.num_tokens, self._spare_logit_rows(step))
        ]
        if draft_ids and self._cache.grow(self.running[sequence], start + 1 + len(draft_ids)):
            step.allowance.spend(start + 1, len(draft_ids))
        else:
            draft_ids = []
            # The next token's block comes a step early if it can, so that a backend may run ahead.
            self._cache.grow(self.running[sequence], start + 2)
        self._add_chunk(step, sequence, [sequence.token_ids[start], *draft_ids])

    def _prefill(self, step: Step, sequence: Sequence) -> None:
        start = sequence.num_computed_tokens
        count = 0 if sequence.sits_out else self._chunk_length(step, sequence, start)
        if count and self._cache.grow(self.running[sequence], start + count):
            step.allowance.spend(start, count)
            self._add_chunk(step, sequence, sequence.token_ids[start : start + count])

    def _chunk_length(self, step: Step, sequence: Sequence, start: int) -> int:
        """How many tokens from `start` the step has room for, ending where the backend resumes."""
        num_pending = len(sequence.token_ids) - start
        count = min(num_pending, step.allowance.affordable(start))
        if sequence.prompt_logprobs is not None:
            count = min(count, _MAX_PROMPT_LOGIT_ROWS, 1 + self._spare_logit_rows(step))
        if count <= 0 or not (step.decodes if num_pending == 1 else step.prefills):
            return 0
        if count < num_pending:
            # The shortest chunk may cost more than is left: only the number of tokens is a limit.
            aligned = count - count % self._traits.resume_alignment
            count = min(max(aligned, self._traits.min_step_tokens), num_pending)
        if count > step.allowance.num_tokens:
            return 0
        if images := sequence.images:
            images.look_ahead(start)
            # An image that must be whole may have an empty step, whatever the limit has sunk to.
            room = step.allowance.num_tokens if step.scheduled else self._budget.max_tokens
            count = images.chunk_end(start, start + count, start + room) - start
            if not count and images.ready_until > start:
                self._too_large = self._too_large or sequence
        return count

    def _spare_logit_rows(self, step: Step) -> int:
        """Beyond one for each running sequence that is not in the step yet."""
        if (limit := self._traits.max_logit_rows) is None:
            return sys.maxsize
        return max(limit - len(step.plan.logit_rows) - len(self.running) + len(step.scheduled), 0)

    def _add_chunk(self, step: Step, sequence: Sequence, token_ids: list[int]) -> None:
        plan, start = step.plan, sequence.num_computed_tokens
        first_row, offset = len(plan.logit_rows), len(plan.token_ids) - start
        end = start + len(token_ids)
        chunk = self.running[sequence].chunk(start, end, len(sequence.token_ids))
        if sequence.adapter:
            chunk = replace(chunk, adapter=sequence.adapter_slot)
        if images := sequence.images:
            chunk = images.describe(chunk)
            plan.images.extend(images.rows(start, end, len(plan.token_ids)))
        plan.token_ids.extend(token_ids)
        plan.chunks.append(chunk)
        plan.logit_rows.extend(range(offset + max(start, sequence.first_logit_index), offset + end))
        step.scheduled.append(ScheduledChunk(sequence, end, range(first_row, len(plan.logit_rows))))


def _decoding(lane: Lane) -> list[Sequence]:
    return [s for s in lane.running if s.num_pending_tokens == 1 and not s.sits_out]
