"""torch-npu's fused operations, between torch's own products."""

import sys
from collections.abc import Callable, Iterable, Sequence, Set

import torch
import torch_npu
from torch import Tensor

from stanchion_worker.backends.accelerator import AcceleratorBackend
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.draw_tables import read_outcomes
from stanchion_worker.backends.graphs import MAX_ROWS
from stanchion_worker.backends.npu import gating, limits, sampler
from stanchion_worker.backends.npu.cache import FusedCache
from stanchion_worker.backends.npu.experts import scheme_of
from stanchion_worker.backends.npu.graphs import Inputs, NpuGraphs
from stanchion_worker.backends.npu.int8 import QuantMatmul
from stanchion_worker.backends.npu.latent_attention import can_expand
from stanchion_worker.backends.npu.products import Products
from stanchion_worker.backends.portable.experts import route
from stanchion_worker.backends.transfers import start_download
from stanchion_worker.operations import (
    Activation,
    ClampedSwiglu,
    FeedForward,
    Linear,
    Mixture,
    Projection,
    Router,
    Unary,
)
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats, Weight

_EXPERTS = {Floats: "experts", W8A8: "int8_experts", Quantised: "quantised_experts"}


class NpuBackend(AcceleratorBackend):
    """The fused operations refuse empty tensors, which a step without logit rows ends in."""

    name = "npu"
    kernels = frozenset(
        {"rms_norm", "swiglu", "attention", "int8_linear", "quantised_linear", "sample"}
        | {"gating", *_EXPERTS.values()}
    )
    has_whole_attention = True
    _graph_positions: Tensor | None = None  # while graphs are captured

    def __init__(self, geometry: Geometry, device: torch.device, fallbacks: Set[str]) -> None:
        super().__init__(geometry, device, fallbacks)
        self._products = Products(self._dtype, device)
        self._fused = FusedCache(geometry, self._cache_dtype, device, "attention" in self._in_use)

    @property
    def block_bytes(self) -> int:
        return self._fused.block_bytes if self._fused.groups else super().block_bytes

    @property
    def max_blocks(self) -> int:
        return self._fused.max_blocks if self._fused.groups else super().max_blocks

    def embedding(self, table: Weight) -> Callable[[], Tensor]:
        return super().tied_embedding(Projection(table))[0]

    def tied_embedding(self, table: Projection) -> tuple[Callable[[], Tensor], Linear[Tensor]]:
        """A token's row cannot be looked up in the weight-only product's layout."""
        embed, head = super().tied_embedding(table)
        return embed, self._weight_only([Projection(table.weight)], is_a_copy=True) or head

    def linear(self, *parts: Projection) -> Linear[Tensor]:
        joined = self._weight_only(parts) if len(parts) > 1 else None
        return joined or super().linear(*parts)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Unary[Tensor]:
        if "rms_norm" not in self._in_use:
            return super().rms_norm(weight, epsilon)
        gamma = self._held(weight)
        return lambda x: torch_npu.npu_rms_norm(x, gamma, epsilon=epsilon)[0] if len(x) else x

    def attention(self, layer: int, sinks: Tensor | None = None) -> Unary[Tensor]:
        if sinks is not None:
            self._fused.with_sinks.add(self._geometry.layers[layer])
        return super().attention(layer, sinks)

    def latent_attention(
        self, layer: int, key_up: Tensor, value_up: Tensor
    ) -> Callable[..., Tensor]:
        if not self._fused.takes(self._geometry.layers[layer]):
            return super().latent_attention(layer, key_up, value_up)
        key_up, value_up = self._held(key_up).contiguous(), self._held(value_up).contiguous()
        self._fused.expands_latents &= can_expand(key_up, value_up, self._cache_dtype)

        def apply(queries: Tensor, latents: Tensor) -> Tensor:
            storage, index = self._cache.places[layer]
            attended: Tensor = storage.attend(index, queries, latents, key_up, value_up)
            return attended

        return apply

    def experts(
        self,
        router: Router,
        experts: Iterable[FeedForward],
        activation: Activation | ClampedSwiglu = "silu",
    ) -> Mixture[Tensor]:
        listed = list(experts)
        parts = (part for each in listed for part in (each.gate, each.up, each.down) if part)
        if {_EXPERTS[scheme_of(part.weight)] for part in parts} <= self._in_use:
            # The self-check reaches the gating through experts in floats.
            choose = gating.choose if {"gating", "experts"} <= self._in_use else route
            held = self._held_spec(router)
            if grouped := self._products.experts(held, choose, listed, activation):
                return grouped
            if "experts by torch" not in self.arithmetic:
                self.arithmetic += ", some experts by torch"
        self._captures_graphs = False  # the host reads which experts are chosen
        return super().experts(router, listed, activation)

    def workspace_bytes(self, model: Callable[[], Tensor]) -> int:
        # The model is now built, and is none of the self-check's.
        self._products.log_notes()
        if self._fused.log_obstacles():
            self.arithmetic += f", {'some ' if self._fused.groups else ''}attention by torch"
        profiled = super().workspace_bytes(model)
        if self._captures_graphs:  # the small pool of the profile has room only for small ones
            geometry = self._geometry
            num_rows = min(geometry.max_step_tokens, geometry.max_logit_rows or sys.maxsize)
            profiled += profiled * MAX_ROWS // max(num_rows, MAX_ROWS)
        return profiled + self._fused.unprofiled_bytes

    @torch.inference_mode()
    def prepare(self, model: Callable[[], Tensor], num_blocks: int) -> Callable[[StepPlan], Tensor]:
        if not (self._geometry.layers or self._geometry.states) and self._shard.is_alone:
            return super().prepare(model, num_blocks)
        self.allocate_cache(num_blocks)
        graphs = self._capture(model, num_blocks)

        @torch.inference_mode()
        def run(plan: StepPlan) -> Tensor:
            self._fused.begin(plan)
            if graphs is not None and graphs.covers(plan):
                return graphs.replay(plan)
            self.begin(plan)
            return model().float() if plan.chunks else torch.empty(0, 0)

        return run

    @torch.inference_mode()
    def store(self, layer: int, block_table: list[int], keys_and_values: Tensor) -> None:
        self._fused.begin_store(layer, block_table)
        super().store(layer, block_table, keys_and_values)

    @torch.inference_mode()
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        if "sample" not in self._in_use:
            return super().sample(logits.cpu(), draws)
        outcomes = sampler.draw_all(logits.to(self.device), draws)
        return read_outcomes(start_download(outcomes)(), draws)

    def allocate_cache(self, num_blocks: int, pool: Tensor | None = None) -> None:
        if self._fused.groups:
            self._allocate(self._fused.storage, num_blocks, self._fused.allocate(num_blocks))
        else:
            super().allocate_cache(num_blocks, pool)

    def _capture(self, model: Callable[[], Tensor], num_blocks: int) -> NpuGraphs | None:
        """What is portable of attention and recurrences depends on more than a step's shape."""
        geometry = self._geometry
        is_static = self._fused.groups == geometry.groups and not geometry.states
        has_room = num_blocks >= len(geometry.groups)
        if not self._all_ranks(self._captures_graphs and is_static and has_room):
            return None
        every_row = torch.arange(MAX_ROWS, device=self.device)

        def compute(inputs: Inputs) -> Tensor:
            self._token_ids, self._logit_rows = inputs.token_ids, every_row[: len(inputs.token_ids)]
            self._graph_positions, self._adapter_slots = inputs.positions, inputs.adapter_slots
            return model()

        graphs = NpuGraphs(compute, geometry, self._cache.storages, self.device, self._shard)
        self._captures_graphs = graphs.capture(self._shard)
        self._graph_positions = None
        return graphs if self._captures_graphs else None

    def _swiglu_activation(self) -> Unary[Tensor]:
        if "swiglu" not in self._in_use:
            return super()._swiglu_activation()
        return lambda x: torch_npu.npu_swiglu(x) if len(x) else x.new_empty(0, x.shape[1] // 2)

    def _positions(self) -> Tensor:
        return super()._positions() if self._graph_positions is None else self._graph_positions

    def _can_attend(self, geometry: Geometry) -> bool:
        """The cache decides, group by group."""
        return True

    def _release_cache(self) -> None:
        super()._release_cache()
        self._fused.release()

    def _product(self, parts: Sequence[Projection]) -> Linear[Tensor]:
        return self._weight_only(parts) or super()._product(parts)

    def _weight_only(
        self, parts: Sequence[Projection], is_a_copy: bool = False
    ) -> Linear[Tensor] | None:
        if "quantised_linear" not in self._in_use:
            return None
        return self._products.linear(parts, is_a_copy)

    def _int8_linear(self, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Linear[Tensor]:
        if "int8_linear" not in self._in_use or weight.shape[1] > limits.MAX_WIDTH:
            return super()._int8_linear(weight, scales, bias)
        return QuantMatmul(weight, scales, bias, self.device)

    def _library(self) -> str:
        return f"torch-npu {torch_npu.__version__}"
