"""The prefix tree of a group with a window, in which a block may be evicted before its children.

Its node then stays as a gap, which leads to them. The group can resume wherever the window holds
no gap, and reports the routing hashes of just those places.
"""

from collections.abc import Sequence

from stanchion_shared.wire.hashing import ROUTING_TOKENS
from stanchion_worker.cache.hash_journal import HashJournal
from stanchion_worker.cache.prefix_tree import Block, PrefixTree, closest, link, unlink
from stanchion_worker.plan import Window


class WindowTree(PrefixTree):
    def __init__(self, journal: HashJournal, window: Window, block_size: int) -> None:
        self.roots = {}
        self.window = window
        self._block_size = block_size
        self._hashes = journal.add_group(self._settle)
        # Blocks that became gaps or filled one. A step evicts whole runs, so it pays to wait.
        self._unsettled: list[Block] = []

    def first_needed(self, position: int) -> int:
        """The index of the first block that a sequence must hold to go on from there.

        The last full block always counts, since the next one has to hang on it.
        """
        size = self._block_size
        return max(min(self.window.start(position) // size, position // size - 1), 0)

    def extend(
        self, block: Block, previous: Block | None, token_ids: Sequence[int], start: int, end: int
    ) -> None:
        if block.parent is None:
            block.index = start // self._block_size
            block.gap_end = previous.gap_end if previous else 0
        super().extend(block, previous, token_ids, start, end)
        if end - start == self._block_size and block.parent:
            gap, num_common = closest(block.parent.gaps, block.token_ids)
            if gap and num_common == self._block_size:
                self._fill(gap, block)

    def evict(self, block: Block) -> None:
        if block.parent and (block.children or block.gaps):
            unlink(block.parent.children, block)
            link(block.parent.gaps, block)
            block.is_gap = True
            self._report(block)
            self._unsettled.append(block)
        else:
            self.remove(block)

    def _fill(self, gap: Block, block: Block) -> None:
        unlink(gap.parent.gaps if gap.parent else [], gap)
        block.children, block.gaps, gap.children, gap.gaps = gap.children, gap.gaps, [], []
        for child in (*block.children, *block.gaps):
            child.parent = block
        self._unsettled.append(block)

    def _settle(self) -> None:
        """Beyond a window's length a change no longer matters, and `gap_end` may stay stale."""
        reach = self.window.size // self._block_size + 2
        while self._unsettled:
            parents = [changed := self._unsettled.pop()]
            while parents:
                parent = parents.pop()
                for child in parent.children:
                    child.gap_end = child.index if parent.is_gap else parent.gap_end
                    self._report(child)
                if parent.index < changed.index + reach:
                    parents += parent.children

    def _resumable(self, block: Block) -> list[bytes]:
        first_run = block.index * self._block_size // ROUTING_TOKENS + 1
        return [
            routing_hash
            for run, routing_hash in enumerate(() if block.is_gap else block.hashes, first_run)
            if self.first_needed(run * ROUTING_TOKENS) >= block.gap_end
        ]
