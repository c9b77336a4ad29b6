"""The one cache that the batcher sees, made of groups of layers that share a pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from stanchion_shared.wire.hashing import PrefixKey
from stanchion_worker.cache.block_pool import BlockPool
from stanchion_worker.plan import BlockCopy


class GroupTable(Protocol):
    """What one sequence has in one group. Until `hold`, any change to the cache makes it stale."""

    num_cached_tokens: int
    ids: list[int]

    def num_revived(self) -> int:
        """How many evictable blocks `hold` would take out of the pool for good."""

    def num_lacking(self, num_tokens: int) -> int:
        """How many more blocks `resume` and `grow` would take."""

    def hold(self) -> None:
        """Keeps all that the hit consists of from being evicted."""

    def resume(self) -> BlockCopy | None:
        """Gives the sequence a copy of the cached block that it would write to."""

    def grow(self, num_tokens: int) -> int:
        """Returns how many tokens there is now room for."""

    def commit(self, token_ids: Sequence[int], num_computed: int) -> None: ...

    def release(self) -> None: ...


class CacheGroup(Protocol):
    def match(self, key: PrefixKey, token_ids: Sequence[int], limit: int) -> GroupTable:
        """The longest prefix of at most `limit` tokens from which this group can resume."""


@dataclass(eq=False, slots=True)
class Allocation:
    """What one sequence has in every group: a hit, and once it is reserved, room to go on."""

    tables: list[GroupTable]
    num_cached_tokens: int
    capacity: int = 0  # in tokens

    @property
    def block_table(self) -> list[int]:
        """The first group's, which is the paged one."""
        return self.tables[0].ids


@dataclass(frozen=True)
class KVCache:
    pool: BlockPool
    groups: Sequence[CacheGroup]
    alignment: int = 1  # a hit is a multiple of this
    reuses_prefixes: bool = True

    def match(self, key: PrefixKey, token_ids: Sequence[int], limit: int) -> Allocation:
        """The longest prefix of at most `limit` tokens from which all groups can resume."""
        while True:
            tables = [group.match(key, token_ids, limit) for group in self.groups]
            lengths = {table.num_cached_tokens for table in tables}
            limit = min(lengths) // self.alignment * self.alignment
            if lengths == {limit}:
                return Allocation(tables, limit)

    def reserve(self, hit: Allocation, num_tokens: int, num_spare: int) -> list[BlockCopy] | None:
        """Takes a hit and room for `num_tokens`, unless that leaves under `num_spare` blocks.

        Returns the copies that must precede the sequence's first chunk.
        """
        num_needed = sum(t.num_revived() + t.num_lacking(num_tokens) for t in hit.tables)
        if num_needed + num_spare > self.pool.num_free:
            return None
        for table in hit.tables:  # all first, or one group's new block might be another's hit
            table.hold()
        copies = [copy for table in hit.tables if (copy := table.resume())]
        self.grow(hit, num_tokens)
        return copies

    def grow(self, allocation: Allocation, num_tokens: int) -> bool:
        """Makes room in all groups, or in none."""
        if num_tokens > allocation.capacity:
            if sum(t.num_lacking(num_tokens) for t in allocation.tables) > self.pool.num_free:
                return False
            allocation.capacity = min([table.grow(num_tokens) for table in allocation.tables])
        return True

    def commit(self, allocation: Allocation, token_ids: Sequence[int], num_computed: int) -> None:
        """Lets other sequences reuse the first `num_computed` tokens, which must be computed."""
        for table in allocation.tables if self.reuses_prefixes else ():
            table.commit(token_ids, num_computed)

    def release(self, allocation: Allocation) -> None:
        for table in allocation.tables:
            table.release()
