"""Decides which tokens each step computes. It knows nothing of models, clocks or the bus."""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from stanchion_worker.block_pool import BlockPool, BlockTable, Hit
from stanchion_worker.plan import Chunk, StepPlan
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
    plan: StepPlan = field(default_factory=lambda: StepPlan([], [], [], []))
    shares: list[Share] = field(default_factory=list)


class Batcher:
    def __init__(self, pool: BlockPool, budget: StepBudget, max_num_running: int) -> None:
        self._pool = pool
        self._budget = budget
        self._max_num_running = min(max_num_running, budget.max_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, BlockTable] = {}  # oldest first
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        if sequence.position:  # resumed: a client is in the middle of reading it
            self.waiting.appendleft(sequence)
        else:
            self.waiting.append(sequence)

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
        self.waiting.appendleft(sequence)

    def advance(self, sequence: Sequence, num_computed_tokens: int) -> None:
        sequence.num_computed_tokens = num_computed_tokens
        self._pool.publish(self.running[sequence], sequence.token_ids, num_computed_tokens)

    def schedule(self) -> Step | None:
        for sequence in (*self.running, *self.waiting):
            if sequence.is_suspect and not sequence.sits_out:
                return self._schedule_alone(sequence)

        decoding = self._make_room_to_decode()
        step = Step(self._budget.open([sequence.num_computed_tokens for sequence in decoding]))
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
        reserve = step.allowance.affordable(0) // 2 if only_short else 0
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
            if not self._start(step, sequence, hit):
                return
            self._prefill(step, sequence)

    def _match(self, sequence: Sequence) -> Hit:
        salt = sequence.attempt.spec.cache_salt
        return self._pool.match(salt, sequence.token_ids, sequence.first_logit_index)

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
        self._add_chunk(step, sequence, [sequence.token_ids[start], *draft_ids])

    def _prefill(self, step: Step, sequence: Sequence) -> None:
        start = sequence.num_computed_tokens
        count = min(sequence.num_pending_tokens, step.allowance.affordable(start))
        if sequence.prompt_logprobs is not None:
            count = min(count, _MAX_PROMPT_LOGIT_ROWS)
        if count > 0:
            step.allowance.spend(start, count)
            self._add_chunk(step, sequence, sequence.token_ids[start : start + count])

    def _add_chunk(self, step: Step, sequence: Sequence, token_ids: list[int]) -> None:
        plan, start = step.plan, sequence.num_computed_tokens
        first_row, offset = len(plan.logit_rows), len(plan.token_ids) - start
        end = start + len(token_ids)
        plan.token_ids.extend(token_ids)
        plan.chunks.append(Chunk(start, len(token_ids), self.running[sequence].ids))
        plan.logit_rows.extend(range(offset + max(start, sequence.first_logit_index), offset + end))
        step.shares.append(Share(sequence, end, range(first_row, len(plan.logit_rows))))
