"""The operations as native kernels, with the portable ones standing in where told to."""

import sys
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stanchion_shared.wire.sequences import TokenLogprobs
from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu import adapter_strips
from stanchion_worker.backends.cpu.cache import Cache, without_layers
from stanchion_worker.backends.cpu.direct_calls import DirectCalls, attend_on_tensors
from stanchion_worker.backends.cpu.products import format_of, listed
from stanchion_worker.backends.cpu.shared_products import SharedProducts
from stanchion_worker.backends.cpu.tape import Handle, Operation, Tape, TorchOperation
from stanchion_worker.backends.draws import NOT_FINITE, NOTHING_ALLOWED, uniform
from stanchion_worker.backends.portable.backend import PortableBackend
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
    PackedAdapter,
    Projection,
    Router,
    StateSpace,
    Unary,
    joined_bias,
)
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.runner import ProductType
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats, Weight

# Logits for a whole prompt can take hundreds of megabytes. No more than this outlasts the need.
_RESIDENT_LOGIT_BYTES = 64 * 2**20
# Each lane runs Python for every batch, and has buffers of its own.
_MAX_LANES = 8

_Recorder = Callable[..., Handle]


@dataclass(frozen=True)
class _Product:
    """Records one native product, which can take adapters' updates in as it writes its outputs."""

    tape: Tape
    linear: _kernels.Linear

    def __call__(self, x: Handle, residual: Handle | None = None, /) -> Handle:
        return self.tape.record(self.linear, x, residual)


@dataclass(frozen=True)
class _Mixture:
    tape: Tape
    operation: Operation

    def __call__(
        self, x: Handle, residual: Handle | None = None, /, *, routed_on: Handle | None = None
    ) -> Handle:
        return self.tape.record(self.operation, x, routed_on or x, residual)


@dataclass(frozen=True)
class _Latents:
    tape: Tape
    attention: _kernels.LatentAttention

    def __call__(self, *inputs: Handle) -> Handle:
        return self.tape.record(self.attention, *inputs)


