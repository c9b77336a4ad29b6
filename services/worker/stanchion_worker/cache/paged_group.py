"""A group of layers that keep something for every token, and so resume at any.

Full blocks are shared. A block that matches only in part is reused by copying that part, so a hit
is exact to the token. A child is always released, and so evicted, before its parent.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from stanchion_shared.wire.hashing import PrefixKey
from stanchion_worker.cache.block_pool import BlockPool
from stanchion_worker.cache.prefix_tree import Block, PrefixTree, closest, overlapping_sibling
from stanchion_worker.cache.return_points import ReturnPoints
from stanchion_worker.plan import BlockCopy


@dataclass(eq=False, slots=True)
class PagedTable:
    """One sequence's blocks. See `GroupTable` for what each method promises."""

    group: "PagedGroup"
    key: PrefixKey
    num_cached_tokens: int
    num_matched_tokens: int  # more only where a window's blocks have been evicted
    blocks: list[Block]
    ids: list[int]
    source: Block | None  # has the cached tokens that follow `blocks`, until they are copied
    num_committed: int
    first_held: int = 0  # the blocks before it are behind a window, and may be anybody's

    def num_revived(self) -> int:
        needed = self.blocks[self.first_held :]
        return self.group.pool.num_free_among(x.id for x in needed if x.num_holders == 0)

    def num_lacking(self, num_tokens: int) -> int:
        return max(-(-num_tokens // self.group.block_size) - len(self.blocks), 0)

    def hold(self) -> None:
        for block in self.blocks[self.first_held :]:
            self.group.hold(block)
        if self.source is not None:
            self.group.pool.revive(self.source.id)

    def resume(self) -> BlockCopy | None:
        """Gives the sequence a copy of the cached block that it would write to."""
        source, self.source = self.source, None
        if source is None:
            return None
        if source.num_holders == 0:
            self.group.keep(source)
        self.grow(self.num_cached_tokens)
        # The source may be evicted from here on. Its contents outlast that: a step copies first.
        copy = BlockCopy(source.id, self.ids[-1], self.num_cached_tokens - self.num_committed)
        return copy if copy.source != copy.destination else None

    def grow(self, num_tokens: int) -> int:
        for _ in range(self.num_lacking(num_tokens)):
            self.ids.append(self.group.pool.take())
            self.blocks.append(Block(self.key, id=self.ids[-1]))
        return len(self.blocks) * self.group.block_size

    def commit(self, token_ids: Sequence[int], num_computed: int) -> None:
        """Lets other sequences reuse that many tokens."""
        group, size = self.group, self.group.block_size
        while self.num_committed < num_computed:
            index = self.num_committed // size
            self.num_committed = end = min((index + 1) * size, num_computed)
            block, previous = self.blocks[index], self.blocks[index - 1] if index else None
            group.tree.extend(block, previous, token_ids, index * size, end)
            if end % size == 0 and (twin := group.deduplicate(block)):
                group.hold(twin)
                self.blocks[index], self.ids[index] = twin, twin.id

    def claim(self, points: ReturnPoints) -> None:
        """Without a window, it holds all that they need."""

    def advance(self, num_computed: int, points: ReturnPoints) -> None:
        """Without a window, every block is still needed."""

    def release(self, points: ReturnPoints) -> None:
        for block in reversed(self.blocks[self.first_held :]):
            self.group.let_go(block)
        self.blocks, self.ids = [], []


@dataclass(frozen=True)
class PagedGroup:
    pool: BlockPool
    tree: PrefixTree
    block_size: int

    def match(self, key: PrefixKey, token_ids: Sequence[int], limit: int) -> PagedTable:
        shared: list[Block] = []
        node, child, start, num_common = self.tree.roots.get(key), None, 0, 0
        while node is not None:
            wanted = tuple(token_ids[start : min(start + self.block_size, limit)])
            child, num_common = closest(node.children, wanted)
            if child is None or num_common < self.block_size:
                break
            shared.append(child)
            node, start = child, start + self.block_size
        ids = [block.id for block in shared]
        end = start + num_common
        return PagedTable(self, key, end, end, shared, ids, child, start)

    def max_blocks(self, num_tokens: int) -> int:
        """The most that a sequence of this length ever holds."""
        return -(-num_tokens // self.block_size)

    def hold(self, block: Block) -> None:
        block.num_holders += 1
        self.pool.revive(block.id)

    def let_go(self, block: Block) -> None:
        block.num_holders -= 1
        if block.num_holders > 0:
            return
        if block.parent is None:
            self.pool.empty(block.id)
        elif len(block.token_ids) == self.block_size or self.deduplicate(block) is None:
            self.keep(block)

    def keep(self, block: Block) -> None:
        self.pool.keep(block.id, partial(self.tree.remove, block))

    def deduplicate(self, block: Block) -> Block | None:
        """For a block that will not grow: returns a sibling that replaces it, if there is one.

        Otherwise the block stays, and a sibling that is only a beginning of it goes.
        """
        if (sibling := overlapping_sibling(block)) is None:
            return None
        is_replaced = len(sibling.token_ids) >= len(block.token_ids)
        if is_replaced or sibling.num_holders == 0:
            redundant = block if is_replaced else sibling
            self.tree.remove(redundant)
            self.pool.empty(redundant.id)
            if is_replaced and sibling.num_holders == 0 and block.is_wanted:
                self.pool.revive(sibling.id)  # it may have been expendable
                self.keep(sibling)
        return sibling if is_replaced else None
