"""A fake backend with windows and a recurrent state in one pool. It draws as `FakeRunner` does.

Each slot holds the digest of all tokens up to it, so every group and the state must agree.
"""

from tests.harness.plugins.fake_backend import FakeRunner


class LayeredRunner(FakeRunner):
    def __init__(self, traits):
        super().__init__(traits=traits)
        self.blocks = {}  # id -> (whose it is, its content by offset)
        self.wrong_reads = []
        self.paged = [group for group in traits.groups if not group.cross_length]

    def forward(self, plan):
        self._misbehave(plan.token_ids)
        for copy in plan.copies:
            owner, content = self.blocks[copy.source]
            self.blocks[copy.destination] = owner, dict(content)
        digests, tokens = [], iter(plan.token_ids)
        # All writes come first, as if the chunks ran at once.
        before = [self._digest_before(chunk) for chunk in plan.chunks]
        for chunk, digest in zip(plan.chunks, before, strict=True):
            slots = {write.end: write.slot for write in chunk.state_writes}
            for position in range(chunk.start, chunk.start + chunk.num_tokens):
                previous, token_id = digest, next(tokens)
                digest += hash((digest, token_id))
                digests.append((digest, token_id))
                for group in range(len(self.paged)):
                    self._write(*self._place(chunk, group, position), (previous, digest))
                for index, block_id in enumerate(slots.get(position + 1, ())):
                    self._write(block_id, ("state", index), 0, digest)
        for chunk, digest in zip(plan.chunks, before, strict=True):
            self._check(chunk, digest)
        self.rows = [digests[row] for row in plan.logit_rows]
        self.num_computed_tokens += len(plan.token_ids)

    def _digest_before(self, chunk):
        entry = self._read(*self._place(chunk, 0, chunk.start - 1)) if chunk.start else (0, 0)
        return entry[1] if entry else 0

    def _check(self, chunk, digest):
        if self.traits.blocks_per_state:
            state = [self._read(x, ("state", i), 0) for i, x in enumerate(chunk.state or ())]
            if state != [digest] * self.traits.blocks_per_state * bool(chunk.start):
                self.wrong_reads.append((chunk, "state"))
        for group, shape in enumerate(self.paged):
            first, expected = shape.window.start(chunk.start) if shape.window else 0, digest
            for position in reversed(range(first, chunk.start)):
                entry = self._read(*self._place(chunk, group, position))
                if entry is None or entry[1] != expected:
                    self.wrong_reads.append((chunk, group, position))
                    break
                expected = entry[0]

    def _place(self, chunk, group, position):
        index, offset = divmod(position, self.traits.groups[group].block_size)
        return chunk.table(group)[index], group, offset

    def _read(self, block_id, owner, offset):
        actual, content = self.blocks.get(block_id, (None, {}))
        return content.get(offset) if actual == owner else None

    def _write(self, block_id, owner, offset, value):
        if self.blocks.get(block_id, (None,))[0] != owner:
            self.blocks[block_id] = owner, {}
        self.blocks[block_id][1][offset] = value
