"""Decode steps as graphs of the device's, one for each bucket of batch sizes.

A graph replays fixed launches on fixed addresses. So all graphs read their step from the same
buffers, and write their logits to another. Nothing else outlives a replay, which lets them share a
memory pool in any order.

A graph holds its step's exchanges. All ranks must then replay the graphs that they captured
together, so a bucket depends on nothing but the plan.
"""

import logging
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.device_errors import check_alive, summary
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.shard import Shard

log = logging.getLogger(__name__)

MAX_ROWS = 256
NOTHING = StepPlan([], [], [], [])
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, MAX_ROWS)
_MAX_CHUNK_TOKENS = 8  # a token and its draft; in a graph, each of them reads the context anew

Inputs = TypeVar("Inputs")


class Bucket(NamedTuple):
    num_rows: int
    has_adapters: bool  # steps without any have graphs of their own, which spare that work


class _CaptureError(RuntimeError):
    """All ranks raise it at the same point, with no exchange left open."""


class Graphs(ABC, Generic[Inputs]):
    def __init__(
        self,
        compute: Callable[[Inputs], Tensor],
        geometry: Geometry,
        device: torch.device,
        max_rows: int = MAX_ROWS,
    ) -> None:
        self._compute, self._device = compute, device
        self._trial_tables = [
            [index] * -(-(group.attention.cross_length or 1) // group.block_size)
            for index, group in enumerate(geometry.groups)
        ]
        self._sizes = [x for x in _SIZES if x <= min(geometry.max_step_tokens, max_rows)]
        kinds = (False, True) if geometry.max_loras else (False,)
        self._buckets = [Bucket(size, kind) for size in self._sizes for kind in kinds]

    def capture(self, shard: Shard) -> bool:
        """Says whether every graph equals its step. It uses the block of each group's number.

        Those of cross-attention are only read, and must hold finite values.
        """
        try:
            self._logits = self._compute(self._load(NOTHING, self._buckets[-1])).float()
            for bucket in reversed(self._buckets):  # the smaller ones fit in what the largest took
                for attempt in (self._capture, self._check):
                    fault = attempt(bucket)
                    if not shard.least(int(fault is None)):
                        raise _CaptureError(fault or "another rank's have failed, as its log says")
        except RuntimeError as error:
            if not (shard.is_alone or isinstance(error, _CaptureError)):
                raise  # in a step that was run, for which the other ranks may still be waiting
            check_alive(self._device)
            log.warning(
                "Graphs cannot be used (%s), which slows decoding; --enforce-eager skips them",
                summary(error),
            )
            return False
        return True

    def covers(self, plan: StepPlan) -> bool:
        if plan.images:  # Python puts their rows in, and a replay runs none
            return False
        return 0 < len(plan.token_ids) == len(plan.logit_rows) <= self._sizes[-1] and all(
            chunk.num_tokens <= _MAX_CHUNK_TOKENS for chunk in plan.chunks
        )

    @abstractmethod
    def _load(self, plan: StepPlan, bucket: Bucket) -> Inputs:
        """Fills the buffers with the plan, padded to the bucket's rows."""

    @abstractmethod
    def _recording(self, bucket: Bucket) -> AbstractContextManager[object]:
        """Makes the bucket's graph from what is run within."""

    @abstractmethod
    def _try_out(self, bucket: Bucket, inputs: Inputs) -> None:
        """Replays a graph that is not yet known to work."""

    def _bucket(self, plan: StepPlan) -> Bucket:
        size = self._sizes[bisect_left(self._sizes, len(plan.token_ids))]
        return Bucket(size, any(chunk.adapter for chunk in plan.chunks))

    def _capture(self, bucket: Bucket) -> str | None:
        """Returns what went wrong. A capture exchanges nothing, so no rank waits for this one."""
        inputs = self._load(NOTHING, bucket)
        self._compute(inputs)  # compiling a kernel or starting a library cannot be captured
        try:
            with self._recording(bucket):
                self._logits[: bucket.num_rows].copy_(self._compute(inputs))
        except RuntimeError as error:
            return summary(error)
        return None

    def _check(self, bucket: Bucket) -> str | None:
        """Two tokens, if there is room: the second has a longer context than was captured."""
        first, *further = self._trial_tables or [[]]
        rows = list(range(min(bucket.num_rows, 2)))
        chunk = Chunk(0, len(rows), first, tuple(further), adapter=int(bucket.has_adapters))
        inputs = self._load(StepPlan([1, 0][: len(rows)], [chunk], [], rows), bucket)
        self._try_out(bucket, inputs)
        actual, expected = self._logits[: len(rows)], self._compute(inputs)[: len(rows)].float()
        if not (actual - expected).abs().max() <= 0.02 * expected.abs().max():
            return f"the graph for {bucket.num_rows} rows differs from the step that it captured"
        return None
