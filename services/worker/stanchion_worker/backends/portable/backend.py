"""Every operation in plain torch, run eagerly."""

import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from stanchion_worker.backends import kv_format
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.kv_storage import KVStorage
from stanchion_worker.backends.portable import recurrences
from stanchion_worker.backends.portable.absorbed import AbsorbedAttention
from stanchion_worker.backends.portable.activations import ACTIVATIONS, capped, gated
from stanchion_worker.backends.portable.adapted_experts import (
    AdaptableExperts,
    Expert,
    ExpertsBySlot,
)
from stanchion_worker.backends.portable.attention import PagedAttention
from stanchion_worker.backends.portable.bidirectional import attend_both_ways
from stanchion_worker.backends.portable.int8 import Int8Linear, all_w8a8
from stanchion_worker.backends.portable.low_rank import DEFAULT_MAX_RANK, AdapterSlots, HostAdapter
from stanchion_worker.backends.portable.packed import PackedMatrix
from stanchion_worker.backends.portable.sampler import sample_row
from stanchion_worker.backends.portable.states import States
from stanchion_worker.backends.shared_pool import copy_blocks, shared_block_bytes
from stanchion_worker.backends.slots import group_chunks, positions_of
from stanchion_worker.operations import (
    Activation,
    BidirectionalSpec,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    FeedForward,
    Linear,
    LowRank,
    Mixture,
    Norm,
    Projection,
    Router,
    StateSpace,
    Unary,
    joined_bias,
)
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.weight import Weight

_ACCELERATOR_WORKSPACE_BYTES = 2**30  # left to activations and logits

_Spec = TypeVar("_Spec", BidirectionalSpec, Convolution, DeltaRule, Router, StateSpace)


