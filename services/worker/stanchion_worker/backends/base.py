"""What `ModelRunner` needs of a backend, beyond the operations."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any, Protocol, runtime_checkable

import torch

from stanchion_worker.backends.kv_format import cache_dtype, token_bytes
from stanchion_worker.backends.pool_layout import PoolLayout, lay_out
from stanchion_worker.operations import (
    AdapterOperations,
    AttentionSpec,
    CacheNeeds,
    LayerGroup,
    Rows,
)
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.runner import CacheType

BLOCK_UNIT = 16
STATE_TYPE = torch.float32  # a rounding would be carried through every later token


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The sizes and types that are settled before any weight is read."""

    layers: tuple[AttentionSpec, ...]  # those that have a cache
    states: tuple[int, ...] = ()  # how many values each recurrent state of a sequence has
    weight_dtype: torch.dtype
    cache_type: CacheType = "auto"
    block_size: int = BLOCK_UNIT  # in a shared pool, each group's is a multiple of it
    context_length: int
    max_step_tokens: int
    max_logit_rows: int | None = None
    # Whether a step's work depends on its shape alone, so that a device may record it as a graph.
    is_static: bool = True
    operations: Set[str] | None = None  # those that the self-check tries; None for all
    max_loras: int = 0  # slots for adapters, numbered from 1
    max_lora_rank: int | None = None  # None: the backend's own
    agreed_layout: PoolLayout | None = None  # among ranks, whose sizes may differ

    @cached_property
    def layout(self) -> PoolLayout:
        return self.agreed_layout or self.lay_out([CacheNeeds(self.layers, self.states)])[0]

    def lay_out(
        self, stages: Sequence[CacheNeeds], agree: Callable[[int], int] = lambda size: size
    ) -> list[PoolLayout]:
        """One for each stage. Each lists all stages' groups, in the order of their first layers."""
        value_bytes = cache_dtype(self.cache_type, torch.float16).itemsize
        counts = reduce(or_, (Counter(stage.layers) for stage in stages)).items()  # the largest
        return lay_out(
            [agree(spec.cached_values_per_token) * count * value_bytes for spec, count in counts],
            [[agree(size) * STATE_TYPE.itemsize for size in stage.states] for stage in stages],
            self.block_size,
        )

    @cached_property
    def groups(self) -> list["Geometry"]:
        """One for each set of layers that attend alike, in the order of a chunk's tables."""
        alone = replace(self, states=(), agreed_layout=None)
        pairs = zip(Counter(self.layers).items(), self.layout.block_sizes, strict=True)
        return [replace(alone, layers=(spec,) * n, block_size=size) for (spec, n), size in pairs]

    def state_place(self, state: int) -> tuple[int, int]:
        """Which of a slot's blocks holds that state, and after how many values of others."""
        blocks = self.layout.state_blocks
        before = (self.states[other] for other in range(state) if blocks[other] == blocks[state])
        return blocks[state], sum(before)

    @property
    def state_bytes_per_block(self) -> int:
        ends = (self.state_place(state)[1] + size for state, size in enumerate(self.states))
        return max(ends, default=0) * STATE_TYPE.itemsize

    def block_needs(self, dtype: torch.dtype) -> list[int]:
        """The bytes of a block that each group would fill, in this type, and then the states."""
        paged = (
            x.block_size * len(x.layers) * token_bytes(x.attention, dtype) for x in self.groups
        )
        return [*paged, self.state_bytes_per_block]

    @property
    def attention(self) -> LayerGroup:
        """Of one of the `groups`, which is what a storage is given."""
        (spec,) = set(self.layers)
        return LayerGroup(**vars(spec), num_layers=len(self.layers))


class Backend(AdapterOperations[Rows], Protocol[Rows]):
    @property
    def name(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def arithmetic(self) -> str:
        """See `RunnerTraits.arithmetic`."""

    @property
    def block_bytes(self) -> int: ...

    @property
    def max_blocks(self) -> int:
        """That its kernels can address."""

    @property
    def float_bytes(self) -> float:
        """What a weight takes that is not kept in its scheme."""

    def workspace_bytes(self, model: Callable[[], Rows]) -> int:
        """How much of an accelerator's memory a step needs, beside the weights and the cache."""

    def prepare(
        self, model: Callable[[], Rows], num_blocks: int
    ) -> Callable[[StepPlan], torch.Tensor]:
        """Allocates the cache. The result runs a checked plan and returns the model's output."""

    def store(self, layer: int, block_table: list[int], keys_and_values: torch.Tensor) -> None:
        """Between steps, fills a cross-attention layer's blocks. Takes float32, side by side."""

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]: ...


@runtime_checkable
class Divisible(Protocol):
    """A backend whose threads can also work apart, on a model without a cache."""

    def lanes(self, max_step_tokens: int) -> Sequence[Backend[Any]]:
        """One for each thread, or none. The same model built on one shares this one's weights."""
