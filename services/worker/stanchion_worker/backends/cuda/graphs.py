"""Decode steps as CUDA graphs, which all read one buffer whose offsets depend on the bucket."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda.layout import Inputs, Tiling, lay_out_padded
from stanchion_worker.backends.graphs import NOTHING, Bucket, Graphs
from stanchion_worker.backends.transfers import staged
from stanchion_worker.plan import StepPlan


class DecodeGraphs(Graphs[Inputs]):
    def __init__(
        self,
        compute: Callable[[Inputs], Tensor],
        geometry: Geometry,
        tilings: Sequence[Tiling],
        device: torch.device,
    ) -> None:
        super().__init__(compute, geometry, device)
        self._tilings = tilings
        self._has_states = bool(geometry.states)
        largest = self._sizes[-1]
        header = lay_out_padded(NOTHING, tilings, self._has_states, self._buckets[-1]).words
        table_words = largest * sum(
            -(-(x.spec.cross_length or geometry.context_length) // x.block_size) for x in tilings
        )
        table_words += largest * 2 * geometry.layout.blocks_per_state  # one read and one written
        # The layout pads the tables to a multiple of four words.
        self._words = torch.zeros(len(header) + table_words + 3, dtype=torch.int32, device=device)
        self._runtime = torch.get_device_module(device)
        self._pool = self._runtime.graph_pool_handle()
        self._graphs: dict[Bucket, Any] = {}

    def replay(self, plan: StepPlan, token_ids: Tensor | None = None) -> Tensor:
        """`token_ids`, on the device, take the place of the plan's."""
        num_rows, bucket = len(plan.token_ids), self._bucket(plan)
        inputs = self._load(plan, bucket)
        if token_ids is not None:
            inputs.token_ids[:num_rows].copy_(token_ids)
        self._graphs[bucket].replay()
        return self._logits[:num_rows].clone()

    def _load(self, plan: StepPlan, bucket: Bucket) -> Inputs:
        layout = lay_out_padded(plan, self._tilings, self._has_states, bucket)
        source = staged(layout.words, self._device)
        self._words[: len(source)].copy_(source, non_blocking=True)
        return layout.views(self._words)

    def _recording(self, bucket: Bucket) -> AbstractContextManager[object]:
        self._graphs[bucket] = self._runtime.CUDAGraph()
        # In the default mode, a call by NCCL's threads or torch's watchdog would spoil it.
        recording: AbstractContextManager[object] = self._runtime.graph(
            self._graphs[bucket], pool=self._pool, capture_error_mode="thread_local"
        )
        return recording

    def _try_out(self, bucket: Bucket, inputs: Inputs) -> None:
        self._graphs[bucket].replay()