class PortableBackend:
    name = "portable"
    _cache: KVStorage  # from `allocate_cache` on
    _pool: Tensor | None = None  # if there is a shared one
    _owns_pool = True
    _states: States  # if the model has any
    _dequantising_bytes = 0  # the most that any packed matrix needs
    _adapter_slots: Tensor | None = None  # by token; None does where no token has an adapter

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.device = device
        self._geometry = geometry
        # On a CPU torch's 16-bit products are coarse, and mostly slower too.
        self._dtype = torch.float32 if device.type == "cpu" else geometry.weight_dtype
        # Keys in float16 move some logprobs by 0.04, too much for a reference.
        default = torch.float32 if device.type == "cpu" else torch.float16
        self._cache_dtype = kv_format.cache_dtype(geometry.cache_type, default)
        cache_type = str(self._cache_dtype).removeprefix("torch.")
        self.arithmetic = (
            f"torch {torch.__version__} on {device.type} ({platform.machine()}), KV {cache_type}"
        )

    @property
    def block_bytes(self) -> int:
        needs = self._geometry.block_needs(self._cache_dtype)
        return shared_block_bytes(needs) if self._geometry.layout.is_shared else sum(needs)

    @property
    def max_blocks(self) -> int:
        return sys.maxsize

    @property
    def float_bytes(self) -> int:
        return self._dtype.itemsize

    def embedding(self, table: Weight) -> Callable[[], Tensor]:
        return self.tied_embedding(Projection(table))[0]

    def tied_embedding(self, table: Projection) -> tuple[Callable[[], Tensor], Linear[Tensor]]:
        if isinstance(table.weight, Quantised):
            packed = self._packed(table.weight)
            return lambda: packed.rows(self._token_ids), partial(packed.linear, None)
        held = self._held(table.weight.dequantised(self._dtype))
        return lambda: held[self._token_ids], partial(_linear, held, None)

    def position_embedding(self, table: Tensor) -> Callable[[], Tensor]:
        held = self._held(table)
        return lambda: held[self._positions()]

    def given_rows(self, supply: Callable[[], Tensor], width: int) -> Callable[[], Tensor]:
        return lambda: supply().to(self.device, self._dtype)

    def layer_norm(self, norm: Norm, epsilon: float) -> Unary[Tensor]:
        weight, bias = self._held(norm.weight), None if norm.bias is None else self._held(norm.bias)
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Unary[Tensor]:
        held = weight.to(self.device)
        return lambda x: functional.rms_norm(x.float(), held.shape, held, epsilon).to(x.dtype)

    def slice_norms(self, norms: Sequence[Norm], epsilon: float) -> Unary[Tensor]:
        runs = []  # a weight and a bias, both [slices, size], for each run of equal slices
        for _, equal in groupby(norms, key=lambda norm: len(norm.weight)):
            pairs = [(n.weight, n.weight * 0 if n.bias is None else n.bias) for n in equal]
            runs.append([torch.stack(each).to(self.device) for each in zip(*pairs, strict=True)])

        def apply(x: Tensor) -> Tensor:
            result, first = x.clone(), 0
            for weight, bias in runs:
                slices = result[:, first : first + weight.numel()].view(len(x), *weight.shape)
                unit = functional.rms_norm(slices.float(), weight.shape[1:], eps=epsilon)
                slices.copy_(torch.addcmul(bias, unit, weight))
                first += weight.numel()
            return result

        return apply

    def linear(self, *parts: Projection) -> Linear[Tensor]:
        products: list[Linear[Tensor]] = []
        for scheme, run in groupby(parts, key=lambda part: type(part.weight)):
            if issubclass(scheme, Quantised):  # each may have codes of another type
                products += [self._product([part]) for part in run]
            else:
                products.append(self._product(list(run)))
        return products[0] if len(products) == 1 else partial(_side_by_side, products)

    def swiglu(self, gate: Projection, up: Projection) -> Unary[Tensor]:
        project, activate = self.linear(gate, up), self._swiglu_activation()
        return lambda x: activate(project(x))

    @property
    def max_adapter_rank(self) -> int:
        return self._geometry.max_lora_rank or DEFAULT_MAX_RANK

    def adapted(
        self, product: Linear[Tensor], num_inputs: int, widths: Sequence[int]
    ) -> Linear[Tensor]:
        update = self.adding_updates(num_inputs, widths)
        return lambda x, residual=None: update(product(x, residual), x)

    def adding_updates(
        self, num_inputs: int, widths: Sequence[int]
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The result takes a product and its inputs."""
        update = self._adapters.product(num_inputs, widths)

        def apply(product: Tensor, x: Tensor) -> Tensor:
            slots = self._slots_of(x)
            return product if slots is None else product + update(x, slots)

        return apply

    def adapted_swiglu(self, gate: Projection, up: Projection) -> Unary[Tensor]:
        width, num_inputs = up.weight.shape
        project = self.adapted(self.linear(gate, up), num_inputs, [width, width])
        activate = self._swiglu_activation()
        return lambda x: activate(project(x))

    def adapted_lookup(self, num_tokens: int, width: int) -> Unary[Tensor]:
        update = self._adapters.lookup(num_tokens, width)

        def apply(x: Tensor) -> Tensor:
            slots = self._adapter_slots
            return x if slots is None else x + update(self._token_ids, slots)

        return apply

    def adapt_experts(self, mixture: Mixture[Tensor]) -> Mixture[Tensor] | None:
        if not isinstance(mixture, AdaptableExperts):
            return None
        self._adapters.add_group(by_slot := ExpertsBySlot(mixture, self._slots_of))
        return by_slot

    def adapt_latent_attention(self, attend: Callable[..., Tensor]) -> Callable[..., Tensor] | None:
        # A subclass may record graphs.
        if self.name != PortableBackend.name or not isinstance(attend, AbsorbedAttention):
            return None
        self._adapters.add_group(attend)
        return attend

    def pack_adapter(self, updates: Sequence[LowRank | None]) -> HostAdapter:
        return self._adapters.pack(updates)

    def place_adapter(self, slot: int, adapter: HostAdapter) -> None:
        self._adapters.place(slot, adapter)

    def activation(self, kind: Activation, is_gated: bool = False) -> Unary[Tensor]:
        return partial(gated, kind) if is_gated else ACTIVATIONS[kind]

    def scale(self, factor: float) -> Unary[Tensor]:
        return lambda x: x * factor

    def soft_cap(self, limit: float) -> Unary[Tensor]:
        return lambda x: capped(limit, x.float()).to(x.dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def columns(self, part: range) -> Unary[Tensor]:
        # A copy, since a kernel that follows takes its rows to be adjacent and aligned.
        own = slice(part.start, part.stop, part.step)
        return lambda x: x[:, own].clone(memory_format=torch.contiguous_format)

    def bidirectional_attention(self, spec: BidirectionalSpec) -> Unary[Tensor]:
        attend = partial(attend_both_ways, self._held_spec(spec, self._dtype))

        def apply(x: Tensor) -> Tensor:
            chunks = torch.split(x, [chunk.num_tokens for chunk in self._chunks])
            return torch.cat([attend(rows) for rows in chunks])

        return apply

    def attention(self, layer: int, sinks: Tensor | None = None) -> Unary[Tensor]:
        # A plug-in's storage need not know of sinks.
        extras = [] if sinks is None else [sinks.to(self.device, torch.float32, copy=True)]

        def apply(qkv: Tensor) -> Tensor:
            storage, index = self._cache.places[layer]
            attended: Tensor = storage(index, qkv, *extras)
            return attended

        return apply

    def shared_attention(self, layer: int) -> Unary[Tensor]:
        def apply(queries: Tensor) -> Tensor:
            storage, index = self._cache.places[layer]
            attended: Tensor = storage.attend(index, queries)
            return attended

        return apply

    def latent_attention(
        self, layer: int, key_up: Tensor, value_up: Tensor
    ) -> Callable[..., Tensor]:
        def attend(heads: Tensor, *others: Tensor) -> Tensor:
            storage, index = self._cache.places[layer]
            attended: Tensor = storage.attend_to_latents(index, heads, *others)
            return attended

        return AbsorbedAttention(self._held(key_up), self._held(value_up), attend, self._slots_of)

    def convolution(self, state: int, spec: Convolution) -> Unary[Tensor]:
        advance = partial(recurrences.convolve, self._held_spec(spec))
        return lambda x: self._states(state, advance, x, x.shape[1])

    def delta_rule(self, state: int, spec: DeltaRule) -> Unary[Tensor]:
        advance = partial(recurrences.apply_delta_rule, self._held_spec(spec))
        return lambda x: self._states(state, advance, x, len(spec.rates) * spec.value_size)

    def state_space(self, state: int, spec: StateSpace) -> Unary[Tensor]:
        advance = partial(recurrences.scan_state_space, self._held_spec(spec))
        return lambda x: self._states(state, advance, x, len(spec.rates) * spec.value_size)

    def experts(
        self,
        router: Router,
        experts: Iterable[FeedForward],
        activation: Activation | ClampedSwiglu = "silu",
    ) -> Mixture[Tensor]:
        held = [self._expert(expert, activation) for expert in experts]
        return AdaptableExperts(self._held_spec(router), held)

    def logit_rows(self, x: Tensor) -> Tensor:
        return x[self._logit_rows]

    def blank_rows(self) -> Tensor:
        return torch.empty(len(self._token_ids), 1, dtype=self._dtype, device=self.device)

    def collective(self, exchange: Unary[Tensor], width: int | None = None) -> Unary[Tensor]:
        return exchange

    def either(
        self,
        condition: Callable[[], bool],
        then: Callable[[], Tensor],
        otherwise: Callable[[], Tensor],
    ) -> Callable[[], Tensor]:
        return lambda: then() if condition() else otherwise()

    def torch_model(self, model: nn.Module, width: int) -> Callable[[], Tensor]:
        # Buffers keep their types: rope's frequencies would not survive 16 bits.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self._dtype, copy=True)
        model.to(self.device)
        return lambda: model(self._token_ids, self._positions(), self._logit_rows)

    def on_tensors(self, apply: Unary[Tensor], width: int) -> Unary[Tensor]:
        return apply

    def allocate_cache(self, num_blocks: int, pool: Tensor | None = None) -> None:
        """`pool` is the shared one of another backend, which then makes the plans' copies."""
        self._allocate(PagedAttention, num_blocks, pool)

    def begin(self, plan: StepPlan) -> None:
        """Points the operations at a step."""
        self._chunks = plan.chunks
        self._token_ids = torch.tensor(plan.token_ids, dtype=torch.long, device=self.device)
        self._logit_rows = torch.tensor(plan.logit_rows, dtype=torch.long, device=self.device)
        self._adapter_slots = None
        if any(chunk.adapter for chunk in plan.chunks):
            slots = [chunk.adapter for chunk in plan.chunks for _ in range(chunk.num_tokens)]
            self._adapter_slots = torch.tensor(slots, device=self.device)
        self._begin_cache(plan, range(len(self._cache.storages)))
        if self._geometry.states:
            self._states.begin(plan.chunks)

    def workspace_bytes(self, model: Callable[[], Tensor]) -> int:
        others = 0 if self.device.type == "cpu" else _ACCELERATOR_WORKSPACE_BYTES
        return others + self._dequantising_bytes

    def prepare(self, model: Callable[[], Tensor], num_blocks: int) -> Callable[[StepPlan], Tensor]:
        self.allocate_cache(num_blocks)

        @torch.inference_mode()
        def run(plan: StepPlan) -> Tensor:
            self.begin(plan)
            return model().float().cpu() if plan.chunks else torch.empty(0, 0)

        return run

    def store(self, layer: int, block_table: list[int], keys_and_values: Tensor) -> None:
        storage, index = self._cache.places[layer]
        storage.store(index, block_table, keys_and_values.to(self.device, self._dtype))

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        return [sample_row(logits[draw.row].numpy(), draw) for draw in draws]

    @cached_property
    def _adapters(self) -> AdapterSlots:
        sizes = self._geometry.max_loras, self.max_adapter_rank
        return AdapterSlots(*sizes, self.device, self._dtype)

    def _swiglu_activation(self) -> Unary[Tensor]:
        """Takes gates and values side by side."""
        return partial(gated, "silu")

    def _allocate(
        self, storage: Callable[..., object], num_blocks: int, pool: Tensor | None = None
    ) -> None:
        """`storage` takes what `PagedAttention` does, but the pool only if there is one."""
        self._owns_pool = pool is None
        if pool is None and self._geometry.layout.is_shared:
            pool = torch.empty(num_blocks, self.block_bytes, dtype=torch.uint8, device=self.device)
        self._pool = pool
        if pool is not None:
            storage = partial(storage, pool=pool)
            if self._geometry.states:
                self._states = States(self._geometry, pool)
        arguments = num_blocks, self._cache_dtype, self.device
        self._cache = KVStorage(self._geometry, storage, *arguments)

    def _begin_cache(self, plan: StepPlan, groups: Iterable[int]) -> None:
        """The shared pool, and the storages of these groups."""
        if self._pool is not None and self._owns_pool:
            copy_blocks(self._pool, plan.copies)
        copies = plan.copies if self._pool is None else []
        for group in groups:
            own = StepPlan(
                plan.token_ids, group_chunks(plan.chunks, group), copies, plan.logit_rows
            )
            self._cache.storages[group].begin(own)

    def _expert(self, expert: FeedForward, activation: Activation | ClampedSwiglu) -> Expert:
        activate: Unary[Tensor] = partial(gated, activation)
        if expert.gate is None:
            if isinstance(activation, ClampedSwiglu):
                raise ValueError("a clamped SwiGLU needs experts that have a gate")
            activate = ACTIVATIONS[activation]
        elif activation == "silu":
            activate = self._swiglu_activation()
        parts = [*filter(None, [expert.gate]), expert.up]
        return Expert(self.linear(*parts), activate, self.linear(expert.down), len(parts))

    def _slots_of(self, x: Tensor) -> Tensor | None:
        slots = self._adapter_slots
        return slots if slots is None or len(x) == len(slots) else slots[self._logit_rows]

    def _positions(self) -> Tensor:
        return torch.tensor(positions_of(self._chunks), device=self.device)

    def _product(self, parts: Sequence[Projection]) -> Linear[Tensor]:
        """Of parts in one scheme, or of a single `Quantised`."""
        bias = joined_bias(parts)
        if int8 := all_w8a8(parts):
            scales = torch.cat([each.scales for each in int8])
            return self._int8_linear(torch.cat([each.values for each in int8]), scales, bias)
        bias = None if bias is None else self._held(bias)
        if isinstance(quantised := parts[0].weight, Quantised):
            return partial(self._packed(quantised).linear, bias)
        weight = self._held(torch.cat([part.weight.dequantised(self._dtype) for part in parts]))
        return partial(_linear, weight, bias)

    def _packed(self, weight: Quantised) -> PackedMatrix:
        packed = PackedMatrix(weight, self.device, self._dtype)
        self._dequantising_bytes = max(self._dequantising_bytes, packed.workspace_bytes)
        return packed

    def _int8_linear(self, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Linear[Tensor]:
        return Int8Linear(weight, scales, bias, self.device)

    def _held(self, weight: Tensor) -> Tensor:
        # A copy, or the weight would change with the file that it was mapped from.
        return weight.to(self.device, self._dtype, copy=True)

    def _held_spec(self, spec: _Spec, dtype: torch.dtype = torch.float32) -> _Spec:
        tensors: dict[str, Any] = {
            name: value.to(self.device, dtype, copy=True)
            for name, value in vars(spec).items()
            if isinstance(value, Tensor)
        }
        return replace(spec, **tensors)


def _side_by_side(
    products: Sequence[Linear[Tensor]], x: Tensor, residual: Tensor | None = None
) -> Tensor:
    joined = torch.cat([product(x) for product in products], dim=1)
    return joined if residual is None else joined.add_(residual)


def _linear(
    weight: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    product = functional.linear(x, weight, bias)
    return product if residual is None else product.add_(residual)
