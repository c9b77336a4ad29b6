"""Triton kernels, and cuBLAS for large products. A step waits for the device once, for tokens."""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
import triton
from torch import Tensor

from stanchion_worker.backends.accelerator import AcceleratorBackend
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda import sampler
from stanchion_worker.backends.cuda.attention import TritonAttention, has_kernels
from stanchion_worker.backends.cuda.experts import GroupedExperts
from stanchion_worker.backends.cuda.graphs import DecodeGraphs
from stanchion_worker.backends.cuda.latents import TransformedLatents, needs_transforms
from stanchion_worker.backends.cuda.layout import Inputs, Tiling, lay_out
from stanchion_worker.backends.cuda.matrix import Layout, Matrix, layout_of, shared_format
from stanchion_worker.backends.cuda.products import Product, look_up
from stanchion_worker.backends.cuda.rowwise import SliceNorms, activate
from stanchion_worker.backends.cuda.run_ahead import RunAhead
from stanchion_worker.backends.cuda.states import TritonStates, for_kernel, scan_shape
from stanchion_worker.backends.cuda.tiles import Gpu
from stanchion_worker.backends.draw_tables import TOKEN_ID, read_outcomes
from stanchion_worker.backends.portable.attention import PagedAttention
from stanchion_worker.backends.portable.low_rank import HostAdapter
from stanchion_worker.backends.transfers import start_download, upload
from stanchion_worker.operations import (
    Activation,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    FeedForward,
    Linear,
    Mixture,
    Norm,
    Projection,
    Router,
    StateSpace,
    Unary,
)
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats, Weight

_PRODUCTS = {Floats: "linear", W8A8: "int8_linear", Quantised: "quantised_linear"}
_RECURRENCES = frozenset({"convolution", "delta_rule", "state_space"})


