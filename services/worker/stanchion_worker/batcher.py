"""Decides which tokens each step computes. It knows nothing of models, clocks or the bus."""

from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from stanchion_worker.block_pool import BlockPool, BlockTable, Hit
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.runner import RunnerTraits
from stanchion_worker.sequence import Sequence
from stanchion_worker.step_budget import Allowance, StepBudget

_MAX_LOOKAHEAD = 32  # waiting sequences considered in one step
_MAX_PROMPT_LOGIT_ROWS = 128  # each is as wide as the vocabulary


@dataclass(frozen=True, slots=True)
class Share:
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
    shares: list[Share] = field(default_factory=list)


class Batcher:
    def __init__(
        self, pool: BlockPool, budget: StepBudget, max_num_running: int, traits: RunnerTraits
    ) -> None:
        self._pool = pool
        self._budget = budget
        self._traits = traits
        self._is_prompts_turn = False
        self._max_num_running = min(max_num_running, budget.max_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, BlockTable] = {}  # oldest first
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        # A resumed one goes first: a client is in the middle of reading it.
        self._enqueue(sequence, goes_first=sequence.position > 0)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._pool.release(self.running.pop(sequence))
        else:
            self.waiting.remove(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Takes a running sequence's blocks away. What stays cached need not be computed again."""
        self.remove(sequence)
        sequence.num_computed_tokens = 0
        sequence.draft_ids = []
        self._enqueue(sequence, goes_first=True)

    def advance(self, sequence: Sequence, num_computed_tokens: int) -> None:
        sequence.num_computed_tokens = num_computed_tokens
        self._pool.publish(self.running[sequence], sequence.token_ids, num_computed_tokens)

    def schedule(self) -> Step | None:
        for sequence in (*self.running, *self.waiting):
            if sequence.is_suspect and not sequence.sits_out:
                return self._schedule_alone(sequence)

        decoding = self._make_room_to_decode()[: self._budget.token_limit]
        room = self._budget.token_limit - len(decoding)
        if self._traits.takes_mixed_steps and room >= self._traits.min_step_tokens:
            return self._fill(decoding, decodes=True, prefills=True)
        for _ in range(2):
            self._is_prompts_turn = prefills = not self._is_prompts_turn
            if step := self._fill(decoding, decodes=not prefills, prefills=prefills):
                return step
        return None

    def retry_smaller(self, step: Step) -> bool:
        """Takes back a step that failed, and halves those to come. False if none can be smaller."""
        num_tokens, least = len(step.plan.token_ids), self._traits.min_step_tokens
        if num_tokens <= least:
            return False
        self._budget.token_limit = max(num_tokens // 2, least)
        # A copy may not have been made, and its source may be gone by now.
        destinations = {copy.destination for copy in step.plan.copies}
        for sequence, table in reversed(list(self.running.items())):
            if not destinations.isdisjoint(table.ids):
                self.requeue(sequence)
        return True

    def _enqueue(self, sequence: Sequence, *, goes_first: bool) -> None:
        """First or last among its own kind. Background sequences wait behind all the others."""
        search = bisect_left if goes_first else bisect_right
        kind = sequence.attempt.is_background
        index = search(self.waiting, kind, key=lambda other: other.attempt.is_background)
        self.waiting.insert(index, sequence)

    def _fill(self, decoding: list[Sequence], *, decodes: bool, prefills: bool) -> Step | None:
        if decoding and not decodes:
            step = Step(self._budget.open_between_decodes(), decodes, prefills)
        else:
            starts = [sequence.num_computed_tokens for sequence in decoding]
            step = Step(self._budget.open(starts), decodes, prefills)
            for sequence in decoding:
                self._decode(step, sequence)

        prefilling = [s for s in self.running if s.num_pending_tokens > 1 and not s.sits_out]
        if prefilling:
            self._admit(step, only_short=True)
        for sequence in prefilling:
            self._prefill(step, sequence)
        self._admit(step, only_short=False)
        return step if step.shares else None

    def _schedule_alone(self, sequence: Sequence) -> Step:
        step = Step(self._budget.open([]))
        while sequence not in self.running:
            is_full = len(self.running) >= self._max_num_running
            if is_full or not self._start(step, sequence, self._match(sequence)):
                self._preempt_youngest()
        while not self._pool.grow(self.running[sequence], len(sequence.token_ids)):
            self._preempt_youngest(but=sequence)
        self._prefill(step, sequence)
        return step

    def _make_room_to_decode(self) -> list[Sequence]:
        decoding = []
        for sequence, table in list(self.running.items()):
            if sequence.num_pending_tokens != 1 or sequence.sits_out:
                continue
            while sequence in self.running and not self._pool.grow(table, len(sequence.token_ids)):
                self._preempt_youngest()
            if sequence in self.running:
                decoding.append(sequence)
        return decoding

    def _preempt_youngest(self, but: Sequence | None = None) -> None:
        self.requeue(next(each for each in reversed(self.running) if each is not but))
        self.num_preemptions += 1

    def _admit(self, step: Step, *, only_short: bool) -> None:
        """Short prompts may pass a long one in progress, but leave it half of the step."""
        half = max(step.allowance.affordable(0) // 2, self._traits.min_step_tokens)
        reserve = half if only_short and step.prefills else 0
        for sequence in list(islice(self.waiting, _MAX_LOOKAHEAD)):
            room = step.allowance.affordable(0) - reserve
            if room <= 0 or len(self.running) >= self._max_num_running:
                return
            if sequence.sits_out:
                continue
            hit = self._match(sequence)
            if only_short and len(sequence.token_ids) - hit.num_tokens > room:
                continue
            if self._is_being_computed(sequence, hit.num_tokens):
                continue
            if not self._chunk_length(step, sequence, hit.num_tokens):
                continue
            if not self._start(step, sequence, hit):
                return
            self._prefill(step, sequence)

    def _match(self, sequence: Sequence) -> Hit:
        salt, alignment = sequence.attempt.spec.cache_salt, self._traits.resume_alignment
        return self._pool.match(salt, sequence.token_ids, sequence.first_logit_index, alignment)

    def _is_being_computed(self, sequence: Sequence, index: int) -> bool:
        """Whether waiting for another prompt in progress would lengthen this one's hit."""
        if not self._pool.caches or index >= sequence.first_logit_index:
            return False
        return any(
            other.num_computed_tokens <= index < other.num_prompt_tokens
            and other.token_ids[index] == sequence.token_ids[index]
            and not other.sits_out
            and table.salt == sequence.attempt.spec.cache_salt
            and other.token_ids[:index] == sequence.token_ids[:index]
            for other, table in self.running.items()
        )

    def _start(self, step: Step, sequence: Sequence, hit: Hit) -> bool:
        # One spare block for each running sequence, or the newcomer would be preempted at once.
        salt, num_tokens = sequence.attempt.spec.cache_salt, len(sequence.token_ids)
        acquired = self._pool.acquire(salt, hit, num_tokens, num_spare=len(self.running))
        if acquired is None:
            return False
        self.waiting.remove(sequence)
        self.running[sequence], copy = acquired
        if copy is not None:
            step.plan.copies.append(copy)
        sequence.num_computed_tokens = hit.num_tokens
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = min(hit.num_tokens, sequence.num_prompt_tokens - 1)
        return True

    def _decode(self, step: Step, sequence: Sequence) -> None:
        """A draft is never worth a preemption."""
        start = sequence.num_computed_tokens
        draft_ids = sequence.draft_ids[: step.allowance.num_tokens]
        if draft_ids and self._pool.grow(self.running[sequence], start + 1 + len(draft_ids)):
            step.allowance.spend(start + 1, len(draft_ids))
        else:
            draft_ids = []
            # The next token's block comes a step early if it can, so that a backend may run ahead.
            self._pool.grow(self.running[sequence], start + 2)
        self._add_chunk(step, sequence, [sequence.token_ids[start], *draft_ids])

    def _prefill(self, step: Step, sequence: Sequence) -> None:
        start = sequence.num_computed_tokens
        if count := self._chunk_length(step, sequence, start):
            step.allowance.spend(start, count)
            self._add_chunk(step, sequence, sequence.token_ids[start : start + count])

    def _chunk_length(self, step: Step, sequence: Sequence, start: int) -> int:
        """How many tokens from `start` the step has room for, ending where the backend resumes."""
        num_pending = len(sequence.token_ids) - start
        count = min(num_pending, step.allowance.affordable(start))
        if sequence.prompt_logprobs is not None:
            count = min(count, _MAX_PROMPT_LOGIT_ROWS)
        if count <= 0 or not (step.decodes if num_pending == 1 else step.prefills):
            return 0
        if count < num_pending:
            # The shortest chunk may cost more than is left: only the number of tokens is a limit.
            aligned = count - count % self._traits.resume_alignment
            count = min(max(aligned, self._traits.min_step_tokens), num_pending)
        return count if count <= step.allowance.num_tokens else 0

    def _add_chunk(self, step: Step, sequence: Sequence, token_ids: list[int]) -> None:
        plan, start = step.plan, sequence.num_computed_tokens
        first_row, offset = len(plan.logit_rows), len(plan.token_ids) - start
        end = start + len(token_ids)
        plan.token_ids.extend(token_ids)
        plan.chunks.append(Chunk(start, len(token_ids), self.running[sequence].ids))
        plan.logit_rows.extend(range(offset + max(start, sequence.first_logit_index), offset + end))
        step.shares.append(Share(sequence, end, range(first_row, len(plan.logit_rows))))
