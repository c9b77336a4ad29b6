"""What `ModelRunner` needs of a backend, beyond the operations."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Protocol

import torch

from stanchion_worker.operations import AttentionSpec, LayerGroup, Operations, Rows
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.runner import CacheType
from stanchion_worker.weights.weight import Weight

BLOCK_UNIT = 16


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The sizes and types that are settled before any weight is read."""

    layers: tuple[AttentionSpec, ...]  # those that have a cache
    weight_dtype: torch.dtype
    cache_type: CacheType = "auto"
    block_size: int = BLOCK_UNIT
    context_length: int
    max_step_tokens: int
    # Whether a step's work depends on its shape alone, so that a device may record it as a graph.
    is_static: bool = True
    operations: Set[str] | None = None  # those that the self-check tries; None for all

    @property
    def attention(self) -> LayerGroup:
        """For a storage, which `KVStorage` gives only layers that attend alike."""
        (spec,) = set(self.layers)
        return LayerGroup(**vars(spec), num_layers=len(self.layers))


class Backend(Operations[Rows], Protocol[Rows]):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def arithmetic(self) -> str:
        """See `RunnerTraits.arithmetic`."""

    @property
    def block_bytes(self) -> int: ...

    def bytes_per_weight(self, scheme: type[Weight]) -> float: ...

    def workspace_bytes(self, model: Callable[[], Rows]) -> int:
        """How much of an accelerator's memory a step needs, beside the weights and the cache."""

    def prepare(
        self, model: Callable[[], Rows], num_blocks: int
    ) -> Callable[[StepPlan], torch.Tensor]:
        """Allocates the cache. The result runs a checked plan and returns the model's output."""

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]: ...
