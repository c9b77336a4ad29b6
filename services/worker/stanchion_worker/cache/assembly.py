"""Makes the cache that a runner's traits call for."""

from bisect import bisect_right

from stanchion_worker.cache.block_pool import BlockPool
from stanchion_worker.cache.cross_group import CrossGroup
from stanchion_worker.cache.hash_journal import HashJournal
from stanchion_worker.cache.kv_cache import KVCache
from stanchion_worker.cache.paged_group import PagedGroup
from stanchion_worker.cache.prefix_tree import PrefixTree
from stanchion_worker.cache.state_group import MAX_SLOTS_NEEDED, StateGroup
from stanchion_worker.cache.window_group import WindowGroup
from stanchion_worker.cache.window_tree import WindowTree
from stanchion_worker.runner import GroupShape, RunnerTraits

_MIN_RETURN_INTERVAL = 512


def build_cache(
    traits: RunnerTraits, max_step_tokens: int, journal: HashJournal, reuses_prefixes: bool = True
) -> KVCache:
    pool, states = BlockPool(traits.num_blocks), None
    if traits.blocks_per_state:
        states = StateGroup(pool, journal.add_group(), traits.blocks_per_state, reuses_prefixes)
    groups = [
        WindowGroup(
            pool, WindowTree(journal, x.window, x.block_size), x.block_size, max_step_tokens
        )
        if x.window
        else PagedGroup(pool, PrefixTree(journal), x.block_size)
        for x in _shapes(traits)
    ]
    interval = None if traits.resumes_anywhere else _return_interval(traits)
    size = _cross_blocks(traits)
    cross = CrossGroup(pool, journal, size, reuses_prefixes) if size else None
    return KVCache(pool, groups, states, traits.resume_alignment, reuses_prefixes, interval, cross)


def pool_limit(traits: RunnerTraits, max_step_tokens: int) -> int:
    """The most tokens that a sequence can reach if it has the pool to itself."""
    groups = build_cache(traits, max_step_tokens, HashJournal()).groups
    return bisect_right(
        range(1, traits.context_length + 1),
        traits.num_blocks - MAX_SLOTS_NEEDED * traits.blocks_per_state - _cross_blocks(traits),
        key=lambda num_tokens: sum(group.max_blocks(num_tokens) for group in groups),
    )


def _shapes(traits: RunnerTraits) -> tuple[GroupShape, ...]:
    """Of the groups that keep tokens."""
    return tuple(x for x in traits.groups if not x.cross_length) or (GroupShape(traits.block_size),)


def _cross_blocks(traits: RunnerTraits) -> int:
    return sum(-(-x.cross_length // x.block_size) for x in traits.groups if x.cross_length)


def _return_interval(traits: RunnerTraits) -> int:
    """Such that what a return point keeps is half of what the tokens between two take."""
    shapes = _shapes(traits)
    kept = traits.blocks_per_state + sum(x.window.size / x.block_size for x in shapes if x.window)
    growing = [x for x in shapes if not x.window] or shapes
    interval = int(2 * kept / sum(1 / x.block_size for x in growing))
    return max(interval - interval % _MIN_RETURN_INTERVAL, _MIN_RETURN_INTERVAL)
