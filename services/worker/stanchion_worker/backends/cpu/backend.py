"""The operations as native kernels, with the portable ones standing in where told to."""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from stanchion_shared.wire.sequences import TokenLogprobs
from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu.direct_calls import DirectCalls
from stanchion_worker.backends.cpu.tape import Handle, Operation, Tape, TorchOperation
from stanchion_worker.backends.draws import NOT_FINITE, NOTHING_ALLOWED, uniform
from stanchion_worker.backends.kv_storage import KVStorage
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.backends.portable.int8 import all_w8a8
from stanchion_worker.operations import (
    Activation,
    FeedForward,
    Linear,
    Norm,
    Projection,
    Router,
    Unary,
    joined_bias,
)
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Weight

# Logits for a whole prompt can take hundreds of megabytes. No more than this outlasts the need.
_RESIDENT_LOGIT_BYTES = 64 * 2**20

_Recorder = Callable[..., Handle]


class CpuBackend:
    name = "cpu"
    device = torch.device("cpu")

    def __init__(
        self,
        geometry: Geometry,
        *,
        instruction_set: str,
        num_threads: int,
        quantization: str | None = None,
        fallbacks: Set[str] = frozenset(),
    ) -> None:
        """`fallbacks` names the methods whose work is left to the portable backend."""
        self._geometry = geometry
        self._fallbacks = fallbacks
        self._processor = _kernels.Processor(instruction_set, num_threads)
        # The layers are in one of the two caches, and the other has none.
        native, portable = geometry, replace(geometry, layers=())
        if "attention" in fallbacks:
            native, portable = portable, native
        self._portable = PortableBackend(portable, self.device)
        self._uses_torch = bool(fallbacks)
        self._tape = Tape()
        self._direct_calls = DirectCalls(geometry.max_step_tokens)
        self._format = _format(quantization or geometry.weight_dtype)
        cache_type = "int16" if geometry.cache_type == "auto" else geometry.cache_type
        self.arithmetic = ", ".join(
            [
                f"{instruction_set} kernels {_kernels.SOURCE_DIGEST}",
                f"KV {cache_type}",
                *([f"{quantization} products"] if quantization else []),
                *(f"{name} by {self._portable.arithmetic}" for name in sorted(fallbacks)),
            ]
        )
        self._grouped = _kernels.GroupedProduct(self._processor)
        self._cache = KVStorage(native, _storage, self._processor, _format(cache_type))
        native_bytes = sum(storage.block_bytes for storage in self._cache.storages)
        self.block_bytes = native_bytes + self._portable.block_bytes

    def bytes_per_weight(self, scheme: type[Weight]) -> float:
        return 1 if scheme is W8A8 else getattr(torch, self._format.name).itemsize

    def embedding(self, table: Weight) -> Callable[[], Handle]:
        if "embedding" in self._fallbacks:
            return self._by_torch(self._portable.embedding(table), table.shape[1])
        # Quantising a table that is only looked up would gain no speed.
        matrix = self._matrix([table], _format(self._geometry.weight_dtype))
        return self._kernel(_kernels.embedding, matrix)

    def tied_embedding(self, table: Projection) -> tuple[Callable[[], Handle], Linear[Handle]]:
        if "tied_embedding" in self._fallbacks:
            return self.embedding(table.weight), self.linear(table)
        matrix = self._matrix([table.weight], self._format)
        return (
            self._kernel(_kernels.embedding, matrix),
            self._kernel(_kernels.Linear, matrix, []),
        )

    def given_rows(self, supply: Callable[[], Tensor], width: int) -> Callable[[], Handle]:
        return self._by_torch(supply, width)

    def layer_norm(self, norm: Norm, epsilon: float) -> Unary[Handle]:
        if "layer_norm" in self._fallbacks:
            return self._by_torch(self._portable.layer_norm(norm, epsilon))
        weight, bias = norm.weight.tolist(), _listed(norm.bias) or [0.0] * len(norm.weight)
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
        biases = _listed(joined_bias(norms))
        return self._kernel(_kernels.slice_norms, sizes, weights, biases, epsilon)

    def linear(self, *parts: Projection) -> Linear[Handle]:
        if self._falls_back("linear", parts):
            return self._by_torch(self._portable.linear(*parts), sum(len(p.weight) for p in parts))
        return self._recorder(self._product(parts))

    def swiglu(self, gate: Projection, up: Projection) -> Unary[Handle]:
        if self._falls_back("swiglu", (gate, up)):
            return self._by_torch(self._portable.swiglu(gate, up), len(up.weight))
        return self._recorder(self._product((gate, up), gated=True))

    def activation(self, kind: Activation, is_gated: bool = False) -> Unary[Handle]:
        if "activation" in self._fallbacks:
            apply = self._portable.activation(kind, is_gated)
            return lambda x: self._by_torch(apply, x.width // 2 if is_gated else x.width)(x)
        return self._kernel(_kernels.activation, _kernels.Activation[kind], is_gated)

    def scale(self, factor: float) -> Unary[Handle]:
        if "scale" in self._fallbacks:
            return self._by_torch(self._portable.scale(factor))
        return self._kernel(_kernels.scaled_sum, factor)

    def add(self, x: Handle, y: Handle) -> Handle:
        if "add" in self._fallbacks:
            return self._by_torch(self._portable.add)(x, y)
        return self._kernel(_kernels.scaled_sum, 1)(x, y)

    def bidirectional_attention(self, num_heads: int) -> Unary[Handle]:
        if "bidirectional_attention" in self._fallbacks:
            apply = self._portable.bidirectional_attention(num_heads)
            return lambda x: self._by_torch(apply, x.width // 3)(x)
        return self._kernel(_kernels.bidirectional_attention, num_heads)

    def attention(self, layer: int) -> Unary[Handle]:
        if "attention" in self._fallbacks:
            spec = self._geometry.layers[layer]
            return self._by_torch(self._portable.attention(layer), spec.num_heads * spec.head_size)
        return self._recorder(_kernels.attention(*self._cache.places[layer]))

    def latent_attention(
        self, layer: int, key_up: Tensor, value_up: Tensor
    ) -> Callable[[Handle, Handle], Handle]:
        if "attention" in self._fallbacks:
            apply = self._portable.latent_attention(layer, key_up, value_up)
            return self._by_torch(apply, value_up.shape[:2].numel())
        into_latent = [self._exact_product(head.T) for head in key_up]
        to_value = [self._exact_product(head) for head in value_up]
        arguments = *self._cache.places[layer], self._grouped, into_latent, to_value
        return self._recorder(_kernels.LatentAttention(*arguments))

    def experts(self, router: Router, experts: Iterable[FeedForward]) -> Linear[Handle]:
        if "experts" in self._fallbacks:
            return self._by_torch(self._portable.experts(router, experts))
        gate_ups, downs = [], []
        for expert in experts:
            gate_ups.append(self._product((expert.gate, expert.up), gated=True))
            downs.append(self._product((expert.down,)))
        scorer, bias = self._exact_product(router.weight), _listed(router.choice_bias)
        mixture = _kernels.Experts(self._grouped, scorer, router, bias, gate_ups, downs)
        return self._recorder(mixture)

    def logit_rows(self, x: Handle) -> Handle:
        if "logit_rows" in self._fallbacks:
            return self._by_torch(self._portable.logit_rows)(x)
        return self._tape.record(_kernels.logit_rows(), x)

    def collective(self, exchange: Unary[Tensor], width: int | None = None) -> Unary[Handle]:
        return self._by_torch(exchange, width)

    def torch_model(self, model: nn.Module, width: int) -> Callable[[], Handle]:
        self._uses_torch = True
        self.arithmetic += f", the rest by {self._portable.arithmetic}"
        run = torch.inference_mode()(self._portable.torch_model(model, width))
        return self._by_torch(run, width)

    def on_tensors(self, apply: Unary[Handle], width: int) -> Unary[Tensor]:
        output = apply(Handle(width))
        return self._direct_calls.bind(self._tape.take_back(), width, output.width)

    def workspace_bytes(self, model: Callable[[], Handle]) -> int:
        return 0

    def prepare(self, model: Callable[[], Handle], num_blocks: int) -> Callable[[StepPlan], Tensor]:
        self._portable.allocate_cache(num_blocks)
        for storage in self._cache.storages:
            storage.allocate(num_blocks)
        result = model()
        segments, output = self._tape.compile(result, self._geometry.max_step_tokens)
        num_resident_rows = _RESIDENT_LOGIT_BYTES // (result.width * torch.float32.itemsize)

        def run(plan: StepPlan) -> Tensor:
            step = _kernels.Step(plan)
            if self._uses_torch:
                self._portable.begin(plan)
            for storage in self._cache.storages:
                storage.begin(step)
            if not plan.chunks:
                return torch.empty(0, result.width)
            for segment in segments:
                segment(step)
            output.trim(num_resident_rows)
            return torch.from_numpy(output.view())

        return run

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        if "sample" in self._fallbacks:
            return self._portable.sample(logits, draws)
        uniforms = [uniform(draw) for draw in draws]
        outcomes = _kernels.sample(self._processor, logits.numpy(), draws, uniforms)
        return [_sample_of(outcome) for outcome in outcomes]

    def _product(self, parts: Sequence[Projection], *, gated: bool = False) -> _kernels.Linear:
        if int8 := all_w8a8(parts):
            values = [each.values.contiguous() for each in int8]
            scales = torch.cat([each.scales for each in int8]).tolist()
            matrix = _kernels.Matrix(self._processor, values, _kernels.Format.w8a8, gated, scales)
        else:
            matrix = self._matrix([part.weight for part in parts], self._format, gated)
        return _kernels.Linear(self._processor, matrix, _listed(joined_bias(parts)))

    def _matrix(
        self, parts: list[Weight], format_: _kernels.Format, gated: bool = False
    ) -> _kernels.Matrix:
        values = [part.dequantised(self._geometry.weight_dtype).contiguous() for part in parts]
        return _kernels.Matrix(self._processor, values, format_, gated)

    def _exact_product(self, weight: Tensor) -> _kernels.Linear:
        """For the small matrices that `--quantization` leaves alone."""
        matrix = _kernels.Matrix(self._processor, [weight.contiguous()], _format(weight.dtype))
        return _kernels.Linear(self._processor, matrix, [])

    def _falls_back(self, name: str, parts: Sequence[Projection]) -> bool:
        return ("int8_linear" if all_w8a8(parts) else name) in self._fallbacks

    def _recorder(self, operation: Operation) -> _Recorder:
        return partial(self._tape.record, operation)

    def _kernel(self, kind: Callable[..., Operation], *arguments: object) -> _Recorder:
        return self._recorder(kind(self._processor, *arguments))

    def _by_torch(self, apply: Callable[..., Tensor], width: int | None = None) -> _Recorder:
        return self._recorder(TorchOperation(apply, width))


def _storage(
    geometry: Geometry, processor: _kernels.Processor, format_: _kernels.Format
) -> _kernels.GroupStorage:
    group = geometry.attention
    kind = _kernels.PagedLatents if group.latent_size else _kernels.PagedAttention
    return kind(processor, group, geometry.block_size, format_)


def _listed(values: Tensor | None) -> list[float]:
    return [] if values is None else values.tolist()


def _format(name: str | torch.dtype) -> _kernels.Format:
    return _kernels.Format[str(name).removeprefix("torch.")]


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
