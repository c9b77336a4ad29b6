"""Which routing hashes have entered or left the cache since the scheduler was last told."""

from collections import Counter


class HashJournal:
    """Counts, because sibling blocks that begin alike hold the same hashes."""

    def __init__(self) -> None:
        self._counts: Counter[bytes] = Counter()
        self._changed: set[bytes] = set()

    def add(self, routing_hash: bytes) -> None:
        self._counts[routing_hash] += 1
        if self._counts[routing_hash] == 1:
            self._changed.add(routing_hash)

    def remove(self, routing_hash: bytes) -> None:
        self._counts[routing_hash] -= 1
        if self._counts[routing_hash] == 0:
            del self._counts[routing_hash]
            self._changed.add(routing_hash)

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """Returns (added, removed)."""
        changed, self._changed = self._changed, set()
        added = [each for each in changed if each in self._counts]
        return added, [each for each in changed if each not in self._counts]
