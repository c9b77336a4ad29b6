"""What `ModelRunner` needs of a backend, beyond the operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from stanchion_worker.operations import AttentionSpec, Operations, Rows
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.runner import CacheType


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The sizes and types that are settled before any weight is read."""

    attention: AttentionSpec
    weight_dtype: torch.dtype
    cache_type: CacheType
    block_size: int
    context_length: int
    max_step_tokens: int
    # See `Blueprint` for these two.
    is_static: bool = True
    unused_operations: frozenset[str] = frozenset()


class Backend(Operations[Rows], Protocol[Rows]):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def arithmetic(self) -> str:
        """See `RunnerTraits.arithmetic`."""

    @property
    def bytes_per_weight(self) -> int: ...

    @property
    def block_bytes(self) -> int: ...

    def workspace_bytes(self, model: Callable[[], Rows]) -> int:
        """How much of an accelerator's memory a step needs, beside the weights and the cache."""

    def prepare(
        self, model: Callable[[], Rows], num_blocks: int
    ) -> Callable[[StepPlan], torch.Tensor]:
        """Allocates the cache. The result runs a checked plan and returns the model's output."""

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]: ...
