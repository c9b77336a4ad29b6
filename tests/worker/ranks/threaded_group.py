"""A group whose ranks are threads. They talk over real gloo, and torch is imported only once."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from stanchion_worker.ranks import collectives
from stanchion_worker.ranks.link import LOOPBACK
from tests.worker.backends.stepping import load


class ThreadedGroup:
    """Looks like a `ModelRunner`."""

    def __init__(
        self,
        backend,
        folder,
        num_ranks,
        load=load,
        num_stages=1,
        has_whole_experts=False,
        **options,
    ):
        """`num_ranks` counts those of all stages."""
        store, cpu = torch.distributed.HashStore(), torch.device("cpu")
        options = {"kv_cache_bytes": 2**23} | options

        def load_rank(rank):
            shard = collectives.join(store, rank, num_ranks, LOOPBACK, cpu, num_stages)
            shard = replace(shard, has_whole_experts=has_whole_experts)
            return load(backend, folder, shard=shard, **options)

        self._threads = ThreadPoolExecutor(num_ranks)
        self.runners = list(self._threads.map(load_rank, range(num_ranks)))
        self.traits, self.sample = self.runners[0].traits, self.runners[0].sample

    def forward(self, plan):
        list(self._threads.map(lambda runner: runner.forward(plan), self.runners))

    @property
    def logits(self):
        return self.runners[0].logits
