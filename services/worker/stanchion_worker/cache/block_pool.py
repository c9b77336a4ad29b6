"""The cache's memory, which all groups share: blocks by id, and the order of their eviction."""

from collections import OrderedDict
from collections.abc import Callable


class BlockPool:
    """A block is empty, held by a sequence, or evictable: cached and held by none."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A stack with the lowest id on top: memory that is never needed is never touched.
        self._empty_ids = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, Callable[[], None]] = OrderedDict()  # oldest first

    @property
    def num_free(self) -> int:
        return len(self._empty_ids) + len(self._evictable)

    def take(self) -> int:
        """An empty block, or else the least recently used one."""
        if self._empty_ids:
            return self._empty_ids.pop()
        block_id, forget = self._evictable.popitem(last=False)
        forget()
        return block_id

    def keep(self, block_id: int, forget: Callable[[], None]) -> None:
        """Makes a block evictable. `forget` tells its group when that happens."""
        self._evictable[block_id] = forget

    def revive(self, block_id: int) -> None:
        self._evictable.pop(block_id, None)

    def empty(self, block_id: int) -> None:
        self.revive(block_id)
        self._empty_ids.append(block_id)
