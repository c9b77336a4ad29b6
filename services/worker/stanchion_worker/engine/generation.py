"""One step: schedule, run the model, draw, and commit. Whatever goes wrong fails one sequence."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile

from stanchion_shared.errors import bad_request
from stanchion_shared.vocabulary.token_bytes import read_vocabulary
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import Attempt, AttemptId
from stanchion_worker.cache.assembly import build_cache
from stanchion_worker.cache.hash_journal import HashJournal
from stanchion_worker.constraints.constraint import MASK_GRACE_S, Constraint
from stanchion_worker.constraints.library import GrammarLibrary
from stanchion_worker.constraints.masks import Masks
from stanchion_worker.engine.batcher import Batcher, ScheduledChunk, Step
from stanchion_worker.engine.commands import Report
from stanchion_worker.engine.preemption import Occupancy
from stanchion_worker.engine.sampling import DrawRules, choose, usable
from stanchion_worker.engine.sequence import Sequence
from stanchion_worker.engine.step_budget import StepBudget
from stanchion_worker.plan import Draw, DrawFailure, Sample
from stanchion_worker.runner import DeviceError, Runner, StepTooLargeError
from stanchion_worker.speculation.prompt_lookup import PromptLookup

log = logging.getLogger(__name__)

_FREE_ROWS = 8  # up to here a step is bound by reading the weights, so drafts cost little
_DRAFT_WAIT_S = 0.002  # for a grammar's draft, which is needed before the step is planned


@dataclass(slots=True)
class _Asked:
    """The draws of one sequence in one step."""

    chunk: ScheduledChunk
    scores: list[Draw]
    draws: list[Draw] | None = None  # None: the prompt is unfinished, or the mask is late
    masks: Masks | None = None


class Engine:
    def __init__(
        self,
        runner: Runner,
        card: Card,
        assets: ModelAssets,
        grammars: GrammarLibrary,
        *,
        caches: bool = True,
        speculates: bool = True,
        on_suspect: Callable[[AttemptId], None] = lambda _: None,
    ) -> None:
        self._runner = runner
        self._card = card
        self._grammars = grammars
        self._on_suspect = on_suspect
        self._speculates = speculates and runner.traits.takes_drafts
        self._journal = HashJournal()
        cache = build_cache(runner.traits, card.max_step_tokens, self._journal, caches)
        self._pool = cache.pool
        self._budget = StepBudget(card.max_step_tokens, runner.traits.context_per_token)
        num_seats = min(card.max_num_sequences, card.max_step_tokens)
        self._occupancy = Occupancy(cache, num_seats)
        self._batcher = Batcher(cache, self._occupancy, self._budget, runner.traits)
        num_tokens = read_vocabulary(assets).num_tokens
        self._rules = DrawRules(
            num_tokens, assets.vocab_size, assets.eos_token_ids, card.max_sequence_tokens
        )
        self._sequences: dict[AttemptId, Sequence] = {}
        self._arriving: dict[Sequence, None] = {}  # their matchers are not ready yet
        self._constraints: dict[Sequence, Constraint] = {}
        self._proposers: dict[Sequence, PromptLookup] = defaultdict(PromptLookup)
        self._report = Report()

    def admit(self, attempt: Attempt) -> None:
        self.drop(attempt.id)
        if not 0 < attempt.num_tokens <= self._card.max_sequence_tokens:
            limit = self._card.max_sequence_tokens
            message = f"The worker takes 1 to {limit} tokens, got {attempt.num_tokens}"
            self._report.fail(attempt, bad_request(message))
            return
        sequence = Sequence(attempt, attempt.prefix_key(self._card.weights_id))
        self._sequences[attempt.id] = sequence
        if attempt.spec.grammar is None:
            self._occupancy.add(sequence)
        else:
            self._constraints[sequence] = Constraint(self._grammars, attempt, attempt.spec.grammar)
            self._arriving[sequence] = None

    def drop(self, attempt_id: AttemptId) -> None:
        if (sequence := self._sequences.pop(attempt_id, None)) is None:
            return
        if sequence in self._arriving:
            del self._arriving[sequence]
        else:
            self._occupancy.remove(sequence)
        self._constraints.pop(sequence, None)
        self._proposers.pop(sequence, None)

    def step(self) -> bool:
        """Returns False if there was nothing to compute. Raises only `DeviceError`."""
        self._collect_masks()
        step = self._batcher.schedule()
        if step is None:
            return False
        self._occupancy.count_step()
        if (first := step.scheduled[0].sequence).is_suspect:
            self._on_suspect(first.attempt.id)
        try:
            started_at = time.monotonic()
            self._runner.forward(step.plan)
            asked = self._ask(step)
            draws = [draw for each in asked for draw in (*each.scores, *(each.draws or ()))]
            results = self._runner.sample(draws) if draws else []
            self._budget.observe(step.allowance.spent, time.monotonic() - started_at)
        except DeviceError:
            raise
        except Exception as error:
            self._isolate(step, error)
            return True

        remaining = iter(results)
        for each in asked:
            scores = [next(remaining) for _ in each.scores]
            samples = [next(remaining) for _ in each.draws or ()]
            try:
                self._commit(each, scores, samples)
            except Exception as error:
                self._fail(each.chunk.sequence, error)
        return True

    def take_report(self) -> Report:
        running = self._occupancy.running
        pending = {s: s.num_pending_tokens for s in running if s.num_pending_tokens > 1}
        # These cannot be computed yet, and must not make an idle worker look full.
        pending |= {s: 0 for s in self._arriving if not self._constraints[s].has_grammar}
        report, self._report = self._report, Report()
        report.prefilling = {sequence.attempt.sequence_id: n for sequence, n in pending.items()}
        report.added_hashes, report.removed_hashes = self._journal.take_changes()
        report.num_held, report.num_running = len(self._sequences), len(running)
        report.num_background_running = len(self._occupancy.background.running)
        report.num_used_blocks = self._pool.num_blocks - self._pool.num_free
        report.num_preemptions = self._occupancy.num_preemptions
        return report

    def _collect_masks(self) -> None:
        deadline = time.monotonic() + (_DRAFT_WAIT_S if self._max_draft() else 0.0)
        for sequence, constraint in list(self._constraints.items()):
            with self._failing_alone(sequence):
                is_awaited = not (constraint.is_slow or sequence in self._arriving)
                masks = constraint.poll(deadline - time.monotonic() if is_awaited else 0.0)
                sequence.sits_out = masks is None and constraint.is_slow
                sequence.draft_ids = masks.draft_ids if masks else []
                if masks and sequence in self._arriving and not self._would_overtake(sequence):
                    del self._arriving[sequence]
                    self._occupancy.add(sequence)

    def _would_overtake(self, sequence: Sequence) -> bool:
        """First masks are ready in any order, but bulk work is sorted to suit the cache."""
        grammar = sequence.attempt.spec.grammar
        earlier = takewhile(lambda other: other is not sequence, self._arriving)
        return sequence.attempt.is_background and any(
            other.attempt.is_background and other.attempt.spec.grammar == grammar
            for other in earlier
        )

    def _ask(self, step: Step) -> list[_Asked]:
        deadline = time.monotonic() + MASK_GRACE_S
        asked = []
        for chunk in step.scheduled:
            sequence = chunk.sequence
            each = _Asked(chunk, self._rules.score_prompt(chunk))
            if chunk.end < len(sequence.token_ids):
                asked.append(each)
            elif (constraint := self._constraints.get(sequence)) is None:
                each.draws = self._rules.draw(chunk, None)
                asked.append(each)
            else:
                with self._failing_alone(sequence):
                    each.masks = constraint.poll(deadline - time.monotonic())
                    if each.masks is None:
                        constraint.is_slow = True
                    else:
                        each.draws = self._rules.draw(chunk, each.masks)
                    asked.append(each)
        return asked

    def _commit(
        self, asked: _Asked, scores: list[Sample | DrawFailure], results: list[Sample | DrawFailure]
    ) -> None:
        sequence = asked.chunk.sequence
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += [
                s.logprobs for s in usable(scores, len(scores)) if s.logprobs
            ]
        if asked.draws is None:
            # After a late mask the last token is computed again, since its logits are gone.
            self._occupancy.advance(sequence, min(asked.chunk.end, len(sequence.token_ids) - 1))
            return

        num_drafted = asked.chunk.end - len(sequence.token_ids)
        samples = usable(choose(results, asked.masks), 1)
        output = self._rules.accept(sequence, samples, asked.masks)
        self._report.outputs.append(output)
        self._occupancy.advance(sequence, len(sequence.token_ids) - bool(output.token_ids))
        sequence.is_suspect = False
        if output.finish_reason:
            self.drop(sequence.attempt.id)
        else:
            self._look_ahead(sequence, num_drafted, output.token_ids)

    def _look_ahead(self, sequence: Sequence, num_drafted: int, new_ids: list[int]) -> None:
        sequence.draft_ids = []
        if max_draft := min(self._max_draft(), self._rules.num_left(sequence) - 1):
            proposer = self._proposers[sequence]
            proposer.learn(num_drafted, num_right=len(new_ids) - 1)
            sequence.draft_ids = proposer.propose(sequence.token_ids, max_draft)
        if constraint := self._constraints.get(sequence):
            constraint.prepare(new_ids, sequence.draft_ids, 0 if constraint.is_slow else max_draft)

    def _max_draft(self) -> int:
        if not self._speculates:
            return 0
        return max(_FREE_ROWS // max(len(self._occupancy.running), 1) - 1, 0)

    def _isolate(self, step: Step, error: Exception) -> None:
        """Nothing that the step wrote was committed, so its sequences can simply run again."""
        if isinstance(error, StepTooLargeError) and self._batcher.retry_smaller(step):
            num_tokens = len(step.plan.token_ids)
            log.warning("A step of %d tokens ran out of memory; trying half of that", num_tokens)
            return
        if len(step.scheduled) == 1:
            self._fail(step.scheduled[0].sequence, error)
            return
        log.warning("A step raised %s; its sequences will each run alone", type(error).__name__)
        for chunk in reversed(step.scheduled):
            if chunk.sequence in self._occupancy.running:
                self._occupancy.requeue(chunk.sequence)
                chunk.sequence.is_suspect = True

    @contextmanager
    def _failing_alone(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(sequence, error)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self._report.fail(sequence.attempt, error)
        self.drop(sequence.attempt.id)
