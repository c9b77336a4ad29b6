"""The one cache that the batcher sees, made of groups of layers that share a pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from stanchion_shared.wire.hashing import PrefixKey
from stanchion_worker.cache.block_pool import BlockPool
from stanchion_worker.cache.cross_group import CrossGroup, CrossTable
from stanchion_worker.cache.paged_group import PagedGroup, PagedTable
from stanchion_worker.cache.return_points import ReturnPoints
from stanchion_worker.cache.state_group import StateGroup, StateTable
from stanchion_worker.plan import BlockCopy, Chunk


class GroupTable(Protocol):
    """What one sequence has in one group. Until `hold`, any change to the cache makes it stale."""

    num_cached_tokens: int

    def num_revived(self) -> int:
        """How many evictable blocks `hold` would take out of the pool for good."""

    def num_lacking(self, num_tokens: int) -> int:
        """How many more blocks it would take to resume, and to `grow`."""

    def hold(self) -> None:
        """Keeps all that the hit consists of from being evicted."""

    def claim(self, points: ReturnPoints) -> None:
        """Claims what is cached for the chosen points within the hit."""

    def grow(self, num_tokens: int) -> int:
        """Makes room for the next chunk towards that many tokens. Returns how far it reaches."""

    def release(self, points: ReturnPoints) -> None: ...


@dataclass(eq=False, slots=True)
class Allocation:
    """What one sequence has in every group: a hit, and once it is reserved, room to go on."""

    paged: list[PagedTable]
    state: StateTable | None
    points: ReturnPoints
    num_cached_tokens: int
    parting: int  # where the tokens leave all that is cached, whether or not it can resume there
    capacity: int = 0  # in tokens
    awaits_copy: bool = False
    cross: CrossTable | None = None

    @property
    def tables(self) -> Sequence[GroupTable]:
        if self.cross:
            return [*self.paged, self.cross]
        return [self.state, *self.paged] if self.state else self.paged

    def chunk(self, start: int, end: int, num_known_tokens: int) -> Chunk:
        """Tokens beyond the known ones are a draft."""
        first, *further = [table.ids for table in self.paged]
        if self.cross:
            further.append(self.cross.ids)
        if self.state is None:
            return Chunk(start, end - start, first, tuple(further))
        # A step may be committed short of its end: after a late mask, or a draft that went wrong.
        stops = self.points.between(start, end).union(range(max(num_known_tokens - 1, start), end))
        writes = self.state.plan_writes(stops - {start, end}, end)
        return Chunk(start, end - start, first, tuple(further), self.state.slot, writes)


@dataclass(frozen=True)
class KVCache:
    pool: BlockPool
    groups: Sequence[PagedGroup]
    states: StateGroup | None = None
    alignment: int = 1  # a hit is a multiple of this
    reuses_prefixes: bool = True
    return_interval: int | None = None  # None: every group resumes at any token
    cross: CrossGroup | None = None  # never beside states. Its table is a chunk's last

    def match(
        self,
        key: PrefixKey,
        token_ids: Sequence[int],
        limit: int,
        points: ReturnPoints | None = None,
    ) -> Allocation:
        """The longest prefix of at most `limit` tokens from which all groups can resume."""
        returns, parting = points or ReturnPoints(), 0
        while True:
            paged = [group.match(key, token_ids, limit) for group in self.groups]
            state = self.states.match(key, token_ids, limit) if self.states else None
            parting = max(parting, *(table.num_matched_tokens for table in paged))
            cross = self.cross.match(key, limit) if self.cross else None
            hit = Allocation(paged, state, returns, 0, parting, cross=cross)
            lengths = {table.num_cached_tokens for table in hit.tables}
            hit.num_cached_tokens = limit = min(lengths) // self.alignment * self.alignment
            if lengths == {limit}:
                return hit

    def reserve(self, hit: Allocation, num_tokens: int, num_spare: int) -> list[BlockCopy] | None:
        """Takes a hit and room for `num_tokens`, unless that leaves under `num_spare` blocks.

        Returns the copies that must precede the sequence's first chunk.
        """
        num_needed = sum(t.num_revived() + t.num_lacking(num_tokens) for t in hit.tables)
        if num_spare and self.states:  # or a busy pool would never have room for a snapshot
            num_spare += self.states.slot_size
        if num_needed + num_spare > self.pool.num_free:
            return None
        for table in hit.tables:  # all first, or one group's new block might be another's hit
            table.hold()
        copies = [copy for table in hit.paged if (copy := table.resume())]
        hit.awaits_copy = bool(copies)
        self.grow(hit, num_tokens)
        hit.points.interval = self.return_interval
        hit.points.chosen.update({hit.num_cached_tokens, hit.parting} - hit.points.minor)
        for table in hit.tables:  # last, since a second claim takes a block out of the pool
            table.claim(hit.points)
        return copies

    def grow(self, allocation: Allocation, num_tokens: int) -> bool:
        """Makes room in all groups, or in none. With a window or a state, it lasts one chunk."""
        if num_tokens > allocation.capacity:
            if sum(t.num_lacking(num_tokens) for t in allocation.tables) > self.pool.num_free:
                return False
            allocation.capacity = min([table.grow(num_tokens) for table in allocation.tables])
        return True

    def commit(self, allocation: Allocation, token_ids: Sequence[int], num_computed: int) -> int:
        """Moves on past tokens that are computed, and lets other sequences reuse them.

        Returns how far it came, which is less if the pool had no room for the state at that token.
        """
        allocation.awaits_copy = False
        if state := allocation.state:
            num_computed = state.commit(token_ids, num_computed, allocation.points)
            if state.num_lacking(num_computed):
                allocation.capacity = 0
        for table in allocation.paged:
            if self.reuses_prefixes:
                table.commit(token_ids, num_computed)
            table.advance(num_computed, allocation.points)
        return num_computed

    def release(self, allocation: Allocation) -> None:
        self.pool.drop_claims(allocation.points)
        for table in allocation.tables:
            table.release(allocation.points)
