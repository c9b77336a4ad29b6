"""A holder's half of the agreement with the gateways about which attempts are alive."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from opentelemetry.trace import INVALID_SPAN, Span

from stanchion_shared.telemetry.tracing import Headers
from stanchion_shared.wire.messages import Attempt, AttemptId

# With a tick to notice and a step to finish, a dead gateway's blocks are free within 10 s.
CLAIM_S = 8.0


@dataclass(eq=False, kw_only=True)
class Held:
    attempt: Attempt
    position: int = 0  # how many tokens the sequence has generated
    claimed_at: float = 0.0
    headers: Headers = None  # those that it came with, if it is traced
    span: Span = INVALID_SPAN  # ends when the attempt is no longer held


Entry = TypeVar("Entry", bound=Held)


class Holder(Generic[Entry]):
    """The attempts that a scheduler or worker holds: at most one for each sequence."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._entries: dict[str, Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries.values())

    def get(self, attempt_id: AttemptId) -> Entry | None:
        entry = self._entries.get(attempt_id[0])
        return entry if entry and entry.attempt.number == attempt_id[1] else None

    def is_news(self, attempt: Attempt) -> bool:
        """False for a repeat of the attempt that is held, or for an older one."""
        entry = self._entries.get(attempt.sequence_id)
        return entry is None or entry.attempt.number < attempt.number

    def add(self, entry: Entry) -> Entry | None:
        """Returns the entry that this one supersedes."""
        entry.position = len(entry.attempt.output_ids)
        entry.claimed_at = self._clock()
        if superseded := self._entries.pop(entry.attempt.sequence_id, None):
            superseded.span.end()
        self._entries[entry.attempt.sequence_id] = entry
        return superseded

    def remove(self, attempt_ids: Iterable[AttemptId]) -> list[Entry]:
        removed = [self._entries.pop(id_[0]) for id_ in list(attempt_ids) if self.get(id_)]
        for entry in removed:
            entry.span.end()
        return removed

    def claim(self, attempt_ids: Iterable[AttemptId]) -> None:
        for attempt_id in attempt_ids:
            if entry := self.get(attempt_id):
                entry.claimed_at = self._clock()

    def unclaimed(self) -> list[AttemptId]:
        deadline = self._clock() - CLAIM_S
        return [entry.attempt.id for entry in self if entry.claimed_at < deadline]

    def positions(self) -> dict[str, list[tuple[str, int, int]]]:
        """For each gateway, the body of a `Holdings` message."""
        by_gateway = defaultdict(list)
        for entry in self:
            by_gateway[entry.attempt.gateway].append((*entry.attempt.id, entry.position))
        return by_gateway


def ids_by_gateway(attempts: Iterable[Attempt]) -> dict[str, list[AttemptId]]:
    grouped = defaultdict(list)
    for attempt in attempts:
        grouped[attempt.gateway].append(attempt.id)
    return grouped
