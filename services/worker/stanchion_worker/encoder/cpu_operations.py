"""An encoder's operations as native kernels, recorded once and replayed without the GIL."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stanchion_worker import _kernels
from stanchion_worker.backends.cpu.tape import Activation, Tape, TorchOperation
from stanchion_worker.encoder.operations import Forward, first_row_numbers
from stanchion_worker.operations import Linear, Projection, joined_bias
from stanchion_worker.plan import Chunk, StepPlan


class CpuOperations:
    name = "cpu"
    device = torch.device("cpu")

    def __init__(self, instruction_set: str, num_threads: int, weight_format: str) -> None:
        self.arithmetic = f"{instruction_set} kernels {_kernels.SOURCE_DIGEST}, {weight_format}"
        self._processor = _kernels.Processor(instruction_set, num_threads)
        self._format = _kernels.Format[weight_format]
        self._tape = Tape()

    def layer_norm(
        self, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Callable[[Activation], Activation]:
        norm = _kernels.LayerNorm(self._processor, weight.tolist(), bias.tolist(), epsilon)
        return partial(self._tape.record, norm)

    def linear(self, *parts: Projection) -> Linear[Activation]:
        matrix = _kernels.Matrix(self._processor, [part.weight for part in parts], self._format)
        bias = joined_bias(parts)
        product = _kernels.Linear(self._processor, matrix, [] if bias is None else bias.tolist())

        def record(x: Activation, residual: Activation | None = None) -> Activation:
            return self._tape.record(product, *filter(None, (x, residual)))

        return record

    def gelu(self, x: Activation) -> Activation:
        return self._tape.record(_kernels.Gelu(self._processor), x)

    def attention(self, x: Activation, num_heads: int) -> Activation:
        return self._tape.record(_kernels.FullAttention(self._processor, num_heads), x)

    def first_rows(self, x: Activation) -> Activation:
        return self._tape.record(_kernels.LogitRows(), x)

    def prepare(
        self, model: Callable[[Activation], Activation], width: int, max_tokens: int
    ) -> Forward:
        inputs: list[Tensor] = []
        result = model(self._tape.record(TorchOperation(inputs.pop, width)))
        segments, output = self._tape.compile(result, max_tokens)

        def forward(embedded: Tensor, lengths: list[int]) -> Tensor:
            inputs.append(embedded)
            chunks = [Chunk(0, length, []) for length in lengths]
            # The tokens have been looked up already, so only their number matters.
            plan = StepPlan([0] * len(embedded), chunks, [], first_row_numbers(lengths))
            step = _kernels.Step(plan)
            for segment in segments:
                segment(step)
            return torch.from_numpy(output.view())

        return forward
