"""The step of a model that has a cache: schedule, run and commit. An error fails one sequence."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from stanchion_shared.errors import RequestError, bad_request
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.messages import Attempt, AttemptId
from stanchion_worker.adapter_runner import AdapterRunner
from stanchion_worker.cache.assembly import build_cache
from stanchion_worker.cache.hash_journal import HashJournal
from stanchion_worker.engine.adapter_slots import AdapterSlots
from stanchion_worker.engine.batcher import Batcher, Step
from stanchion_worker.engine.commands import Report
from stanchion_worker.engine.preemption import Occupancy
from stanchion_worker.engine.sequence import Sequence
from stanchion_worker.engine.step_budget import StepBudget
from stanchion_worker.runner import DeviceError, Runner, StepTooLargeError

log = logging.getLogger(__name__)

Commits = dict[Sequence, Callable[[], None]]


class PagedEngine(ABC):
    def __init__(
        self,
        runner: Runner,
        card: Card,
        caches: bool,
        on_suspect: Callable[[AttemptId | None], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self._runner = runner
        self._card = card
        self._on_suspect = on_suspect
        self._alone: Sequence | None = None  # the suspect that was announced last
        self._journal = HashJournal()
        cache = build_cache(runner.traits, card.max_step_tokens, self._journal, caches)
        self._pool = cache.pool
        self._budget = StepBudget(card.max_step_tokens, runner.traits.context_per_token)
        num_seats = min(card.max_num_sequences, card.max_step_tokens)
        self._slots = None
        if runner.traits.max_loras and isinstance(runner, AdapterRunner):
            self._slots = AdapterSlots(runner.traits.max_loras, runner.place_adapter)
        self._occupancy = Occupancy(cache, num_seats, self._note_requeued, self._slots)
        self._batcher = Batcher(cache, self._occupancy, self._budget, runner.traits)
        self._sequences: dict[AttemptId, Sequence] = {}
        self._report = Report()
        self._cache_id = card.weights_id  # in the keys of new sequences
        self._num_resets = 0
        self._unfinished = 0.0, 0.0  # the cost and the seconds of steps that may still be running

    def admit(self, attempt: Attempt) -> None:
        self.drop(attempt.id)
        if not 0 < attempt.num_tokens <= self._card.max_sequence_tokens:
            limit = self._card.max_sequence_tokens
            message = f"The worker takes 1 to {limit} tokens, got {attempt.num_tokens}"
            self._report.fail(attempt, bad_request(message))
            return
        sequence = Sequence(attempt, attempt.prefix_key(self._cache_id))
        try:
            self._prepare(sequence)
        except RequestError as error:
            self._report.fail(attempt, error)
            return
        self._sequences[attempt.id] = sequence
        self._add(sequence)

    def drop(self, attempt_id: AttemptId) -> None:
        if (sequence := self._sequences.pop(attempt_id, None)) is not None:
            self._remove(sequence)

    def reset_cache(self) -> None:
        """Sequences that have yet to start get keys under which nothing is cached, in any group.

        Those that have started keep their keys and blocks. What is left is evicted in its turn.
        """
        self._num_resets += 1
        self._cache_id = f"{self._card.weights_id}/{self._num_resets}"
        self._journal.restart(self._cache_id)
        for sequence in self._sequences.values():
            if sequence.num_cached_tokens is None:
                sequence.prefix_key = sequence.attempt.prefix_key(self._cache_id)

    def step(self) -> bool:
        """Returns False if there was nothing to compute. Raises only `DeviceError`."""
        step = self._batcher.schedule()
        if step is None:
            return False
        self._occupancy.count_step()
        self._announce(step.scheduled[0].sequence)
        try:
            if self._slots:
                self._slots.fill(chunk.sequence for chunk in step.scheduled)
            started_at = self._clock()
            self._runner.forward(step.plan)
            commits = self._read(step)
            duration_s = self._clock() - started_at
            self._time(step, duration_s)
        except DeviceError:
            raise
        except Exception as error:
            self._isolate(step, error)
            return True
        committed = set()
        for sequence, commit in commits.items():
            try:
                commit()
                committed.add(sequence)
            except Exception as error:
                self._fail(sequence, error)
        self._note_step(step, committed, duration_s)
        return True

    def take_report(self) -> Report:
        running = self._occupancy.running
        report, self._report = self._report, Report()
        report.prefilling = {
            s.attempt.sequence_id: s.num_pending_tokens for s in running if s.num_pending_tokens > 1
        }
        report.added_hashes, report.removed_hashes = self._journal.take_changes()
        report.num_held, report.num_running = len(self._sequences), len(running)
        report.num_background_running = len(self._occupancy.background.running)
        report.num_used_blocks = self._pool.num_blocks - self._pool.num_free
        report.num_preemptions = self._occupancy.num_preemptions
        return report

    @abstractmethod
    def _read(self, step: Step) -> Commits:
        """Takes a step's results from the device. The step may yet fail, so this commits none."""

    def _note_step(  # noqa: B027
        self, step: Step, committed: set[Sequence], duration_s: float
    ) -> None:
        """Follows the commits. Sequences of the step that are not among them have failed."""

    def _note_requeued(self, sequence: Sequence) -> None:  # noqa: B027
        """It has lost its blocks."""

    def _prepare(self, sequence: Sequence) -> None:  # noqa: B027
        """Before it is held. A `RequestError` refuses it."""

    def _add(self, sequence: Sequence) -> None:
        self._occupancy.add(sequence)

    def _remove(self, sequence: Sequence) -> None:
        self._occupancy.remove(sequence)

    def _announce(self, sequence: Sequence) -> None:
        """Before work for it. A suspect that waits, as for its next image, is not to be blamed."""
        alone = self._alone
        if sequence.is_suspect:
            self._alone = sequence
            self._on_suspect(sequence.attempt.id)
        elif alone and (sequence.attempt.is_background or not alone.attempt.is_background):
            self._alone = None
            if alone.is_suspect and alone.attempt.id in self._sequences:
                self._on_suspect(None)

    def _time(self, step: Step, duration_s: float) -> None:
        """A step that nothing has waited for is timed with the next one that is."""
        cost, seconds = self._unfinished[0] + step.allowance.spent, self._unfinished[1] + duration_s
        if self._runner.traits.runs_ahead and not step.plan.logit_rows:
            self._unfinished, cost = (cost, seconds), 0
        else:
            self._unfinished = 0.0, 0.0
        self._budget.observe(cost, seconds)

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

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self._report.fail(sequence.attempt, error)
        self.drop(sequence.attempt.id)
