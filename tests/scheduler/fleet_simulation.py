"""Replays a Mooncake trace through the real placer, index and block pool, on a simulated clock."""

import heapq
import itertools
import json
from collections import deque
from dataclasses import dataclass

from stanchion_scheduler.placement import Placer
from stanchion_shared.hints import MemoryHints
from stanchion_shared.wire.hashing import PrefixKey, routing_hashes
from stanchion_shared.wire.messages import Load
from stanchion_worker.cache.block_pool import BlockPool
from stanchion_worker.cache.hash_journal import HashJournal
from stanchion_worker.cache.kv_cache import KVCache
from stanchion_worker.cache.paged_group import PagedGroup
from stanchion_worker.cache.prefix_tree import PrefixTree
from stanchion_worker.service.cache_feed import CacheFeed
from tests.harness import builders

NUM_BLOCKS = 1024
TOKENS_PER_S = 1000
KEY = PrefixKey("model")


def read_trace(path, num_shared_blocks=0):
    """Returns (arrival in seconds, token ids), with 16 tokens for each hash id."""
    requests = []
    for line in path.read_text().splitlines():
        record = json.loads(line)
        ids = [*range(num_shared_blocks), *(id_ + num_shared_blocks for id_ in record["hash_ids"])]
        requests.append((record["timestamp"] / 1000, [id_ for id_ in ids for _ in range(16)]))
    return requests


@dataclass
class Outcome:
    hit_rate: float
    imbalance: float  # the busiest worker's computed tokens over the mean


class Worker:
    """Computes one prompt at a time."""

    def __init__(self, name, num_blocks):
        self.name = name
        pool, self.journal = BlockPool(num_blocks), HashJournal()
        self.cache = KVCache(pool, [PagedGroup(pool, PrefixTree(self.journal), 16)])
        self.feed = CacheFeed(name, name)
        self.queue = deque()  # (token ids, the scheduler's estimate of the uncached ones)
        self.num_computed_tokens = 0
        self.last_serial = 0

    def compute(self, token_ids):
        hit = self.cache.match(KEY, token_ids, len(token_ids) - 1)
        self.cache.reserve(hit, len(token_ids), 0)
        self.cache.commit(hit, token_ids, len(token_ids))
        self.cache.release(hit)
        self.feed.note(*self.journal.take_changes())
        self.num_computed_tokens += len(token_ids) - hit.num_cached_tokens
        return (len(token_ids) - hit.num_cached_tokens) / TOKENS_PER_S


def _outcome(requests, workers):
    computed = [worker.num_computed_tokens for worker in workers]
    total = sum(len(token_ids) for _, token_ids in requests)
    return Outcome(1 - sum(computed) / total, max(computed) * len(computed) / sum(computed))


def round_robin(requests, num_workers, num_blocks=NUM_BLOCKS):
    workers = [Worker(str(index), num_blocks) for index in range(num_workers)]
    for (_, token_ids), worker in zip(requests, itertools.cycle(workers)):
        worker.compute(token_ids)
    return _outcome(requests, workers)


def pooled(requests, num_workers):
    return round_robin(requests, 1, NUM_BLOCKS * num_workers)


async def routed(requests, num_workers):
    clock = builders.Clock()
    hints, placer = MemoryHints(clock), Placer(clock, itertools.count(1).__next__)
    workers = {str(index): Worker(str(index), NUM_BLOCKS) for index in range(num_workers)}
    for name, worker in workers.items():
        placer.add(name, builders.card(boot_id=name, context_length=16 * NUM_BLOCKS))
        await hints.apply(*worker.feed.snapshot())
    # A prompt is an arrival, and a worker's name the end of its current prompt.
    events = [(at, index, token_ids) for index, (at, token_ids) in enumerate(requests)]
    order, waiting = itertools.count(len(events)), deque()

    def start_next(worker):
        done_at = clock.now + worker.compute(worker.queue[0][0])
        heapq.heappush(events, (done_at, next(order), worker.name))

    while events:
        clock.now, _, event = heapq.heappop(events)
        if isinstance(event, list):
            waiting.append(event)
        else:
            worker = workers[event]
            worker.queue.popleft()
            for change in worker.feed.changes():
                assert await hints.apply(change)
            pending = sum(estimate for _, estimate in worker.queue)
            load = Load(num_waiting=len(worker.queue), num_pending_tokens=pending)
            placer.report(worker.name, load, worker.last_serial)
            if worker.queue:
                start_next(worker)
        while waiting and placer.num_free_slots:
            token_ids = waiting.popleft()
            hashes = routing_hashes(KEY, token_ids)
            [matches] = await hints.match([hashes])
            placement = placer.place(builders.attempt(token_ids, 1), matches)
            worker = workers[placement.worker.id]
            await hints.record([(worker.name, hashes[matches.get(worker.name, 0) :])])
            worker.queue.append((token_ids, placement.num_uncached_tokens))
            worker.last_serial = placement.serial
            if len(worker.queue) == 1:
                start_next(worker)
    return _outcome(requests, workers.values())
