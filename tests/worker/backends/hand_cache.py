"""Plans steps for any runner, and spoils every block that the contract lets hold any bytes."""

import random
from collections import Counter

import torch

from stanchion_worker.plan import BlockCopy, Chunk, StateWrite, StepPlan
from stanchion_worker.runner import GroupShape

_SPOILT = 0  # the block whose bytes the others get
_NUM_SHUFFLED = 32


def ranks_of(runner):
    return getattr(runner, "runners", [runner])


class Pool:
    def __init__(self, runner, seed=0):
        self.runner, self.traits = runner, runner.traits
        self.groups = self.traits.groups or (GroupShape(self.traits.block_size),)
        self._rng = random.Random(seed)
        self._free, self._num_used = [], 1
        self._holders, self._copies = Counter(), []
        for rank in ranks_of(runner):
            # NaN in every float type. Without the bytes at hand, they are merely wrong.
            backend = getattr(rank, "_backend", None)
            shared = getattr(getattr(backend, "_portable", backend), "_pool", None)
            if shared is not None:
                with torch.inference_mode():
                    shared[_SPOILT] = 255

    def take(self):
        if not self._free:
            more = range(self._num_used, self.traits.num_blocks)[:_NUM_SHUFFLED]
            assert more, "the runner's pool is too small for this test"
            self._free, self._num_used = self._rng.sample(more, len(more)), more.stop
        block = self._free.pop()
        self.copy(_SPOILT, block, self.traits.block_size)
        return self.hold([block])[0]

    def hold(self, blocks):
        self._holders.update(blocks)
        return list(blocks)

    def release(self, blocks):
        for block in blocks:
            self._holders[block] -= 1
            if block != _SPOILT and not self._holders[block]:
                self.copy(_SPOILT, block, self.traits.block_size)
                self._free.append(block)

    def copy(self, source, destination, num_tokens):
        self._copies.append(BlockCopy(source, destination, num_tokens))

    def step(self, token_ids, chunks, logit_rows):
        copies, self._copies = self._copies, []
        self.runner.forward(StepPlan(token_ids, chunks, copies, list(logit_rows)))
        return self.runner.logits.cpu().clone()


class Sequence:
    """It has at most one chunk in a step."""

    def __init__(self, pool):
        self._pool = pool
        self.length = 0
        self._tables = [[] for _ in pool.groups]
        self._states = {}  # by position

    def chunk(self, count, *, snapshot=None, num_rejected=0):
        """Of `count` tokens, and then some that the next chunk overwrites."""
        pool, start = self._pool, self.length
        self.length += count
        for group, table in zip(pool.groups, self._tables, strict=True):
            num_stale = group.window.start(start) // group.block_size if group.window else 0
            pool.release(table[:num_stale])
            table[:num_stale] = [_SPOILT] * num_stale
            while len(table) * group.block_size < self.length + num_rejected:
                table.append(pool.take())
        for position in self._states.keys() - {start}:
            pool.release(self._states.pop(position))
        ends = {self.length, self.length + num_rejected, snapshot or self.length}
        writes = tuple(
            StateWrite(end, [pool.take() for _ in range(pool.traits.blocks_per_state)])
            for end in sorted(ends)
            if pool.traits.blocks_per_state and start < end <= self.length + num_rejected
        )
        self._states |= {write.end: write.slot for write in writes}
        first, *further = map(list, self._tables)
        state = self._states.get(start)
        return Chunk(start, count + num_rejected, first, tuple(further), state, writes)

    def fork(self, length):
        """At the last chunk's snapshot, or at its end."""
        pool, other = self._pool, Sequence(self._pool)
        other.length = length
        for group, table, copy in zip(pool.groups, self._tables, other._tables, strict=True):
            num_shared, num_copied = divmod(length, group.block_size)
            copy += pool.hold(table[:num_shared])
            if num_copied:
                copy.append(pool.take())
                pool.copy(table[num_shared], copy[-1], num_copied)
        if pool.traits.blocks_per_state:
            other._states[length] = pool.hold(self._states[length])
        return other
