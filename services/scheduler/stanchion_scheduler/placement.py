"""Chooses a worker for an attempt, weighing its cached prefix against its load."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.hashing import ROUTING_TOKENS
from stanchion_shared.wire.messages import Attempt, Load

_SEQUENCE_TOKENS = 128  # the pending work that a sequence stands for while it decodes
# Waiting delays this request once. Recomputing delays it, those behind it, and evicts a prefix.
_UNCACHED_WEIGHT = 4
# Without it an idle fleet sends everything to the few workers that hold a common system prompt,
# whose caches then turn over while the others stay empty.
_CHURN_WEIGHT = 1.0
_ADAPTER_TOKENS = 256  # uncached ones that cost as much as reading an adapter
_AUDIO_TOKENS = 1500  # likewise, as encoding a window of audio
_MAX_BACKLOG_STEPS = 8  # more waits in the scheduler, where it is fair and can still go anywhere
_MIN_BACKLOG_SEQUENCES = 4  # one long prompt must not keep out the short ones that can pass it
# What background work leaves free on a worker, interactive requests can take without preempting it.
_BACKGROUND_SHARE = 0.75  # of the sequences and of the KV cache
_BACKGROUND_BACKLOG_STEPS = 2
_UNCONFIRMED_S = 2.0  # after which an assignment that the worker never mentioned was lost


@dataclass(frozen=True, slots=True)
class _Assignment:
    serial: int
    made_at: float
    num_tokens: int
    is_suspect: bool
    is_background: bool
    adapter: str | None  # its digest


@dataclass(slots=True)
class _Work:
    num_sequences: int = 0
    num_waiting: int = 0
    num_pending_tokens: int = 0

    @property
    def cost(self) -> int:
        return self.num_pending_tokens + _SEQUENCE_TOKENS * self.num_sequences


@dataclass(eq=False, slots=True)
class WorkerView:
    """A worker's last report, plus the assignments that the report does not include yet."""

    id: str
    card: Card
    total: _Work = field(default_factory=_Work)
    interactive: _Work = field(default_factory=_Work)
    num_used_blocks: int = 0
    num_suspects: int = 0
    adapters: frozenset[str] = frozenset()  # the digests of those that it holds, or is about to
    last_serial: int = 0
    churn: float = 0.0  # how many times its cache was lately filled, times the placer's scale
    unconfirmed: deque[_Assignment] = field(default_factory=deque)

    @property
    def num_free_slots(self) -> int:
        """For interactive work, which background work keeps out of none."""
        card, work = self.card, self.interactive
        has_backlog = work.num_pending_tokens >= _MAX_BACKLOG_STEPS * card.max_step_tokens
        if has_backlog and work.num_waiting >= _MIN_BACKLOG_SEQUENCES:
            return 0
        return max(card.max_num_sequences - work.num_sequences, 0)

    @property
    def takes_background(self) -> bool:
        card, work = self.card, self.total
        return work.num_sequences == 0 or (
            work.num_sequences + 1 <= _BACKGROUND_SHARE * card.max_num_sequences
            and self.num_used_blocks < _BACKGROUND_SHARE * card.num_blocks
            and work.num_pending_tokens < _BACKGROUND_BACKLOG_STEPS * card.max_step_tokens
        )

    def count(self, assignment: _Assignment) -> None:
        for work in [self.total] if assignment.is_background else [self.total, self.interactive]:
            work.num_sequences += 1
            work.num_waiting += 1
            work.num_pending_tokens += assignment.num_tokens
        self.num_suspects += assignment.is_suspect
        if assignment.adapter and assignment.adapter not in self.adapters:
            self.adapters |= {assignment.adapter}


@dataclass(frozen=True, slots=True)
class Placement:
    worker: WorkerView
    serial: int
    num_uncached_tokens: int


