"""Joins a model, its checkpoint and a backend into a `Runner`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.base import Backend, Geometry
from stanchion_worker.backends.device_errors import classified_errors
from stanchion_worker.backends.memory_budget import check_weights_fit, count_blocks
from stanchion_worker.backends.range_checks import check_draw, check_plan
from stanchion_worker.models.loading import read_blueprint
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.runner import RunnerOptions, RunnerTraits, StepTooLargeError

_BLOCK_SIZE_UNIT = 16
_NO_LOGITS = torch.empty(0, 0)


class ModelRunner:
    def __init__(
        self, options: RunnerOptions, make_backend: Callable[[Geometry], Backend[Any]]
    ) -> None:
        blueprint, shard = read_blueprint(options), options.shard
        geometry = Geometry(
            attention=blueprint.attention,
            weight_dtype=blueprint.weight_dtype,
            cache_type=options.kv_cache_dtype,
            block_size=_block_size(options),
            context_length=blueprint.context_length,
            max_step_tokens=options.max_step_tokens,
            is_static=blueprint.is_static,
            unused_operations=blueprint.unused_operations,
        )
        self._backend = backend = make_backend(geometry)
        weight_bytes = blueprint.weight_bytes(backend.bytes_per_weight) // shard.num_ranks
        check_weights_fit(weight_bytes, backend.device, options)
        try:
            with classified_errors(backend.device):
                model = blueprint.build(backend)
                workspace = backend.workspace_bytes(model)
                num_blocks = count_blocks(
                    backend.block_bytes, workspace, backend.device, options, weight_bytes
                )
                if shard.collectives:
                    num_blocks = shard.collectives.minimum(num_blocks)  # one block table serves all
                self._run = backend.prepare(model, num_blocks)
                if blueprint.check:
                    blueprint.check(self._run)
        except StepTooLargeError as error:
            raise StartupError(
                f"the {backend.device.type} device ran out of memory while the model was loading; "
                "lower --max-num-batched-tokens or --gpu-memory-utilization"
            ) from error
        self._max_step_tokens = options.max_step_tokens
        self._logits = _NO_LOGITS

        self.traits = RunnerTraits(
            backend=backend.name,
            arithmetic=f"{backend.arithmetic}, weights {geometry.weight_dtype}".replace(
                "torch.", ""
            ),
            vocab_size=blueprint.vocab_size,
            context_length=geometry.context_length,
            block_size=geometry.block_size,
            num_blocks=num_blocks,
            context_per_token=blueprint.multiplications_per_token
            / blueprint.multiplications_per_key,
        )

    def forward(self, plan: StepPlan) -> None:
        self._logits = _NO_LOGITS  # a step that fails must not leave the last one's behind
        check_plan(plan, self.traits, self._max_step_tokens)
        with classified_errors(self._backend.device):
            self._logits = self._run(plan)

    def sample(self, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        num_rows = self._logits.shape[0]
        for draw in draws:
            check_draw(draw, num_rows, self.traits.vocab_size)
        with classified_errors(self._backend.device):
            return self._backend.sample(self._logits, draws) if draws else []

    @property
    def logits(self) -> torch.Tensor:
        """[logit rows, vocab_size] of the last step; the next may overwrite them."""
        return self._logits


def _block_size(options: RunnerOptions) -> int:
    size = _BLOCK_SIZE_UNIT if options.block_size is None else options.block_size
    if size <= 0 or size % _BLOCK_SIZE_UNIT:
        raise StartupError(f"--block-size must be a multiple of {_BLOCK_SIZE_UNIT}, got {size}")
    return size
