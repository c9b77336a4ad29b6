"""The cache's memory, which all groups share: blocks by id, and the order of their eviction."""

from collections import OrderedDict
from collections.abc import Callable

Forget = Callable[[], None]


class BlockPool:
    """A block is empty, held by a sequence, or evictable: cached and held by none."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A stack with the lowest id on top: memory that is never needed is never touched.
        self._empty_ids = list(reversed(range(num_blocks)))
        self._expendable: OrderedDict[int, Forget] = OrderedDict()  # oldest first
        self._evictable: OrderedDict[int, Forget] = OrderedDict()  # likewise, and after those

    @property
    def num_free(self) -> int:
        return len(self._empty_ids) + len(self._expendable) + len(self._evictable)

    def take(self) -> int:
        """An empty block, or else an expendable one, or else the least recently used."""
        if self._empty_ids:
            return self._empty_ids.pop()
        block_id, forget = (self._expendable or self._evictable).popitem(last=False)
        forget()
        return block_id

    def keep(self, block_id: int, forget: Forget, *, is_expendable: bool = False) -> None:
        """Makes a block evictable. `forget` tells its group when that happens."""
        (self._expendable if is_expendable else self._evictable)[block_id] = forget

    def revive(self, block_id: int) -> None:
        if self._evictable.pop(block_id, None) is None:
            self._expendable.pop(block_id, None)

    def empty(self, block_id: int) -> None:
        self.revive(block_id)
        self._empty_ids.append(block_id)
