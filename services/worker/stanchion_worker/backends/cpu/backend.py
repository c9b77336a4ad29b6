"""The operations as native kernels, with the portable ones standing in where told to."""

from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial

import torch
from torch import Tensor, nn

from stanchion_shared.wire.sequences import TokenLogprobs
from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu.direct_calls import DirectCalls
from stanchion_worker.backends.cpu.tape import Activation, Operation, Tape, TorchOperation
from stanchion_worker.backends.draws import NOT_FINITE, NOTHING_ALLOWED, uniform
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.operations import (
    FeedForward,
    Linear,
    Norm,
    Projection,
    Router,
    joined_bias,
    joined_scales,
)
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan

# Logits for a whole prompt can take hundreds of megabytes. No more than this outlasts the need.
_RESIDENT_LOGIT_BYTES = 64 * 2**20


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
        self._portable = PortableBackend(geometry, self.device)
        self._uses_torch = bool(fallbacks)
        self._tape = Tape()
        self._direct_calls = DirectCalls(geometry.max_step_tokens)
        self._format = _format(quantization or geometry.weight_dtype)
        self.bytes_per_weight: int = getattr(torch, self._format.name).itemsize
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
        self._attention = _paged_cache(self._processor, geometry, _format(cache_type))
        cache_owner = self._portable if "attention" in fallbacks else self._attention
        self.block_bytes: int = cache_owner.block_bytes

    def embedding(self, table: Tensor) -> Callable[[], Activation]:
        if "embedding" in self._fallbacks:
            return self._recorder(TorchOperation(self._portable.embedding(table), table.shape[1]))
        # Quantising a table that is only looked up would gain no speed.
        matrix = _kernels.Matrix(self._processor, [table], _format(table.dtype))
        return self._recorder(_kernels.Embedding(self._processor, matrix))

    def tied_embedding(self, table: Tensor) -> tuple[Callable[[], Activation], Linear[Activation]]:
        if "tied_embedding" in self._fallbacks:
            return self.embedding(table), self.linear(Projection(table))
        matrix = _kernels.Matrix(self._processor, [table], self._format)
        return (
            self._recorder(_kernels.Embedding(self._processor, matrix)),
            self._linear_recorder(_kernels.Linear(self._processor, matrix, [])),
        )

    def rms_norm(self, weight: Tensor, epsilon: float) -> Callable[[Activation], Activation]:
        if "rms_norm" in self._fallbacks:
            return self._recorder(TorchOperation(self._portable.rms_norm(weight, epsilon)))
        return self._recorder(_kernels.RmsNorm(self._processor, weight.tolist(), epsilon))

    def slice_norms(
        self, norms: Sequence[Norm], epsilon: float
    ) -> Callable[[Activation], Activation]:
        if "slice_norms" in self._fallbacks:
            return self._recorder(TorchOperation(self._portable.slice_norms(norms, epsilon)))
        sizes = [len(norm.weight) for norm in norms]
        weights = torch.cat([norm.weight for norm in norms]).tolist()
        biases = _listed(joined_bias(norms))
        return self._recorder(_kernels.SliceNorms(self._processor, sizes, weights, biases, epsilon))

    def linear(self, *parts: Projection) -> Linear[Activation]:
        if self._falls_back("linear", parts):
            width = sum(len(part.weight) for part in parts)
            return self._linear_recorder(TorchOperation(self._portable.linear(*parts), width))
        return self._linear_recorder(self._product(parts))

    def swiglu(self, gate: Projection, up: Projection) -> Callable[[Activation], Activation]:
        if self._falls_back("swiglu", (gate, up)):
            return self._recorder(TorchOperation(self._portable.swiglu(gate, up), len(up.weight)))
        return self._recorder(self._product((gate, up), gated=True))

    def attention(self, layer: int) -> Callable[[Activation], Activation]:
        if "attention" in self._fallbacks or isinstance(self._attention, _kernels.PagedLatents):
            width = self._geometry.attention.num_heads * self._geometry.attention.head_size
            return self._recorder(TorchOperation(self._portable.attention(layer), width))
        return self._recorder(_kernels.Attention(self._attention, layer))

    def latent_attention(
        self, layer: int, key_up: Tensor, value_up: Tensor
    ) -> Callable[[Activation, Activation], Activation]:
        if "attention" in self._fallbacks or isinstance(self._attention, _kernels.PagedAttention):
            apply = self._portable.latent_attention(layer, key_up, value_up)
            return self._recorder(TorchOperation(apply, value_up.shape[:2].numel()))
        into_latent = [self._exact_product(head.T) for head in key_up]
        to_value = [self._exact_product(head) for head in value_up]
        return self._recorder(
            _kernels.LatentAttention(self._attention, layer, self._grouped, into_latent, to_value)
        )

    def experts(self, router: Router, experts: Iterable[FeedForward]) -> Linear[Activation]:
        if "experts" in self._fallbacks:
            return self._linear_recorder(TorchOperation(self._portable.experts(router, experts)))
        gate_ups, downs = [], []
        for expert in experts:
            gate_ups.append(self._product((expert.gate, expert.up), gated=True))
            downs.append(self._product((expert.down,)))
        scorer, bias = self._exact_product(router.weight), _listed(router.choice_bias)
        return self._linear_recorder(
            _kernels.Experts(self._grouped, scorer, router, bias, gate_ups, downs)
        )

    def logit_rows(self, x: Activation) -> Activation:
        if "logit_rows" in self._fallbacks:
            return self._tape.record(TorchOperation(self._portable.logit_rows), x)
        return self._tape.record(_kernels.LogitRows(), x)

    def collective(
        self, exchange: Callable[[Tensor], Tensor], width: int | None = None
    ) -> Callable[[Activation], Activation]:
        return self._recorder(TorchOperation(exchange, width))

    def torch_model(self, model: nn.Module, width: int) -> Callable[[], Activation]:
        self._uses_torch = True
        self.arithmetic += f", the rest by {self._portable.arithmetic}"
        run = torch.inference_mode()(self._portable.torch_model(model, width))
        return self._recorder(TorchOperation(run, width))

    def on_tensors(
        self, apply: Callable[[Activation], Activation], width: int
    ) -> Callable[[Tensor], Tensor]:
        output = apply(Activation(width))
        return self._direct_calls.bind(self._tape.take_back(), width, output.width)

    def workspace_bytes(self, model: Callable[[], Activation]) -> int:
        return 0

    def prepare(
        self, model: Callable[[], Activation], num_blocks: int
    ) -> Callable[[StepPlan], Tensor]:
        has_native_cache = "attention" not in self._fallbacks
        if has_native_cache:
            self._attention.allocate(num_blocks)
        else:
            self._portable.allocate_cache(num_blocks)
        result = model()
        segments, output = self._tape.compile(result, self._geometry.max_step_tokens)
        num_resident_rows = _RESIDENT_LOGIT_BYTES // (result.width * torch.float32.itemsize)

        def run(plan: StepPlan) -> Tensor:
            step = _kernels.Step(plan)
            if self._uses_torch:
                self._portable.begin(plan)
            if has_native_cache:
                self._attention.begin(step)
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
        if (scales := joined_scales(parts)) is None:
            dtype = self._geometry.weight_dtype
            weights = [part.dequantised(dtype).weight.contiguous() for part in parts]
            matrix = _kernels.Matrix(self._processor, weights, self._format, gated)
        else:
            weights, format_ = [part.weight for part in parts], _kernels.Format.w8a8
            matrix = _kernels.Matrix(self._processor, weights, format_, gated, scales.tolist())
        return _kernels.Linear(self._processor, matrix, _listed(joined_bias(parts)))

    def _exact_product(self, weight: Tensor) -> _kernels.Linear:
        """For the small matrices that `--quantization` leaves alone."""
        matrix = _kernels.Matrix(self._processor, [weight.contiguous()], _format(weight.dtype))
        return _kernels.Linear(self._processor, matrix, [])

    def _falls_back(self, name: str, parts: Sequence[Projection]) -> bool:
        return (name if joined_scales(parts) is None else "int8_linear") in self._fallbacks

    def _recorder(self, operation: Operation) -> Callable[..., Activation]:
        return partial(self._tape.record, operation)

    def _linear_recorder(self, operation: Operation) -> Linear[Activation]:
        def record(x: Activation, residual: Activation | None = None) -> Activation:
            return self._tape.record(operation, *((x,) if residual is None else (x, residual)))

        return record


def _paged_cache(
    processor: _kernels.Processor, geometry: Geometry, format_: _kernels.Format
) -> _kernels.PagedAttention | _kernels.PagedLatents:
    spec = geometry.attention
    if spec.latent_size:
        return _kernels.PagedLatents(processor, spec, geometry.block_size, format_)
    return _kernels.PagedAttention(
        processor,
        spec.num_layers,
        spec.num_heads,
        spec.num_kv_heads,
        spec.head_size,
        geometry.block_size,
        format_,
        spec.rope_frequencies,
        spec.custom_scale,
        spec.window,
    )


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
