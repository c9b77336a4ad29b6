"""The routing hashes at which the cache can resume, as changes since it was last asked."""

from collections import Counter
from collections.abc import Callable

from stanchion_shared.wire.hashing import PrefixKey


class GroupHashes:
    """Those at which one group can resume. It counts: siblings that begin alike share hashes."""

    def __init__(self, changed: set[bytes], settle: Callable[[], None]) -> None:
        self.counts: Counter[bytes] = Counter()
        self.settle = settle
        self._changed = changed
        self._weights_id: str | None = None  # that of the only keys which count, after a restart

    def restart(self, weights_id: str) -> None:
        self._changed.update(self.counts)
        self.counts.clear()
        self._weights_id = weights_id

    def add(self, key: PrefixKey, routing_hash: bytes) -> None:
        if self._weights_id not in (None, key.weights_id):
            return
        self.counts[routing_hash] += 1
        if self.counts[routing_hash] == 1:
            self._changed.add(routing_hash)

    def remove(self, key: PrefixKey, routing_hash: bytes) -> None:
        if self._weights_id not in (None, key.weights_id):
            return
        self.counts[routing_hash] -= 1
        if self.counts[routing_hash] == 0:
            del self.counts[routing_hash]
            self._changed.add(routing_hash)


class HashJournal:
    """A hash is reported while every group has it."""

    def __init__(self) -> None:
        self._groups: list[GroupHashes] = []
        self._changed: set[bytes] = set()
        self._reported: set[bytes] = set()

    def add_group(self, settle: Callable[[], None] = lambda: None) -> GroupHashes:
        """`settle` lets the group catch up on changes before they are taken."""
        self._groups.append(GroupHashes(self._changed, settle))
        return self._groups[-1]

    def add(self, key: PrefixKey, routing_hash: bytes) -> None:
        """One that stands for no tokens, and so needs nothing of the groups."""
        for group in self._groups:
            group.add(key, routing_hash)

    def remove(self, key: PrefixKey, routing_hash: bytes) -> None:
        for group in self._groups:
            group.remove(key, routing_hash)

    def restart(self, weights_id: str) -> None:
        """Takes back every hash, and from now on heeds only the keys with this unused id."""
        for group in self._groups:
            group.restart(weights_id)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """Returns (added, removed)."""
        present = self._changed
        for group in self._groups:
            group.settle()
        for group in self._groups:
            present = {each for each in present if each in group.counts}
        added, removed = present - self._reported, (self._changed - present) & self._reported
        self._changed.clear()
        self._reported |= added
        self._reported -= removed
        return list(added), list(removed)
