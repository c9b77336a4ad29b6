"""torch-npu's fused operations, between torch's own products."""

from collections.abc import Callable, Iterable, Sequence, Set

import torch
import torch_npu
from torch import Tensor

from stanchion_worker.backends.accelerator import AcceleratorBackend
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.draw_tables import read_outcomes
from stanchion_worker.backends.npu import gating, limits, sampler
from stanchion_worker.backends.npu.attention import FusedAttention
from stanchion_worker.backends.npu.experts import scheme_of
from stanchion_worker.backends.npu.int8 import QuantMatmul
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
from stanchion_worker.plan import Draw, DrawFailure, Sample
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
    _vocab_size = 0  # known once it has sampled

    def __init__(self, geometry: Geometry, device: torch.device, fallbacks: Set[str]) -> None:
        super().__init__(geometry, device, fallbacks)
        self._products = Products(self._dtype, device)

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

    def swiglu(self, gate: Projection, up: Projection) -> Unary[Tensor]:
        if "swiglu" not in self._in_use:
            return super().swiglu(gate, up)
        project, width = self.linear(gate, up), len(up.weight)
        return lambda x: torch_npu.npu_swiglu(project(x)) if len(x) else x.new_empty(0, width)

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
        self._products.log_notes()  # the model is now built, and is none of the self-check's
        return super().workspace_bytes(model)

    @torch.inference_mode()
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        if "sample" not in self._in_use:
            return super().sample(logits.cpu(), draws)
        self._vocab_size = logits.shape[1]
        outcomes = sampler.draw_all(logits.to(self.device), draws)
        return read_outcomes(start_download(outcomes)(), draws)

    def allocate_cache(self, num_blocks: int, pool: Tensor | None = None) -> None:
        if "attention" in self._in_use:
            self._allocate(FusedAttention, num_blocks)
        else:
            super().allocate_cache(num_blocks, pool)

    def _run_largest_step(self, model: Callable[[], Tensor]) -> int:
        num_blocks = super()._run_largest_step(model)
        if self._vocab_size:  # the sampler takes more draws at once than were tried there
            sampler.rehearse(self._geometry.max_step_tokens, self._vocab_size, self.device)
        return num_blocks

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
