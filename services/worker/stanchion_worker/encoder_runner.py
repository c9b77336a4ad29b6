"""Joins an encoder and a backend. A batch is its sequences end to end, with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion_shared.wire.sequences import SequenceSpec
from stanchion_worker.backends.base import Backend, Divisible, Geometry
from stanchion_worker.backends.device_errors import classified_errors
from stanchion_worker.models.dry_run import DryRun
from stanchion_worker.models.encoder import Encoder
from stanchion_worker.models.pooling_model import PoolingModel
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.sentence_transformers import Pooling
from stanchion_worker.operations import Operations
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.registry import open_weights

# Gives [sequences, width], before any activation.
_Encode = Callable[[Sequence[SequenceSpec]], NDArray[np.float32]]

_POOLERS: dict[Pooling, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0],
    "mean": lambda rows: rows.mean(0),
    "max": lambda rows: rows.amax(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "lasttoken": lambda rows: rows[-1],
}


class EncoderRunner:
    def __init__(
        self,
        spec: PoolingModel,
        options: RunnerOptions,
        make_backend: Callable[[Geometry], Backend[Any]],
        lane_tokens: int = 0,  # the most in a batch of a lane; 0 makes no lanes
    ) -> None:
        family = spec.family
        weights = open_weights(
            options.folder, options.dtype, options.quantization, options.num_threads
        )
        assert isinstance(family, Encoder)
        weights = replace(weights, source=weights.source.renamed(family.RENAMES))
        self._pooling = spec.pooling

        def build(ops: Operations[Any], supply: Callable[[], Tensor]) -> Callable[[], Any]:
            embedded = ops.given_rows(supply, family.hidden_size)
            stages = family.build(Scope(ops, weights), keeps_logit_rows=spec.pooling == "cls")
            return lambda: reduce(lambda x, stage: stage(x), stages, embedded())

        build(needs := DryRun(), Tensor)()
        geometry = Geometry(
            layers=(),
            weight_dtype=weights.dtype,
            context_length=family.num_positions,
            max_step_tokens=options.max_step_tokens,
            operations=needs.operations,
        )
        self.backend = make_backend(geometry)
        choices = f"weights {weights.dtype}", *weights.arithmetic
        self.arithmetic = ", ".join([self.backend.arithmetic, *choices])
        self.encode = self._prepare(self.backend, build)
        # Each is like `encode`, to the bit, on one thread. All may run at once.
        self.lanes: list[_Encode] = []
        if lane_tokens and isinstance(self.backend, Divisible):
            self.lanes = [self._prepare(lane, build) for lane in self.backend.lanes(lane_tokens)]
        self._embed = family.embedding(weights)
        is_scorer = spec.traits.task == "score"
        self._head = family.classifier(weights, spec.traits.width) if is_scorer else lambda x: x

    def _prepare(self, backend: Backend[Any], build: Callable[..., Callable[[], Any]]) -> _Encode:
        embedded = torch.empty(0)
        run = backend.prepare(build(backend, lambda: embedded), 0)

        @torch.inference_mode()
        def encode(specs: Sequence[SequenceSpec]) -> NDArray[np.float32]:
            nonlocal embedded
            plan, embedded = self._lay_out(specs)
            with classified_errors(backend.device):
                hidden = run(plan)
            return self._pool(hidden, [chunk.num_tokens for chunk in plan.chunks])

        return encode

    def _lay_out(self, specs: Sequence[SequenceSpec]) -> tuple[StepPlan, Tensor]:
        lengths = [len(spec.prompt_ids) for spec in specs]
        first_rows = list(accumulate(lengths[:-1], initial=0))
        token_ids = np.concatenate([spec.prompt_ids for spec in specs])
        positions = np.arange(len(token_ids)) - np.repeat(first_rows, lengths)
        second_starts = [(spec.pooling and spec.pooling.second_start) or np.inf for spec in specs]
        is_second = positions >= np.repeat(second_starts, lengths)
        embedded = self._embed(*map(torch.from_numpy, (token_ids, is_second, positions)))
        chunks = [Chunk(0, length, []) for length in lengths]
        return StepPlan(token_ids.tolist(), chunks, [], first_rows), embedded

    def _pool(self, hidden: Tensor, lengths: list[int]) -> NDArray[np.float32]:
        # One sequence at a time: torch's sums and products depend on the shape of their batch.
        sequences = torch.split(hidden, 1 if self._pooling == "cls" else lengths)
        return torch.stack([self._head(_POOLERS[self._pooling](x)) for x in sequences]).numpy()
