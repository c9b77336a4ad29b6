"""The cache's memory, which all groups share: blocks by id, and the order of their eviction."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

Forget = Callable[[], None]

# Expendable blocks may keep this share. A pool that has run for a while is always full, so they
# would otherwise be gone by the next step.
_EXPENDABLE_SHARE = 1 / 8


class BlockPool:
    """A block is empty, held by a sequence, or cached and held by none. Those are evicted in order:

    1. Expendable ones, which are unlikely to be used or would save little.
    2. Ordinary ones, least recently used first.
    3. Those that a running sequence claims for a later request. What two claim is not evicted.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A stack with the lowest id on top: memory that is never needed is never touched.
        self._empty_ids = list(reversed(range(num_blocks)))
        self._expendable: OrderedDict[int, Forget] = OrderedDict()  # each is oldest first
        self._evictable: OrderedDict[int, Forget] = OrderedDict()
        self._claimed: OrderedDict[int, Forget] = OrderedDict()
        self._pinned: OrderedDict[int, Forget] = OrderedDict()
        self._claimants: dict[int, set[object]] = {}
        self._claims: dict[object, list[int]] = {}

    @property
    def num_free(self) -> int:
        cached = len(self._expendable) + len(self._evictable) + len(self._claimed)
        return len(self._empty_ids) + cached

    def num_free_among(self, unheld_ids: Iterable[int]) -> int:
        return sum(block_id not in self._pinned for block_id in unheld_ids)

    def take(self) -> int:
        if self._empty_ids:
            return self._empty_ids.pop()
        are_many = len(self._expendable) > _EXPENDABLE_SHARE * self.num_blocks
        first = self._expendable if are_many else self._evictable
        block_id, forget = (first or self._expendable or self._claimed).popitem(last=False)
        self._claimants.pop(block_id, None)
        forget()
        return block_id

    def keep(self, block_id: int, forget: Forget, *, is_expendable: bool = False) -> None:
        """Makes a block evictable. `forget` tells its group when that happens."""
        if claimants := self._claimants.get(block_id):
            (self._pinned if len(claimants) > 1 else self._claimed)[block_id] = forget
        else:
            (self._expendable if is_expendable else self._evictable)[block_id] = forget

    def revive(self, block_id: int) -> Forget | None:
        """Takes a block out of the order of eviction, if it is in it."""
        return (
            self._evictable.pop(block_id, None)
            or self._expendable.pop(block_id, None)
            or self._claimed.pop(block_id, None)
            or self._pinned.pop(block_id, None)
        )

    def empty(self, block_id: int) -> None:
        self.revive(block_id)
        self._claimants.pop(block_id, None)
        self._empty_ids.append(block_id)

    def claim(self, block_id: int, claimant: object) -> None:
        self._claimants.setdefault(block_id, set()).add(claimant)
        self._claims.setdefault(claimant, []).append(block_id)
        self._reorder(block_id)

    def drop_claims(self, claimant: object) -> None:
        """Its blocks count as just used."""
        for block_id in self._claims.pop(claimant, ()):
            if claimant in (claimants := self._claimants.get(block_id, set())):  # else evicted
                claimants.remove(claimant)
                self._reorder(block_id)

    def _reorder(self, block_id: int) -> None:
        if forget := self.revive(block_id):
            self.keep(block_id, forget)
