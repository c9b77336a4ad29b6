"""Decode steps as torch-npu's graphs.

Attention takes its contexts' lengths as lists on the host, which a capture would freeze. So
torch-npu holds each attention of a replay back until it has been issued anew, with the step's.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.device_errors import summary
from stanchion_worker.backends.graphs import MAX_ROWS, Bucket, Graphs
from stanchion_worker.backends.npu.input_buffer import InputBuffer
from stanchion_worker.backends.npu.pages import MAX_LONE_CONTEXT, count_pages
from stanchion_worker.backends.npu.storage import PagedStorage
from stanchion_worker.backends.slots import adapters_of, group_chunks, open_runs, positions_of
from stanchion_worker.plan import StepPlan
from stanchion_worker.runner import DeviceError
from stanchion_worker.shard import Shard

_LENGTHS = "actual_seq_lengths_kv", "actual_seq_kvlen"  # in the operation's two versions


class Inputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    adapter_slots: Tensor | None
    lengths: list[list[int]]  # of the contexts, by storage


class NpuGraphs(Graphs[Inputs]):
    def __init__(
        self,
        compute: Callable[[Inputs], Tensor],
        geometry: Geometry,
        storages: Sequence[PagedStorage],
        device: torch.device,
        shard: Shard,
    ) -> None:
        """`compute` gives the logits of every row."""
        own = min((storage.paging.capacity for storage in storages), default=sys.maxsize)
        self._capacity = shard.least(own)
        self._cross_length = max((x.cross_length or 1 for x in geometry.layers), default=1)
        # In a graph's check two rows list all pages of cross-attention, and the others one each.
        max_rows = max(self._capacity - 2 * (count_pages(self._cross_length) - 1), 1)
        super().__init__(compute, geometry, device, max_rows)
        self._storages = storages
        self._words = InputBuffer((3 * MAX_ROWS,), torch.long, device)  # the tensors of `Inputs`
        self._pool = torch_npu.npu.graph_pool_handle()
        self._graphs: dict[Bucket, Any] = {}
        self._callers: list[int] = []  # for each attention of a step, its storage's index

    def covers(self, plan: StepPlan) -> bool:
        """One call must list all pages. This overlooks windows, in which stages may differ."""
        ends = (chunk.start + chunk.num_tokens for chunk in plan.chunks)
        if not super().covers(plan) or max(ends) > MAX_LONE_CONTEXT:
            return False
        if any(map(open_runs, plan.chunks)):
            return False
        listed = (
            x.num_tokens * count_pages(max(x.start + x.num_tokens, self._cross_length))
            for x in plan.chunks
        )
        return sum(listed) + self._bucket(plan).num_rows - len(plan.token_ids) <= self._capacity

    def replay(self, plan: StepPlan) -> Tensor:
        bucket = self._bucket(plan)
        inputs = self._load(plan, bucket)
        # The last replay must be over before its attentions are rewritten.
        torch.get_device_module(self._device).synchronize()
        self._graphs[bucket].replay()
        try:
            self._update(bucket, inputs)  # while the first layers run
        except RuntimeError as error:
            raise DeviceError(
                f"a graph waits for an attention that failed ({summary(error)}); "
                "--enforce-eager uses no graphs"
            ) from error
        return self._logits[: len(plan.token_ids)].clone()

    def _load(self, plan: StepPlan, bucket: Bucket) -> Inputs:
        zeros = [0] * (bucket.num_rows - len(plan.token_ids))
        parts = plan.token_ids, positions_of(plan.chunks), adapters_of(plan.chunks)
        words = self._words.load(torch.tensor([x for part in parts for x in part + zeros]))
        token_ids, positions, adapter_slots = words.chunk(len(parts))
        lengths = [
            storage.begin_padded(group_chunks(plan.chunks, group), bucket.num_rows)
            for group, storage in enumerate(self._storages)
        ]
        return Inputs(token_ids, positions, adapter_slots if bucket.has_adapters else None, lengths)

    @contextmanager
    def _recording(self, bucket: Bucket) -> Iterator[None]:
        self._graphs[bucket], self._callers = torch_npu.npu.NPUGraph(), []
        for index, storage in enumerate(self._storages):
            storage.on_call = partial(self._callers.append, index)
        failure = None
        try:
            with torch_npu.npu.graph(self._graphs[bucket], self._pool, auto_dispatch_capture=True):
                try:
                    yield
                except RuntimeError as error:
                    failure = error
        except RuntimeError as error:
            # torch-npu then stays in its capturing mode, where an eager attention would never end.
            raise StartupError(
                f"torch-npu cannot capture a graph ({summary(failure or error)}); "
                "give --enforce-eager"
            ) from error
        finally:
            for storage in self._storages:
                storage.on_call = None
        if failure:
            raise failure

    def _try_out(self, bucket: Bucket, inputs: Inputs) -> None:
        """In this order, an update that raises leaves no replay waiting for it."""
        torch.get_device_module(self._device).synchronize()
        self._update(bucket, inputs)
        self._graphs[bucket].replay()

    def _update(self, bucket: Bucket, inputs: Inputs) -> None:
        if self._callers:
            by_storage = [dict.fromkeys(_LENGTHS, lengths) for lengths in inputs.lengths]
            self._graphs[bucket].update([by_storage[index] for index in self._callers])
