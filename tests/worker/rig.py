"""An engine on the fake backend, driven step by step."""

import threading
from collections import defaultdict

from stanchion_worker.cache.prefix_tree import Block
from stanchion_worker.constraints.library import GrammarLibrary
from stanchion_worker.engine.generation import Engine
from stanchion_worker.runner import RunnerTraits
from tests.harness import builders
from tests.harness.plugins.fake_backend import FakeRunner


class Rig:
    def __init__(self, num_blocks=256, block_size=16, step_tokens=512, assets=None, **options):
        assets = assets or builders.assets()
        blobs = options.pop("grammar_blobs", {})
        num_seats = options.pop("num_seats", 256)
        declared = options.pop("traits", {})
        self.runner = options.pop("runner", None) or FakeRunner(
            traits=RunnerTraits(
                backend="fake",
                arithmetic="none",
                vocab_size=assets.vocab_size,
                context_length=8192,
                block_size=block_size,
                num_blocks=num_blocks,
                context_per_token=3000,
                **declared,
            )
        )
        traits = self.runner.traits
        card = builders.card(
            num_blocks=traits.num_blocks,
            block_size=traits.block_size,
            max_step_tokens=step_tokens,
            max_num_sequences=num_seats,
        )
        self._woken = threading.Event()
        library = GrammarLibrary(
            card, assets, lambda key, spec: library.provide(key, blobs[spec], None), self._woken.set
        )
        self.engine = Engine(self.runner, card, assets, library, **options)
        self.pool, self.batcher = self.engine._pool, self.engine._batcher
        [self.paged] = self.batcher._cache.groups
        self.outputs, self.failures = defaultdict(list), {}
        self.hashes = set()
        self.num_steps = 0

    def set_speed(self, tokens_per_s):
        """What the engine measures from now on, however fast this machine is."""
        observe = self.engine._budget.observe
        self.engine._budget.observe = lambda cost, _: observe(cost, cost / tokens_per_s)

    def add(self, prompt_ids, max_tokens=4, **fields):
        attempt = builders.attempt(prompt_ids, max_tokens, **fields)
        self.engine.admit(attempt)
        return attempt.id

    def step(self):
        self._woken.clear()
        has_computed = self.engine.step()
        self.num_steps += has_computed
        self.report = self.engine.take_report()
        for output in self.report.outputs:
            self.outputs[output.sequence_id, output.attempt].append(output)
        self.failures.update(self.report.failures)
        self.hashes = (self.hashes | set(self.report.added_hashes)) - set(
            self.report.removed_hashes
        )
        if self.report.num_held and not has_computed:
            self._woken.wait(0.05)  # spinning would keep the GIL from the mask threads

    def finish(self):
        self.step()
        while self.report.num_held:
            self.step()

    def run(self, prompt_ids, max_tokens=4, **fields):
        attempt_id = self.add(prompt_ids, max_tokens, **fields)
        self.finish()
        return attempt_id

    def tokens(self, attempt_id):
        return [token_id for output in self.outputs[attempt_id] for token_id in output.token_ids]

    def logprobs(self, attempt_id):
        return [entry for output in self.outputs[attempt_id] for entry in output.logprobs]

    def cached(self, attempt_id):
        return self.outputs[attempt_id][0].num_cached_tokens

    def finish_reason(self, attempt_id):
        return self.outputs[attempt_id][-1].finish_reason

    def tables(self):
        return [allocation.tables[0] for allocation in self.batcher.running.values()]

    def check_pool(self):
        """Every block is in exactly one state, and the tree, the holders and the hashes agree."""
        pool, holders = self.pool, defaultdict(int)
        for table in self.tables():
            assert table.ids == [block.id for block in table.blocks]
            for block in table.blocks:
                holders[block] += 1
        assert all(block.num_holders == count for block, count in holders.items())
        ids = [*pool._empty_ids, *pool._evictable, *(block.id for block in holders)]
        assert sorted(ids) == list(range(pool.num_blocks))

        order = {block_id: index for index, block_id in enumerate(pool._evictable)}
        nodes, in_tree = list(self.paged.tree.roots.values()), set()
        assert all(root.children for root in nodes)
        while nodes:
            node = nodes.pop()
            assert [c.token_ids for c in node.children] == sorted(
                c.token_ids for c in node.children
            )
            if isinstance(node, Block):
                in_tree.add(node)
                assert not node.children or len(node.token_ids) == self.paged.block_size
                if node.id in order:
                    assert all(order[c.id] < order[node.id] for c in node.children)
            nodes += node.children
        unheld = in_tree - holders.keys()
        assert sorted(order) == sorted(block.id for block in unheld)
        assert self.hashes == {each for block in in_tree for each in block.hashes}
