"""Numbers the changes to a worker's cache, so that a scheduler can tell when it missed one."""

from stanchion_shared.wire.messages import CacheEvent

_MAX_HASHES = 1024  # in one event: applying it holds Redis up


class CacheFeed:
    def __init__(self, worker: str, boot_id: str) -> None:
        self._worker = worker
        self._boot_id = boot_id
        self._number = 0
        self._cached: set[bytes] = set()
        self._changed: set[bytes] = set()

    def note(self, added: list[bytes], removed: list[bytes]) -> None:
        self._cached.update(added)
        self._cached.difference_update(removed)
        self._changed.update(added, removed)

    def changes(self) -> list[CacheEvent]:
        changed, self._changed = list(self._changed), set()
        return self._events(changed)

    def snapshot(self) -> list[CacheEvent]:
        self._changed = set()
        self._number += 1
        reset = CacheEvent(self._worker, self._boot_id, self._number, is_reset=True)
        return [reset, *self._events(list(self._cached))]

    def latest(self) -> CacheEvent:
        return CacheEvent(self._worker, self._boot_id, self._number)

    def _events(self, hashes: list[bytes]) -> list[CacheEvent]:
        events = []
        for start in range(0, len(hashes), _MAX_HASHES):
            part = hashes[start : start + _MAX_HASHES]
            added = [each for each in part if each in self._cached]
            removed = [each for each in part if each not in self._cached]
            self._number += 1
            events.append(CacheEvent(self._worker, self._boot_id, self._number, added, removed))
        return events
