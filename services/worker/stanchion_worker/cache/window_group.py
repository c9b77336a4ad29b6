"""A paged group whose layers see only a window, so that a sequence holds only that many blocks.

The blocks that it has passed stay cached while there is room. They are expendable, unless they
are in the window of a return point.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stanchion_shared.wire.hashing import ROUTING_TOKENS, PrefixKey
from stanchion_worker.cache.paged_group import PagedGroup, PagedTable
from stanchion_worker.cache.prefix_tree import Block, Node, closest
from stanchion_worker.cache.return_points import ReturnPoints
from stanchion_worker.cache.window_tree import WindowTree


@dataclass(eq=False, slots=True)
class WindowTable(PagedTable):
    group: "WindowGroup"
    position: int = 0

    def num_lacking(self, num_tokens: int) -> int:
        reach = min(num_tokens, self.position + self.group.max_step_tokens)
        return PagedTable.num_lacking(self, reach)

    def claim(self, points: ReturnPoints) -> None:
        for point in points.chosen:
            passed = self.blocks[: self.first_held]
            for block in passed[
                self.group.first_wanted(point) : -(-point // self.group.block_size)
            ]:
                if not block.is_gap:
                    self.group.pool.claim(block.id, points)

    def advance(self, num_computed: int, points: ReturnPoints) -> None:
        """Lets go of the blocks that the window has passed."""
        self.position, group = num_computed, self.group
        while (index := self.first_held) < group.first_kept(num_computed):
            block, start = self.blocks[index], index * group.block_size
            near = points.between(start, start + group.reach + ROUTING_TOKENS)
            served = {point for point in near if group.first_wanted(point) <= index}
            block.is_wanted |= bool(served)
            if not served.isdisjoint(points.chosen | points.minor):
                group.pool.claim(block.id, points)
            self.first_held += 1
            group.let_go(block)

    def release(self, points: ReturnPoints) -> None:
        for block in self.blocks[self.first_held :]:
            block.is_wanted = True
        PagedTable.release(self, points)


@dataclass(frozen=True)
class WindowGroup(PagedGroup):
    tree: WindowTree
    max_step_tokens: int

    @property
    def reach(self) -> int:
        """In tokens: a sequence holds no block that starts further behind it."""
        return self.tree.window.size + ROUTING_TOKENS + 2 * self.block_size

    def max_blocks(self, num_tokens: int) -> int:
        return super().max_blocks(min(num_tokens, self.reach + self.max_step_tokens))

    def first_kept(self, position: int) -> int:
        """Enough to resume at the last routing hash too, which is what the scheduler is told."""
        return self.tree.first_needed(position - position % ROUTING_TOKENS)

    def first_wanted(self, point: int) -> int:
        """With some to spare, for a request that parts a few tokens earlier."""
        return self.first_kept(max(point - ROUTING_TOKENS, 0))

    def match(self, key: PrefixKey, token_ids: Sequence[int], limit: int) -> WindowTable:
        size = self.block_size

        def wanted(index: int) -> tuple[int, ...]:
            return tuple(token_ids[index * size : min((index + 1) * size, limit)])

        nodes: list[Node] = [self.tree.roots.get(key) or Node(key)]
        path: list[Block] = []
        gap_ends = [0]  # for each length of the path: the index after that of its last gap
        while True:
            tokens = wanted(len(path))
            rivals = closest(nodes[-1].children, tokens), closest(nodes[-1].gaps, tokens)
            block, num_common = max(rivals, key=lambda rival: rival[1])
            if block is None or num_common < size:
                break
            nodes.append(block)
            path.append(block)
            gap_ends.append(len(path) if block.is_gap else gap_ends[-1])
        num_matched = len(path) * size + num_common

        while True:  # back along the path, until the window holds no gap
            child, num_common = closest(nodes.pop().children, wanted(len(path)))
            start = len(path) * size
            if (first_held := self.tree.first_needed(start + num_common)) >= gap_ends.pop():
                break
            path.pop()
        ids, end = [block.id for block in path], start + num_common
        return WindowTable(self, key, end, num_matched, path, ids, child, start, first_held, end)

    def keep(self, block: Block) -> None:
        self.pool.keep(block.id, lambda: self.tree.evict(block), is_expendable=not block.is_wanted)
