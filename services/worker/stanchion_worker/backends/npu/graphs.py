"""Decode steps as torch-npu's graphs.

Attention takes its contexts' lengths as lists on the host, which a capture would freeze. So
torch-npu holds each attention of a replay back until it has been issued anew, with the step's.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch_npu
from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.device_errors import summary
from stanchion_worker.backends.graphs import MAX_ROWS, Graphs
from stanchion_worker.backends.npu.input_buffer import InputBuffer
from stanchion_worker.backends.npu.pages import MAX_LONE_CONTEXT, count_pages
from stanchion_worker.backends.npu.storage import PagedStorage
from stanchion_worker.backends.slots import group_chunks
from stanchion_worker.plan import StepPlan
from stanchion_worker.runner import DeviceError
from stanchion_worker.shard import Shard

_LENGTHS = "actual_seq_lengths_kv", "actual_seq_kvlen"  # in the operation's two versions

Inputs = tuple[Tensor, list[list[int]]]  # token ids, and each storage's lengths


class NpuGraphs(Graphs[Inputs]):
    def __init__(
        self,
        compute: Callable[[Tensor], Tensor],
        geometry: Geometry,
        storages: Sequence[PagedStorage],
        device: torch.device,
        shard: Shard,
    ) -> None:
        """`compute` takes the token ids, and gives the logits of every row."""
        own = min((storage.paging.capacity for storage in storages), default=sys.maxsize)
        self._capacity = shard.least(own)
        super().__init__(lambda inputs: compute(inputs[0]), geometry, device, self._capacity)
        self._storages = storages
        self._token_ids = InputBuffer((MAX_ROWS,), torch.long, device)
        self._pool = torch_npu.npu.graph_pool_handle()
        self._graphs: dict[int, Any] = {}
        self._callers: list[int] = []  # for each attention of a step, its storage's index

    def covers(self, plan: StepPlan) -> bool:
        """One call must list all pages. This overlooks windows, in which stages may differ."""
        ends = (chunk.start + chunk.num_tokens for chunk in plan.chunks)
        if not super().covers(plan) or max(ends) > MAX_LONE_CONTEXT:
            return False
        listed = (x.num_tokens * count_pages(x.start + x.num_tokens) for x in plan.chunks)
        return sum(listed) + self._bucket(plan) - len(plan.token_ids) <= self._capacity

    def replay(self, plan: StepPlan) -> Tensor:
        size = self._bucket(plan)
        inputs = self._load(plan, size)
        # The last replay must be over before its attentions are rewritten.
        torch.get_device_module(self._device).synchronize()
        self._graphs[size].replay()
        try:
            self._update(size, inputs)  # while the first layers run
        except RuntimeError as error:
            raise DeviceError(
                f"a graph waits for an attention that failed ({summary(error)}); "
                "--enforce-eager uses no graphs"
            ) from error
        return self._logits[: len(plan.token_ids)].clone()

    def _load(self, plan: StepPlan, size: int) -> Inputs:
        padded = plan.token_ids + [0] * (size - len(plan.token_ids))
        lengths = [
            storage.begin_padded(group_chunks(plan.chunks, group), size)
            for group, storage in enumerate(self._storages)
        ]
        return self._token_ids.load(torch.tensor(padded)), lengths

    @contextmanager
    def _recording(self, size: int) -> Iterator[None]:
        self._graphs[size], self._callers = torch_npu.npu.NPUGraph(), []
        for index, storage in enumerate(self._storages):
            storage.on_call = partial(self._callers.append, index)
        failure = None
        try:
            with torch_npu.npu.graph(self._graphs[size], self._pool, auto_dispatch_capture=True):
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

    def _try_out(self, size: int, inputs: Inputs) -> None:
        """In this order, an update that raises leaves no replay waiting for it."""
        torch.get_device_module(self._device).synchronize()
        self._update(size, inputs)
        self._graphs[size].replay()

    def _update(self, size: int, inputs: Inputs) -> None:
        if self._callers:
            by_storage = [dict.fromkeys(_LENGTHS, lengths) for lengths in inputs[1]]
            self._graphs[size].update([by_storage[index] for index in self._callers])
