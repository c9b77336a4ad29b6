"""One model's waiting attempts, shared fairly between tenants."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from stanchion_shared.service.holdings import Held
from stanchion_shared.wire.messages import Attempt

_MIN_TOKENS = 64  # what a sequence counts as at least, so that tiny ones are bounded too
_EXPECTED_OUTPUT_TOKENS = 256  # `max_tokens` is often just the rest of the context


@dataclass(eq=False, kw_only=True)
class Waiting(Held):
    is_resumed: bool = False
    hashes: list[bytes] | None = None  # computed when first needed


def queued_tokens(attempt: Attempt) -> int:
    return max(attempt.num_tokens, _MIN_TOKENS)


def _charge(attempt: Attempt) -> int:
    return attempt.num_tokens + min(attempt.spec.max_tokens, _EXPECTED_OUTPUT_TOKENS)


@dataclass
class _Tenant:
    num_served_tokens: int
    num_queued_tokens: int = 0
    entries: dict[Waiting, None] = field(default_factory=dict)

    def turns(self) -> Iterator[tuple[int, Waiting]]:
        served = self.num_served_tokens
        for entry in self.entries:
            yield served, entry
            served += _charge(entry.attempt)


class FairQueue:
    """Resumed attempts go first. Then it is the turn of the tenant that was served least."""

    def __init__(self) -> None:
        self._resumed: dict[Waiting, None] = {}
        self._tenants: dict[str, _Tenant] = {}
        self._now_serving = 0

    def __len__(self) -> int:
        return len(self._resumed) + sum(len(tenant.entries) for tenant in self._tenants.values())

    def __iter__(self) -> Iterator[Waiting]:
        """In the order in which they should be placed."""
        yield from self._resumed
        if len(self._tenants) == 1:
            yield from next(iter(self._tenants.values())).entries
            return
        turns = (tenant.turns() for tenant in self._tenants.values())
        yield from (entry for _, entry in heapq.merge(*turns, key=lambda turn: turn[0]))

    def num_queued_tokens(self, tenant: str) -> int:
        return self._tenants[tenant].num_queued_tokens if tenant in self._tenants else 0

    def add(self, entry: Waiting) -> None:
        if entry.is_resumed:
            self._resumed[entry] = None
            return
        tenant = self._tenants.setdefault(entry.attempt.tenant, _Tenant(0))
        if not tenant.entries:  # time spent idle earns no credit
            tenant.num_served_tokens = max(tenant.num_served_tokens, self._now_serving)
        tenant.entries[entry] = None
        tenant.num_queued_tokens += queued_tokens(entry.attempt)

    def remove(self, entry: Waiting, *, is_served: bool) -> None:
        if entry.is_resumed:
            del self._resumed[entry]
            return
        tenant = self._tenants[entry.attempt.tenant]
        del tenant.entries[entry]
        tenant.num_queued_tokens -= queued_tokens(entry.attempt)
        if is_served:
            self._now_serving = max(self._now_serving, tenant.num_served_tokens)
            tenant.num_served_tokens += _charge(entry.attempt)

    def forget_idle_tenants(self) -> None:
        """Except those that were served ahead of the others, whose next turn has yet to come."""
        is_busy = len(self) > 0
        self._tenants = {
            name: tenant
            for name, tenant in self._tenants.items()
            if tenant.entries or (is_busy and tenant.num_served_tokens > self._now_serving)
        }


class Lanes:
    """Background work has a queue of its own, so it uses up nobody's turn or bound."""

    def __init__(self) -> None:
        self.interactive = FairQueue()
        self.background = FairQueue()

    def __len__(self) -> int:
        return len(self.interactive) + len(self.background)

    def of(self, attempt: Attempt) -> FairQueue:
        return self.background if attempt.is_background else self.interactive
