"""Decode steps as CUDA graphs, one for each bucket of batch sizes.

A graph replays fixed launches on fixed addresses. So all graphs read their step from one buffer,
in a layout whose offsets depend on the bucket alone, and write their logits to another. Nothing
else outlives a replay, which lets them share a memory pool in any order.

A graph holds its step's exchanges. NCCL then needs all ranks to replay the graphs that they
captured together, so a bucket depends on nothing but the plan's rows.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda.layout import Inputs, Tiling, lay_out_padded
from stanchion_worker.backends.device_errors import summary
from stanchion_worker.backends.transfers import staged
from stanchion_worker.plan import Chunk, StepPlan

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_CHUNK_TOKENS = 8  # a token and its draft; in a graph, each of them reads the context anew
_NOTHING = StepPlan([], [], [], [])


class CaptureError(RuntimeError):
    """All ranks raise it at the same point, with no exchange left open."""


class DecodeGraphs:
    def __init__(
        self,
        compute: Callable[[Inputs], Tensor],
        geometry: Geometry,
        tilings: Sequence[Tiling],
        device: torch.device,
        all_ranks: Callable[[bool], bool],
    ) -> None:
        """Captures `compute`, and checks each graph against it. Writes a block for each group."""
        self._tilings = tilings
        self._has_states = bool(geometry.states)
        self._device, self._all_ranks = device, all_ranks
        self._buckets = [size for size in _BUCKETS if size <= geometry.max_step_tokens]
        largest = self._buckets[-1]
        header = lay_out_padded(_NOTHING, tilings, self._has_states, largest).words
        table_words = largest * sum(-(-geometry.context_length // x.block_size) for x in tilings)
        table_words += largest * 2 * geometry.layout.blocks_per_state  # one read and one written
        # The layout pads the tables to a multiple of four words.
        self._words = torch.zeros(len(header) + table_words + 3, dtype=torch.int32, device=device)
        self._logits = compute(self._load(_NOTHING, largest)).float()

        pool = torch.get_device_module(device).graph_pool_handle()
        self._graphs: dict[int, Any] = {}
        for size in reversed(self._buckets):  # the smaller ones fit in what the largest took
            self._settle(self._capture(compute, size, pool))
            self._settle(self._check(compute, size))

    def covers(self, plan: StepPlan) -> bool:
        return 0 < len(plan.token_ids) == len(plan.logit_rows) <= self._buckets[-1] and all(
            chunk.num_tokens <= _MAX_CHUNK_TOKENS for chunk in plan.chunks
        )

    def replay(self, plan: StepPlan, token_ids: Tensor | None = None) -> Tensor:
        """`token_ids`, on the device, take the place of the plan's."""
        num_rows = len(plan.token_ids)
        size = self._buckets[bisect_left(self._buckets, num_rows)]
        inputs = self._load(plan, size)
        if token_ids is not None:
            inputs.token_ids[:num_rows].copy_(token_ids)
        self._graphs[size].replay()
        return self._logits[:num_rows].clone()

    def _load(self, plan: StepPlan, size: int) -> Inputs:
        layout = lay_out_padded(plan, self._tilings, self._has_states, size)
        source = staged(layout.words, self._device)
        self._words[: len(source)].copy_(source, non_blocking=True)
        return layout.views(self._words)

    def _capture(self, compute: Callable[[Inputs], Tensor], size: int, pool: object) -> str | None:
        """Returns why it failed, which leaves no rank waiting: a captured exchange does not run."""
        inputs, runtime = self._load(_NOTHING, size), torch.get_device_module(self._device)
        compute(inputs)  # compiling a kernel or starting a library cannot be captured
        self._graphs[size] = runtime.CUDAGraph()
        try:
            # In the default mode, a call by NCCL's threads or torch's watchdog would spoil it.
            with runtime.graph(self._graphs[size], pool=pool, capture_error_mode="thread_local"):
                self._logits[:size].copy_(compute(inputs))
        except RuntimeError as error:
            return summary(error)
        return None

    def _check(self, compute: Callable[[Inputs], Tensor], size: int) -> str | None:
        first, *further = [[tiling.group] for tiling in self._tilings] or [[]]
        inputs = self._load(StepPlan([1], [Chunk(0, 1, first, tuple(further))], [], [0]), size)
        self._graphs[size].replay()
        expected = compute(inputs)[0].float()
        if not (self._logits[0] - expected).abs().max() <= 0.02 * expected.abs().max():
            return f"the graph for {size} rows differs from the step that it captured"
        return None

    def _settle(self, fault: str | None) -> None:
        if not self._all_ranks(fault is None):
            raise CaptureError(fault or "another rank's have failed, as its log says")