class CudaBackend(AcceleratorBackend):
    name = "cuda"
    kernels = frozenset(
        {"rms_norm", "slice_norms", "swiglu", "activation", "experts", "attention", "sample"}
        | {*_PRODUCTS.values(), *_RECURRENCES}
    )
    has_whole_attention = True
    _run_ahead: RunAhead | None = None
    _own_states: TritonStates  # if the model has any

    def __init__(self, geometry: Geometry, device: torch.device, fallbacks: Set[str]) -> None:
        super().__init__(geometry, device, fallbacks)
        self._gpu = Gpu.of(device)
        self._has_portable_states = False

    def tied_embedding(self, table: Projection) -> tuple[Callable[[], Tensor], Linear[Tensor]]:
        if not self._multiplies([table]):
            return super().tied_embedding(table)
        head = self._own_product([[table]])
        (matrix,) = head.matrices
        return lambda: matrix.by_input(look_up(matrix, self._token_ids, self._dtype)), head

    def rms_norm(self, weight: Tensor, epsilon: float) -> Unary[Tensor]:
        if "rms_norm" not in self._in_use:
            return super().rms_norm(weight, epsilon)
        return SliceNorms([Norm(weight)], epsilon, self.device)

    def slice_norms(self, norms: Sequence[Norm], epsilon: float) -> Unary[Tensor]:
        if "slice_norms" not in self._in_use:
            return super().slice_norms(norms, epsilon)
        return SliceNorms(norms, epsilon, self.device)

    def linear(self, *parts: Projection) -> Linear[Tensor]:
        return self._own_product([parts]) if self._multiplies(parts) else super().linear(*parts)

    def activation(self, kind: Activation, is_gated: bool = False) -> Unary[Tensor]:
        if "activation" not in self._in_use:
            return super().activation(kind, is_gated)
        return partial(activate, kind, is_gated)

    def experts(
        self,
        router: Router,
        experts: Iterable[FeedForward],
        activation: Activation | ClampedSwiglu = "silu",
    ) -> Mixture[Tensor]:
        listed = list(experts)
        inward = [[*filter(None, [each.gate]), each.up] for each in listed]
        outward = [[each.down] for each in listed]
        if not ("experts" in self._in_use and self._can_stack(inward) and self._can_stack(outward)):
            self._captures_graphs = False  # the host reads which experts are chosen
            return super().experts(router, listed, activation)
        scores = Projection(Floats(router.weight), router.bias)
        return GroupedExperts(
            self._held_spec(replace(router, weight=router.weight[:, :0])),
            self._own_product([[scores]], torch.float32),
            self._own_product(inward),
            partial(activate, activation, listed[0].gate is not None),
            self._own_product(outward),
        )

    def convolution(self, state: int, spec: Convolution) -> Unary[Tensor]:
        if not self._recurs("convolution"):
            return super().convolution(state, spec)
        held = for_kernel(self._held_spec(spec))
        return lambda x: self._own_states.convolve(state, held, x)

    def delta_rule(self, state: int, spec: DeltaRule) -> Unary[Tensor]:
        if not self._recurs("delta_rule"):
            return super().delta_rule(state, spec)
        return self._scan(state, self._held_spec(spec))

    def state_space(self, state: int, spec: StateSpace) -> Unary[Tensor]:
        if not self._recurs("state_space"):
            return super().state_space(state, spec)
        return self._scan(state, self._held_spec(spec))

    @torch.inference_mode()
    def prepare(self, model: Callable[[], Tensor], num_blocks: int) -> Callable[[StepPlan], Tensor]:
        geometry, has_states = self._geometry, bool(self._geometry.states)
        if not geometry.layers and not has_states:
            return super().prepare(model, num_blocks)
        self._allocate(_storage if "attention" in self._in_use else PagedAttention, num_blocks)
        if self._pool is not None and has_states:
            self._own_states = TritonStates(geometry, self._pool)
        every = dict(enumerate(self._cache.storages))
        own = {group: x for group, x in every.items() if isinstance(x, TritonAttention)}
        tilings = [storage.tiling(group) for group, storage in own.items()]
        portable_groups = sorted(every.keys() - own.keys())

        def compute(inputs: Inputs) -> Tensor:
            self._token_ids, self._logit_rows = inputs.token_ids, inputs.logit_rows
            self._step_positions = inputs.positions
            self._adapter_slots = inputs.adapter_slots if len(inputs.adapter_slots) else None
            if has_states:
                self._own_states.begin(inputs.states)
            for storage, group_inputs in zip(own.values(), inputs.groups, strict=True):
                storage.begin(group_inputs)
            return model()

        # Portable attention's work depends on the contexts' lengths.
        captures = self._captures_graphs and not portable_groups and num_blocks >= len(own)
        for group, storage in own.items():
            if captures and geometry.groups[group].attention.cross_length:
                storage.clear(group)  # which the check of a graph reads
        graphs = self._capture(compute, tilings) if self._all_ranks(captures) else None

        def run(plan: StepPlan) -> Tensor:
            self._begin_cache(plan, portable_groups)
            if self._has_portable_states:
                self._states.begin(plan.chunks)
            if self._pool is None and own:
                own[0].copy(plan.copies)
            if not plan.chunks:
                return torch.empty(0, 0)
            if graphs is not None and graphs.covers(plan):
                return graphs.replay(plan)
            layout = lay_out(plan, tilings, has_states)
            return compute(layout.views(upload(layout.words, self.device))).float()

        # Where the next step will leave a recurrent state cannot be guessed, and other ranks
        # learn of a token only from the next plan.
        if graphs is None or has_states or not self._shard.is_alone:
            return torch.inference_mode()(run)
        self._run_ahead = RunAhead(run, graphs, tilings, geometry.context_length)
        return torch.inference_mode()(self._run_ahead.run)

    def place_adapter(self, slot: int, adapter: HostAdapter) -> None:
        self._forget_guess()
        super().place_adapter(slot, adapter)

    def store(self, layer: int, block_table: list[int], keys_and_values: Tensor) -> None:
        self._forget_guess()
        super().store(layer, block_table, keys_and_values)

    @torch.inference_mode()
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        if "sample" not in self._in_use:
            return super().sample(logits.cpu(), draws)
        on_device = sampler.draw_all(logits.to(self.device), draws)
        wait = start_download(on_device)
        if self._run_ahead is not None:
            self._run_ahead.start(draws, on_device[:, TOKEN_ID])
        outcomes = wait()
        if self._run_ahead is not None:
            self._run_ahead.learn(outcomes[:, TOKEN_ID].astype(int).tolist())
        return read_outcomes(outcomes, draws)

    def _forget_guess(self) -> None:
        if self._run_ahead is not None:
            self._run_ahead.forget()

    def _swiglu_activation(self) -> Unary[Tensor]:
        if "swiglu" not in self._in_use:
            return super()._swiglu_activation()
        return partial(activate, "silu", True)

    def _positions(self) -> Tensor:
        return self._step_positions.long() if self._geometry.layers else super()._positions()

    def _library(self) -> str:
        return f"Triton {triton.__version__}"

    def _can_attend(self, geometry: Geometry) -> bool:
        """If it has kernels for only some groups, the others are portable."""
        return not geometry.layers or any(map(has_kernels, geometry.groups))

    def _rehearsed_sizes(self, limit: int) -> list[int]:
        """A product changes its kernel only at a power of two."""
        return [2**power for power in range((limit - 1).bit_length())]

    def _release_cache(self) -> None:
        super()._release_cache()
        self._run_ahead = None
        if self._geometry.states:
            del self._own_states

    def _multiplies(self, parts: Iterable[Projection]) -> bool:
        return all(_product_name(part.weight) in self._in_use for part in parts)

    def _can_stack(self, experts: Sequence[Sequence[Projection]]) -> bool:
        """Floats are always taken: the self-check of experts has tried them."""
        quantised = (x for parts in experts for x in parts if not isinstance(x.weight, Floats))
        return self._multiplies(quantised) and all(map(shared_format, _layouts(experts)))

    def _own_product(
        self, experts: Sequence[Sequence[Projection]], dtype: torch.dtype | None = None
    ) -> Product:
        """Neighbouring parts are held as one matrix, if their layouts allow."""
        matrices, first = [], 0
        for layouts, equal in groupby(_layouts(experts)):
            own = slice(first, first := first + len(list(equal)))
            parts = [expert[own] for expert in experts]
            matrices.append(Matrix(parts, layouts, dtype or self._dtype, self.device))
        return Product(matrices, self._gpu, dtype)

    def _recurs(self, name: str) -> bool:
        if name not in self._in_use:
            self._has_portable_states, self._captures_graphs = True, False
        return name in self._in_use

    def _scan(self, state: int, spec: DeltaRule | StateSpace) -> Unary[Tensor]:
        shape = scan_shape(spec)
        return lambda x: self._own_states.scan(state, spec, shape, x)

    def _capture(
        self, compute: Callable[[Inputs], Tensor], tilings: Sequence[Tiling]
    ) -> DecodeGraphs | None:
        graphs = DecodeGraphs(compute, self._geometry, tilings, self.device)
        self._captures_graphs = graphs.capture(self._shard)
        return graphs if self._captures_graphs else None


def _storage(group: Geometry, *arguments: Any, **options: Any) -> TritonAttention | PagedAttention:
    if not has_kernels(group):
        return PagedAttention(group, *arguments, **options)
    kind = TransformedLatents if needs_transforms(group) else TritonAttention
    return kind(group, *arguments, **options)


def _layouts(experts: Sequence[Sequence[Projection]]) -> list[list[Layout]]:
    """By part, then by expert."""
    return [[layout_of(part.weight) for part in parts] for parts in zip(*experts, strict=True)]


def _product_name(weight: Weight) -> str:
    return _PRODUCTS.get(type(weight), "linear")
