"""The operations as native kernels, with the portable ones standing in where told to."""

from collections.abc import Callable, Sequence, Set
from functools import partial

import torch
from torch import Tensor

from stanchion_shared.sequences import TokenLogprobs
from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu.tape import Activation, Operation, Tape, TorchOperation
from stanchion_worker.backends.draws import NOT_FINITE, NOTHING_ALLOWED, uniform
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.models.operations import Linear, Projection, joined_bias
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
        self._tape = Tape()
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
        spec = geometry.attention
        self._attention = _kernels.PagedAttention(
            self._processor,
            spec.num_layers,
            spec.num_heads,
            spec.num_kv_heads,
            spec.head_size,
            geometry.block_size,
            _format(cache_type),
            spec.rope_frequencies,
        )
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

    def linear(self, *parts: Projection) -> Linear[Activation]:
        if "linear" in self._fallbacks:
            width = sum(len(part.weight) for part in parts)
            return self._linear_recorder(TorchOperation(self._portable.linear(*parts), width))
        return self._linear_recorder(self._product(parts, gated=False))

    def swiglu(self, gate: Projection, up: Projection) -> Callable[[Activation], Activation]:
        if "swiglu" in self._fallbacks:
            return self._recorder(TorchOperation(self._portable.swiglu(gate, up), len(up.weight)))
        return self._recorder(self._product((gate, up), gated=True))

    def attention(self, layer: int) -> Callable[[Activation], Activation]:
        if "attention" in self._fallbacks:
            width = self._geometry.attention.num_heads * self._geometry.attention.head_size
            return self._recorder(TorchOperation(self._portable.attention(layer), width))
        return self._recorder(_kernels.Attention(self._attention, layer))

    def logit_rows(self, x: Activation) -> Activation:
        if "logit_rows" in self._fallbacks:
            return self._tape.record(TorchOperation(self._portable.logit_rows), x)
        return self._tape.record(_kernels.LogitRows(), x)

    def collective(
        self, exchange: Callable[[Tensor], Tensor], width: int | None = None
    ) -> Callable[[Activation], Activation]:
        return self._recorder(TorchOperation(exchange, width))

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
            if self._fallbacks:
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

    def _product(self, parts: Sequence[Projection], *, gated: bool) -> _kernels.Linear:
        weights = [part.weight for part in parts]
        matrix = _kernels.Matrix(self._processor, weights, self._format, gated)
        bias = joined_bias(parts)
        return _kernels.Linear(self._processor, matrix, [] if bias is None else bias.tolist())

    def _recorder(self, operation: Operation) -> Callable[..., Activation]:
        return partial(self._tape.record, operation)

    def _linear_recorder(self, operation: Operation) -> Linear[Activation]:
        def record(x: Activation, residual: Activation | None = None) -> Activation:
            return self._tape.record(operation, *((x,) if residual is None else (x, residual)))

        return record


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
