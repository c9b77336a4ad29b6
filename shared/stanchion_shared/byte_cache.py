"""A least-recently-used cache that is bounded in bytes."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Value = TypeVar("Value")


class ByteCache(Generic[Value]):
    """The newest entry is always kept, even if it alone exceeds the bound."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._entries: OrderedDict[str, tuple[Value, int]] = OrderedDict()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def get(self, key: str) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: str, value: Value, num_bytes: int) -> None:
        self.discard(key)
        self._entries[key] = value, num_bytes
        self._num_bytes += num_bytes
        while self._num_bytes > self._max_bytes and len(self._entries) > 1:
            self._num_bytes -= self._entries.popitem(last=False)[1][1]

    def discard(self, key: str) -> None:
        if key in self._entries:
            self._num_bytes -= self._entries.pop(key)[1]

    def discard_oldest_while(self, is_stale: Callable[[Value], bool]) -> None:
        while self._entries and is_stale(next(iter(self._entries.values()))[0]):
            self.discard(next(iter(self._entries)))
