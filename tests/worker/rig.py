"""An engine on the fake backend, driven step by step."""

import threading
from collections import Counter, defaultdict
from itertools import chain

from stanchion_worker.cache.assembly import pool_limit
from stanchion_worker.cache.prefix_tree import Block
from stanchion_worker.constraints.library import GrammarLibrary
from stanchion_worker.engine.generation import Engine
from stanchion_worker.runner import RunnerTraits
from tests.harness import builders
from tests.harness.plugins.fake_backend import FakeRunner
from tests.worker.layered_runner import LayeredRunner


class Rig:
    def __init__(self, num_blocks=256, block_size=16, step_tokens=512, assets=None, **options):
        assets = assets or builders.assets()
        blobs = options.pop("grammar_blobs", {})
        num_seats = options.pop("num_seats", 256)
        context_length = options.pop("context_length", 8192)
        declared = options.pop("traits", {})
        fake = LayeredRunner if "groups" in declared else FakeRunner
        self.runner = options.pop("runner", None) or fake(
            traits=RunnerTraits(
                backend="fake",
                arithmetic="none",
                vocab_size=assets.vocab_size,
                context_length=context_length,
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
            context_length=context_length,
            pool_limit=pool_limit(traits, step_tokens),
            max_step_tokens=step_tokens,
            max_num_sequences=num_seats,
            **options.pop("card", {}),
        )
        self._woken = threading.Event()
        library = GrammarLibrary(
            card, assets, lambda key, spec: library.provide(key, blobs[spec], None), self._woken.set
        )
        self.engine = Engine(self.runner, card, assets, library, **options)
        self.pool, self.batcher = self.engine._pool, self.engine._batcher
        self.card, self.cache = card, self.batcher._cache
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
        if self.report.num_held and not has_computed and self._awaits_threads():
            self._woken.wait(0.05)  # spinning would keep the GIL from the mask threads

    def _awaits_threads(self):
        return True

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

    def check_pool(self):
        """Every block is in exactly one state, and the trees, the holders and the hashes agree."""
        pool, allocations = self.pool, list(self.batcher.running.values())
        groups = [
            _paged_blocks(group, [each.paged[index] for each in allocations])
            for index, group in enumerate(self.cache.groups)
        ]
        if self.cache.states:
            groups.append(_state_blocks(self.cache.states, [each.state for each in allocations]))
        held, cached, hashes = zip(*groups, strict=True)
        evictable = [*pool._expendable, *pool._evictable, *pool._claimed, *pool._pinned]
        assert pool._claims.keys() <= {each.points for each in allocations}
        for block_id in evictable:
            count = len(pool._claimants.get(block_id, ()))
            assert (block_id in pool._claimed, block_id in pool._pinned) == (count == 1, count > 1)
        assert sorted(chain(pool._empty_ids, evictable, *held)) == list(range(pool.num_blocks))
        assert sorted(evictable) == sorted(chain(*cached))
        assert self.hashes == set.intersection(*hashes)


def _paged_blocks(group, tables):
    """The ids that are held, those that are only cached, and the hashes at which it can resume."""
    holders = Counter(block for table in tables for block in table.blocks[table.first_held :])
    assert all(table.ids == [block.id for block in table.blocks] for table in tables)
    assert all(block.num_holders == count for block, count in holders.items())
    window = getattr(group.tree, "window", None)
    order = {block_id: index for index, block_id in enumerate(group.pool._evictable)}
    nodes, cached, hashes = [(root, 0, 0) for root in group.tree.roots.values()], [], set()
    while nodes:
        node, end, gap_end = nodes.pop()
        for siblings in (node.children, node.gaps):
            assert [c.token_ids for c in siblings] == sorted(c.token_ids for c in siblings)
            assert all(c.parent is node and c.is_gap == (siblings is node.gaps) for c in siblings)
        if not isinstance(node, Block) or node.is_gap:
            assert node.children or node.gaps
            assert node not in holders
            gap_end = end // group.block_size
        else:
            assert not node.children or len(node.token_ids) == group.block_size
            if node not in holders:
                cached.append(node.id)
                assert window or all(order[c.id] < order[node.id] for c in node.children)
            for run, each in enumerate(node.hashes, (end - len(node.token_ids)) // 16 + 1):
                if not window or group.tree.first_needed(run * 16) >= gap_end:
                    hashes.add(each)
        nodes += [(c, end + len(c.token_ids), gap_end) for c in node.children + node.gaps]
    return [block.id for block in holders], cached, hashes


def _state_blocks(group, tables):
    holders = Counter(table.snapshot for table in tables if table.snapshot)
    slots = [table.slot for table in tables if table.slot and not table.snapshot]
    slots += [slot for table in tables for slot in table.spares] + [n.slot for n in holders]
    nodes, cached, hashes = list(group.tree.roots.values()), [], set()
    while nodes:
        node = nodes.pop()
        assert node.slot or node.children
        assert node.num_holders == holders[node]
        if node.slot:
            cached += [] if node.num_holders else node.slot
            hashes |= {node.routing_hash} - {None}
        nodes += node.children.values()
    return list(chain(*slots)), cached, hashes
