"""Several groups in one pool. The engine's tests cover a single paged group in depth."""

import random

import pytest

from stanchion_shared.wire.hashing import PrefixKey, routing_hashes
from stanchion_worker.cache.block_pool import BlockPool
from stanchion_worker.cache.hash_journal import HashJournal
from stanchion_worker.cache.kv_cache import KVCache
from stanchion_worker.cache.paged_group import PagedGroup
from stanchion_worker.cache.prefix_tree import PrefixTree
from stanchion_worker.cache.return_points import ReturnPoints
from stanchion_worker.cache.state_group import StateGroup

KEY = PrefixKey("model", "salt", "weights")


def paged(pool, block_size):
    return PagedGroup(pool, PrefixTree(HashJournal()), block_size)


def run(cache, token_ids, key=KEY, points=None):
    hit = cache.match(key, token_ids, len(token_ids) - 1, points)
    assert cache.reserve(hit, len(token_ids), 0) is not None
    hit.chunk(hit.num_cached_tokens, len(token_ids), len(token_ids))
    cache.commit(hit, token_ids, len(token_ids))
    cache.release(hit)
    return hit.num_cached_tokens


@pytest.mark.parametrize("field", PrefixKey._fields)
def test_every_field_of_the_key_keeps_prefixes_apart(field):
    pool = BlockPool(16)
    cache, prompt = KVCache(pool, [paged(pool, 4)]), list(range(10))
    run(cache, prompt)
    assert run(cache, prompt, KEY._replace(**{field: "other"})) == 0
    assert run(cache, prompt) == 9


def test_routing_hashes_are_those_of_earlier_releases_whatever_the_weights():
    for weights_id in ("", "weights"):
        [digest] = routing_hashes(PrefixKey("model", "salt", weights_id), range(16))
        assert digest.hex() == "7d692fddbad59ed06c7a37535198363e"


@pytest.mark.parametrize(("alignment", "expected"), [(1, 22), (4, 12), (5, 0)])
def test_a_hit_ends_where_every_group_can_resume(alignment, expected):
    pool, prompt = BlockPool(64), list(range(31))
    states = StateGroup(pool, HashJournal().add_group(), 2)
    cache = KVCache(pool, [paged(pool, 16), paged(pool, 4)], states, alignment)
    run(cache, prompt, points=ReturnPoints({12, 22}))
    assert run(cache, prompt) == expected


def test_room_is_made_in_all_groups_or_in_none():
    pool = BlockPool(5)
    cache = KVCache(pool, [paged(pool, 4), paged(pool, 4)])
    hit = cache.match(KEY, [1, 2], 1)
    assert cache.reserve(hit, 9, 0) is None
    assert cache.reserve(hit, 8, 0) == []
    assert not cache.grow(hit, 9)
    assert ([len(table.ids) for table in hit.tables], pool.num_free) == ([2, 2], 1)


@pytest.mark.parametrize("seed", range(20))
def test_groups_that_evict_each_other_never_read_a_wrong_slot(seed):
    rng = random.Random(seed)
    pool, sizes = BlockPool(rng.choice([9, 14, 40])), [4, 3, 4]
    cache = KVCache(pool, [paged(pool, size) for size in sizes])
    memory, running, num_reused = {}, [], 0  # by block and offset: the group and the prefix
    for _ in range(400):
        token_ids = rng.choices([1, 2], [4, 1], k=rng.randint(1, 9))
        hit = cache.match(KEY, token_ids, len(token_ids) - 1)
        while (copies := cache.reserve(hit, len(token_ids), 0)) is None:
            cache.release(running.pop(rng.randrange(len(running))))
            hit = cache.match(KEY, token_ids, len(token_ids) - 1)
        for copy in copies:
            for offset in range(copy.num_tokens):
                memory[copy.destination, offset] = memory[copy.source, offset]
        for group, (table, size) in enumerate(zip(hit.tables, sizes, strict=True)):
            for position in range(len(token_ids)):
                slot = table.ids[position // size], position % size
                if position < hit.num_cached_tokens:
                    assert memory[slot] == (group, token_ids[: position + 1])
                memory[slot] = group, token_ids[: position + 1]
        cache.commit(hit, token_ids, len(token_ids))
        running.append(hit)
        num_reused += hit.num_cached_tokens
    for allocation in running:
        cache.release(allocation)
    assert num_reused > 100
    assert pool.num_free == pool.num_blocks