class CpuBackend:
    name = "cpu"
    max_blocks = sys.maxsize
    device = torch.device("cpu")

    def __init__(
        self,
        geometry: Geometry,
        *,
        instruction_set: str,
        num_threads: int,
        quantization: ProductType | None = None,
        keeps_float32: bool = False,
        fallbacks: Set[str] = frozenset(),
        matrices: list[_kernels.Matrix] | None = None,  # packed by another, for the same model
    ) -> None:
        """`fallbacks` names the methods whose work is left to the portable backend.

        "attention" stands for all that read the layers' cache, since each side has its own format.
        """
        self._geometry = geometry
        self._fallbacks = fallbacks
        self._processor = _kernels.Processor(instruction_set, num_threads)
        attends = "attention" not in fallbacks
        portable = without_layers(geometry) if attends else geometry
        self._portable = PortableBackend(portable, self.device)
        self._uses_torch = bool(fallbacks)
        self._may_round = geometry.weight_dtype != torch.float32 or quantization is not None
        self._tape = Tape()
        self._num_tokens = 0  # in the current step
        self._direct_calls = DirectCalls(geometry.max_step_tokens)
        matrices = [] if matrices is None else matrices
        self._products = SharedProducts(
            matrices, self._processor, geometry.weight_dtype, quantization, keeps_float32
        )
        self._adapters = _kernels.AdapterSlots(self._processor, geometry.max_loras)
        self._num_lanes = num_threads if 1 < num_threads <= _MAX_LANES and not fallbacks else 0
        self._make_lane = partial(
            CpuBackend,
            instruction_set=instruction_set,
            num_threads=1,
            quantization=quantization,
            keeps_float32=keeps_float32,
            matrices=matrices,
        )
        cache_type = {"auto": "int16", "fp8": "int8"}.get(geometry.cache_type, geometry.cache_type)
        self.arithmetic = ", ".join(
            [
                f"{instruction_set} kernels {_kernels.SOURCE_DIGEST}",
                f"KV {cache_type}",
                *([f"{quantization} products"] if quantization else []),
                *(["float32 activations"] if keeps_float32 else []),
                *(f"{name} by {self._portable.arithmetic}" for name in sorted(fallbacks)),
            ]
        )
        self._cache = Cache(
            geometry,
            self._processor,
            format_of(cache_type),
            attends=attends,
            portable_bytes=self._portable.block_bytes,
        )
        self.block_bytes = self._cache.block_bytes
        self.float_bytes = self._products.float_bytes

    def lanes(self, max_step_tokens: int) -> list["CpuBackend"]:
        geometry = replace(self._geometry, max_step_tokens=max_step_tokens)
        return [self._make_lane(geometry) for _ in range(self._num_lanes)]

    def embedding(self, table: Weight) -> Callable[[], Handle]:
        if self._falls_back("embedding", table):
            return self._by_torch(self._portable.embedding(table), table.shape[1])
        matrix = self._products.table(table, is_multiplied=False)
        return self._kernel(_kernels.embedding, matrix)

    def tied_embedding(self, table: Projection) -> tuple[Callable[[], Handle], Linear[Handle]]:
        if self._falls_back("tied_embedding", table.weight):
            return self.embedding(table.weight), self.linear(table)
        matrix = self._products.table(table.weight, is_multiplied=True)
        head = _Product(self._tape, _kernels.Linear(self._processor, matrix, []))
        return self._kernel(_kernels.embedding, matrix), head

    def position_embedding(self, table: Tensor) -> Callable[[], Handle]:
        if "embedding" in self._fallbacks:
            return self._by_torch(self._portable.position_embedding(table), table.shape[1])
        matrix = self._products.table(Floats(table), is_multiplied=False)
        return self._kernel(_kernels.position_embedding, matrix)

    def given_rows(self, supply: Callable[[], Tensor], width: int) -> Callable[[], Handle]:
        return self._by_torch(supply, width)

    def layer_norm(self, norm: Norm, epsilon: float) -> Unary[Handle]:
        if "layer_norm" in self._fallbacks:
            return self._by_torch(self._portable.layer_norm(norm, epsilon))
        weight, bias = norm.weight.tolist(), listed(norm.bias) or [0.0] * len(norm.weight)
        return self._kernel(_kernels.layer_norm, weight, bias, epsilon)

    def rms_norm(self, weight: Tensor, epsilon: float) -> Unary[Handle]:
        if "rms_norm" in self._fallbacks:
            return self._by_torch(self._portable.rms_norm(weight, epsilon))
        return self._kernel(_kernels.rms_norm, weight.tolist(), epsilon)

    def slice_norms(self, norms: Sequence[Norm], epsilon: float) -> Unary[Handle]:
        if "slice_norms" in self._fallbacks:
            return self._by_torch(self._portable.slice_norms(norms, epsilon))
        sizes = [len(norm.weight) for norm in norms]
        weights = torch.cat([norm.weight for norm in norms]).tolist()
        biases = listed(joined_bias(norms))
        return self._kernel(_kernels.slice_norms, sizes, weights, biases, epsilon)

    def linear(self, *parts: Projection) -> Linear[Handle]:
        if self._falls_back("linear", *(part.weight for part in parts)):
            return self._by_torch(self._portable.linear(*parts), sum(len(p.weight) for p in parts))
        products = [_Product(self._tape, each) for each in self._products.linears(*parts)]
        if len(products) == 1:
            return products[0]
        join = self._kernel(_kernels.side_by_side)

        def apply(x: Handle, residual: Handle | None = None) -> Handle:
            joined = join(*(product(x) for product in products))
            return self.add(joined, residual) if residual else joined

        return apply

    def swiglu(self, gate: Projection, up: Projection) -> Unary[Handle]:
        if self._falls_back("swiglu", gate.weight, up.weight):
            return self._by_torch(self._portable.swiglu(gate, up), len(up.weight))
        if fused := self._products.gated(gate, up, "silu"):
            return self._recorder(fused)
        project, activate = self.linear(gate, up), self.activation("silu", is_gated=True)
        return lambda x: activate(project(x))

    @property
    def max_adapter_rank(self) -> int:
        if "adapters" in self._fallbacks:
            return self._portable.max_adapter_rank
        return self._geometry.max_lora_rank or adapter_strips.MAX_RANK

    def adapted(
        self, product: Linear[Handle], num_inputs: int, widths: Sequence[int]
    ) -> Linear[Handle]:
        if "adapters" in self._fallbacks:
            update = self._by_torch(self._portable.adding_updates(num_inputs, widths))
        else:
            low_rank = _kernels.LowRank(self._adapters, num_inputs, widths)
            if isinstance(product, _Product):
                product.linear.adapt(low_rank)
                return product
            update = self._recorder(_kernels.add_updates(low_rank))
        return lambda x, residual=None: update(product(x, residual), x)

    def adapted_swiglu(self, gate: Projection, up: Projection) -> Unary[Handle]:
        width, num_inputs = up.weight.shape
        by_torch = (
            self._falls_back("swiglu", gate.weight, up.weight) or "adapters" in self._fallbacks
        )
        if not by_torch and (fused := self._products.gated(gate, up, "silu")):
            return self.adapted(_Product(self._tape, fused), num_inputs, [width, width])
        project = self.adapted(self.linear(gate, up), num_inputs, [width, width])
        activate = self.activation("silu", is_gated=True)
        return lambda x: activate(project(x))

    def adapted_lookup(self, num_tokens: int, width: int) -> Unary[Handle]:
        if "adapters" in self._fallbacks:
            return self._by_torch(self._portable.adapted_lookup(num_tokens, width))
        low_rank = _kernels.LowRank(self._adapters, num_tokens, [width], is_lookup=True)
        return self._recorder(_kernels.add_updates(low_rank))

    def adapt_experts(self, mixture: Mixture[Handle]) -> Mixture[Handle] | None:
        assert isinstance(mixture, _Mixture)
        if "adapters" in self._fallbacks or not isinstance(mixture.operation, _kernels.Experts):
            return None
        mixture.operation.adapt(self._adapters)
        return mixture

    def adapt_latent_attention(self, attend: _Recorder) -> _Recorder | None:
        if "adapters" in self._fallbacks or not isinstance(attend, _Latents):
            return None
        attend.attention.adapt(self._adapters)
        return attend

    def pack_adapter(self, updates: Sequence[LowRank | None]) -> PackedAdapter:
        if "adapters" in self._fallbacks:
            return self._portable.pack_adapter(updates)
        is_wide = self._geometry.weight_dtype == torch.float32
        return adapter_strips.pack(updates, torch.float32 if is_wide else torch.float16)

    def place_adapter(self, slot: int, adapter: Any) -> None:
        if "adapters" in self._fallbacks:
            self._portable.place_adapter(slot, adapter)
        else:
            self._adapters.place(slot, adapter)

    def activation(self, kind: Activation, is_gated: bool = False) -> Unary[Handle]:
        if "activation" in self._fallbacks:
            apply = self._portable.activation(kind, is_gated)
            return lambda x: self._by_torch(apply, x.width // 2 if is_gated else x.width)(x)
        return self._kernel(_kernels.activation, _kernels.Activation[kind], is_gated)

    def scale(self, factor: float) -> Unary[Handle]:
        if "scale" in self._fallbacks:
            return self._by_torch(self._portable.scale(factor))
        return self._kernel(_kernels.scaled_sum, factor)

    def soft_cap(self, limit: float) -> Unary[Handle]:
        if "soft_cap" in self._fallbacks:
            return self._by_torch(self._portable.soft_cap(limit))
        return self._kernel(_kernels.soft_cap, limit)

    def add(self, x: Handle, y: Handle) -> Handle:
        if "add" in self._fallbacks:
            return self._by_torch(self._portable.add)(x, y)
        return self._kernel(_kernels.scaled_sum, 1)(x, y)

    def multiply(self, x: Handle, y: Handle) -> Handle:
        if "multiply" in self._fallbacks:
            return self._by_torch(self._portable.multiply)(x, y)
        return self._kernel(_kernels.multiply)(x, y)

    def columns(self, part: range) -> Unary[Handle]:
        if "columns" in self._fallbacks:
            return self._by_torch(self._portable.columns(part), len(part))
        return self._kernel(_kernels.columns, part.start, len(part), part.step)

    def bidirectional_attention(self, spec: BidirectionalSpec) -> Unary[Handle]:
        if "bidirectional_attention" in self._fallbacks:
            apply = self._portable.bidirectional_attention(spec)
            return lambda x: self._by_torch(apply, x.width // 3)(x)
        spec = replace(spec, may_round=spec.may_round and self._may_round)
        return self._kernel(_kernels.bidirectional_attention, spec)

    def attention(self, layer: int, sinks: Tensor | None = None) -> Unary[Handle]:
        if "attention" in self._fallbacks:
            spec, apply = self._geometry.layers[layer], self._portable.attention(layer, sinks)
            return self._by_torch(apply, spec.num_heads * spec.head_size)
        return self._recorder(_kernels.attention(*self._cache.places[layer], listed(sinks)))

    def shared_attention(self, layer: int) -> Unary[Handle]:
        if "attention" in self._fallbacks:
            return self._by_torch(self._portable.shared_attention(layer))
        return self._recorder(_kernels.shared_attention(*self._cache.places[layer]))

    def latent_attention(self, layer: int, key_up: Tensor, value_up: Tensor) -> _Recorder:
        if "attention" in self._fallbacks:
            apply = self._portable.latent_attention(layer, key_up, value_up)
            return self._by_torch(apply, value_up.shape[:2].numel())
        into_latent = [self._products.exact(head.T) for head in key_up]
        to_value = [self._products.exact(head) for head in value_up]
        arguments = *self._cache.places[layer], self._products.grouped, into_latent, to_value
        return _Latents(self._tape, _kernels.LatentAttention(*arguments))

    def convolution(self, state: int, spec: Convolution) -> Unary[Handle]:
        if "convolution" in self._fallbacks:
            return self._by_torch(self._portable.convolution(state, spec))
        activation = _kernels.Activation[spec.activation] if spec.activation else None
        return self._kernel(_kernels.convolution, self._cache.states[state], spec, activation)

    def delta_rule(self, state: int, spec: DeltaRule) -> Unary[Handle]:
        if "delta_rule" in self._fallbacks:
            width = len(spec.rates) * spec.value_size
            return self._by_torch(self._portable.delta_rule(state, spec), width)
        return self._kernel(_kernels.delta_rule, self._cache.states[state], spec)

    def state_space(self, state: int, spec: StateSpace) -> Unary[Handle]:
        if "state_space" in self._fallbacks:
            width = len(spec.rates) * spec.value_size
            return self._by_torch(self._portable.state_space(state, spec), width)
        return self._kernel(_kernels.state_space, self._cache.states[state], spec)

    def experts(
        self,
        router: Router,
        experts: Iterable[FeedForward],
        activation: Activation | ClampedSwiglu = "silu",
    ) -> Mixture[Handle]:
        falls_back = "experts" in self._fallbacks
        if self._fallbacks and not falls_back:  # their products may be among those that failed
            experts = list(experts)
            parts = (part for x in experts for part in (x.gate, x.up, x.down) if part)
            falls_back = self._falls_back("experts", *(part.weight for part in parts))
        if not falls_back:
            return _Mixture(self._tape, self._products.experts(router, experts, activation))
        apply = self._portable.experts(router, experts, activation)
        by_torch = TorchOperation(lambda x, on, *residual: apply(x, *residual, routed_on=on))
        return _Mixture(self._tape, by_torch)

    def logit_rows(self, x: Handle) -> Handle:
        if "logit_rows" in self._fallbacks:
            return self._by_torch(self._portable.logit_rows)(x)
        return self._tape.record(_kernels.logit_rows(), x)

    def blank_rows(self) -> Handle:
        return self._by_torch(lambda: torch.empty(self._num_tokens, 1), 1)()

    def collective(self, exchange: Unary[Tensor], width: int | None = None) -> Unary[Handle]:
        return self._by_torch(exchange, width)

    def either(
        self, condition: Callable[[], bool], then: _Recorder, otherwise: _Recorder
    ) -> Callable[[], Handle]:
        return partial(self._tape.record_either, condition, then, otherwise)

    def torch_model(self, model: nn.Module, width: int) -> Callable[[], Handle]:
        self._uses_torch = True
        self.arithmetic += f", the rest by {self._portable.arithmetic}"
        run = torch.inference_mode()(self._portable.torch_model(model, width))
        return self._by_torch(run, width)

    def on_tensors(self, apply: Unary[Handle], width: int) -> Unary[Tensor]:
        first, x = len(self._tape), Handle(width)
        output = apply(x)
        if len(self._tape) > first + 1:  # a product and its updates, of which one has fallen back
            return self._tape.split_off(first, x, output, self._geometry.max_step_tokens)
        return self._direct_calls.bind(self._tape.take_back(), width, output.width)

    def on_views(self, apply: Unary[Handle], width: int) -> Unary[Tensor]:
        """`on_tensors` without its copies; see `DirectCalls.lend`."""
        output = apply(Handle(width))
        return self._direct_calls.lend(self._tape.take_back(), width, output.width)

    def attention_on_tensors(self) -> Callable[..., Tensor]:
        """See `attend_on_tensors`."""
        return partial(attend_on_tensors, self._processor, self._may_round)

    def workspace_bytes(self, model: Callable[[], Handle]) -> int:
        return 0

    def prepare(self, model: Callable[[], Handle], num_blocks: int) -> Callable[[StepPlan], Tensor]:
        self._portable.allocate_cache(num_blocks, self._cache.allocate(num_blocks))
        result = model()
        segments, buffers = self._tape.compile(result, self._geometry.max_step_tokens)
        output = buffers[result]
        # Logits that are scaled or capped pass through several.
        logit_buffers = {rows for x, rows in buffers.items() if x.width == result.width}
        num_resident_rows = _RESIDENT_LOGIT_BYTES // (result.width * torch.float32.itemsize)

        def run(plan: StepPlan) -> Tensor:
            step, self._num_tokens = _kernels.Step(plan), len(plan.token_ids)
            self._cache.begin(step)
            if self._geometry.max_loras:
                self._adapters.begin(step)
            if self._uses_torch:
                self._portable.begin(plan)
            if not plan.chunks:
                return torch.empty(0, result.width)
            for segment in segments:
                segment(step)
            for rows in logit_buffers:
                rows.trim(num_resident_rows)
            return torch.from_numpy(output.view())

        return run

    def store(self, layer: int, block_table: list[int], keys_and_values: Tensor) -> None:
        if "attention" in self._fallbacks:
            self._portable.store(layer, block_table, keys_and_values)
        else:
            self._cache.store(layer, block_table, keys_and_values)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        if "sample" in self._fallbacks:
            return self._portable.sample(logits, draws)
        uniforms = [uniform(draw) for draw in draws]
        outcomes = _kernels.sample(self._processor, logits.numpy(), draws, uniforms)
        return [_sample_of(outcome) for outcome in outcomes]

    def _falls_back(self, name: str, *weights: Weight) -> bool:
        """The self-check tries each scheme's products under a name of their own."""
        names = {Quantised: "quantised_linear", W8A8: "int8_linear"}
        if "embedding" in name:  # which dequantises W8A8
            del names[W8A8]
        return any(names.get(type(weight), name) in self._fallbacks for weight in weights)

    def _recorder(self, operation: Operation) -> _Recorder:
        return partial(self._tape.record, operation)

    def _kernel(self, kind: Callable[..., Operation], *arguments: object) -> _Recorder:
        return self._recorder(kind(self._processor, *arguments))

    def _by_torch(self, apply: Callable[..., Tensor], width: int | None = None) -> _Recorder:
        return self._recorder(TorchOperation(apply, width))


def _sample_of(outcome: _kernels.Outcome) -> Sample | DrawFailure:
    match outcome.verdict:
        case _kernels.Verdict.drawn:
            logprob = outcome.logprob
            logprobs = None if logprob is None else TokenLogprobs(logprob, outcome.top)
            return Sample(outcome.token_id, logprobs)
        case _kernels.Verdict.not_finite:
            return DrawFailure(NOT_FINITE)
        case _kernels.Verdict.nothing_allowed:
            return DrawFailure(NOTHING_ALLOWED)