class Placer:
    """The ready workers of one model."""

    def __init__(self, clock: Callable[[], float], next_serial: Callable[[], int]) -> None:
        self._clock = clock
        self._next_serial = next_serial
        self.workers: dict[str, WorkerView] = {}
        self._churn_scale = 1.0

    @property
    def num_free_slots(self) -> int:
        return sum(worker.num_free_slots for worker in self.workers.values())

    @property
    def takes_background(self) -> bool:
        return any(worker.takes_background for worker in self.workers.values())

    def add(self, worker_id: str, card: Card) -> None:
        self.workers[worker_id] = WorkerView(worker_id, card)

    def report(
        self,
        worker_id: str,
        load: Load,
        confirmed_serial: int,
        adapters: frozenset[str] = frozenset(),
    ) -> None:
        worker = self.workers[worker_id]
        deadline = self._clock() - _UNCONFIRMED_S
        while worker.unconfirmed and (
            worker.unconfirmed[0].serial <= confirmed_serial
            or worker.unconfirmed[0].made_at < deadline
        ):
            worker.unconfirmed.popleft()
        num_sequences = load.num_running + load.num_waiting
        worker.total = _Work(num_sequences, load.num_waiting, load.num_pending_tokens)
        worker.interactive = _Work(
            num_sequences - load.num_background_running - load.num_background_waiting,
            load.num_waiting - load.num_background_waiting,
            load.num_pending_tokens - load.num_background_pending_tokens,
        )
        worker.num_used_blocks = load.num_used_blocks
        worker.num_suspects = load.num_suspects
        worker.adapters = adapters
        for assignment in worker.unconfirmed:
            worker.count(assignment)

    def can_place(self, attempt: Attempt) -> bool:
        return any(self._candidates(attempt, self.workers.values()))

    def place(self, attempt: Attempt, matches: Mapping[str, int]) -> Placement | None:
        """`matches` gives, by boot id, how many of the attempt's routing hashes a worker has."""
        num_tokens, hashed_tokens = attempt.num_tokens, ROUTING_TOKENS
        if attempt.spec.audio:  # its one hash stands for the window
            num_tokens, hashed_tokens = num_tokens + _AUDIO_TOKENS, _AUDIO_TOKENS
        adapter = attempt.spec.adapter.digest if attempt.spec.adapter else None
        churn_cost = _CHURN_WEIGHT * num_tokens / self._churn_scale
        uncached = {
            boot_id: max(num_tokens - hashed_tokens * count, 1)
            for boot_id, count in matches.items()
        }

        def rank(worker: WorkerView) -> tuple[bool, float, int]:
            load = worker.total.cost
            if not attempt.is_background:  # background work delays it by a step at most
                load = min(load, worker.interactive.cost + worker.card.max_step_tokens)
            cost = (
                load
                + _UNCACHED_WEIGHT * uncached.get(worker.card.boot_id, num_tokens)
                + churn_cost * worker.churn
            )
            if adapter and adapter not in worker.adapters:
                cost += _UNCACHED_WEIGHT * _ADAPTER_TOKENS
            return worker.id != attempt.preferred_worker, cost, worker.last_serial

        # Ranking every worker costs less than asking every one whether it can take the attempt.
        worker = next(self._candidates(attempt, sorted(self.workers.values(), key=rank)), None)
        if worker is None:
            return None
        worker.last_serial = serial = self._next_serial()
        num_uncached = uncached.get(worker.card.boot_id, num_tokens)
        assignment = _Assignment(
            serial, self._clock(), num_uncached, attempt.is_suspect, attempt.is_background, adapter
        )
        worker.unconfirmed.append(assignment)
        worker.count(assignment)
        self._add_churn(worker, num_uncached / worker.card.pool_tokens)
        return Placement(worker, serial, num_uncached)

    def _add_churn(self, worker: WorkerView, num_pools: float) -> None:
        """Churn fades as the fleet computes. Raising the scale fades every worker's at once."""
        worker.churn += num_pools * self._churn_scale
        self._churn_scale *= 1 + num_pools / len(self.workers)
        if self._churn_scale > 1e6:
            for each in self.workers.values():
                each.churn /= self._churn_scale
            self._churn_scale = 1.0

    @staticmethod
    def _candidates(attempt: Attempt, workers: Collection[WorkerView]) -> Iterator[WorkerView]:
        """Those that may take the attempt now, in the order given."""
        # One suspect at a time, so that it takes down only one worker and is blamed alone.
        if attempt.is_suspect and any(worker.num_suspects for worker in workers):
            return iter(())
        able: Iterable[WorkerView] = (w for w in workers if attempt.can_run_on(w.card))
        if attempt.avoided_boot_id or attempt.preferred_fingerprint:
            able = list(able)
            able = [w for w in able if w.card.boot_id != attempt.avoided_boot_id] or able
            # Worth waiting for: only these are sure to continue with the same text.
            able = [w for w in able if w.card.fingerprint == attempt.preferred_fingerprint] or able
        if attempt.is_background:
            able = (w for w in able if w.takes_background)
        return (worker for worker in able if worker.num_free_slots)
