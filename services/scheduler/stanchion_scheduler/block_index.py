"""The scheduler's use of the block index: never waited on for long, and never needed."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Sequence

from stanchion_shared.hints import Hints, HintsError
from stanchion_shared.wire.messages import CacheEvent

_LOOKUP_S = 0.05
_MAX_BACKLOG = 4096  # events; what is dropped shows as a gap, and a snapshot mends it

Placements = Sequence[tuple[str, Sequence[bytes]]]


class BlockIndex:
    def __init__(self, hints: Hints, on_gap: Callable[[str], None]) -> None:
        self._hints = hints
        self._on_gap = on_gap
        self._events: deque[CacheEvent] = deque(maxlen=_MAX_BACKLOG)
        self._has_events = asyncio.Event()
        self._lookup: asyncio.Task[list[dict[str, int]] | None] | None = None
        self._record: asyncio.Task[None] | None = None

    def note(self, event: CacheEvent) -> None:
        self._events.append(event)
        self._has_events.set()

    async def apply_events_forever(self) -> None:
        while await self._has_events.wait():
            self._has_events.clear()
            try:
                while self._events:
                    event = self._events.popleft()
                    if not await self._hints.apply(event):
                        self._on_gap(event.worker)
            except HintsError:
                self._events.clear()

    async def match(
        self, prompts: Sequence[Sequence[bytes]], is_sparse: bool
    ) -> list[dict[str, int]] | None:
        """None if Redis is down or slow. Until a slow call returns, no other is made."""
        if self._lookup is not None and not self._lookup.done():
            return None
        self._lookup = asyncio.create_task(self._match_after_record(prompts, is_sparse))
        await asyncio.wait([self._lookup], timeout=_LOOKUP_S)
        return self._lookup.result() if self._lookup.done() else None

    def record(self, placements: Placements) -> None:
        if placements and (self._record is None or self._record.done()):
            self._record = asyncio.create_task(self._try_to_record(placements))

    def close(self) -> None:
        for task in (self._lookup, self._record):
            if task is not None:
                task.cancel()

    async def _match_after_record(
        self, prompts: Sequence[Sequence[bytes]], is_sparse: bool
    ) -> list[dict[str, int]] | None:
        # A burst with one prefix would scatter if a lookup overtook the placements before it.
        if self._record is not None:
            await self._record
        with contextlib.suppress(HintsError):
            return await self._hints.match(prompts, is_sparse)
        return None

    async def _try_to_record(self, placements: Placements) -> None:
        with contextlib.suppress(HintsError):
            await self._hints.record(placements)


class RecentPlacements:
    """Those of one round, which were made after the index was asked."""

    def __init__(self) -> None:
        self._boot_ids: dict[bytes, frozenset[str]] = {}
        self.unrecorded: list[tuple[str, Sequence[bytes]]] = []

    def add(self, boot_id: str, hashes: Sequence[bytes], num_known: int) -> None:
        alone = frozenset([boot_id])  # shared, since most blocks are on one worker
        for routing_hash in hashes:
            others = self._boot_ids.get(routing_hash)
            self._boot_ids[routing_hash] = others | alone if others else alone
        if num_known < len(hashes):
            self.unrecorded.append((boot_id, hashes[num_known:]))

    def extend(self, matches: dict[str, int], hashes: Sequence[bytes]) -> None:
        for count, routing_hash in enumerate(hashes, start=1):
            if routing_hash not in self._boot_ids:
                return
            for boot_id in self._boot_ids[routing_hash]:
                matches[boot_id] = max(matches.get(boot_id, 0), count)
