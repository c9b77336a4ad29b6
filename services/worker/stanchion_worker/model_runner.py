"""Joins a model, its checkpoint and a backend into a `Runner`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from msgspec import structs

from stanchion_shared.errors import StartupError, bad_request
from stanchion_worker.adapter_runner import LoadedAdapter
from stanchion_worker.adapters.base_model import BaseModel
from stanchion_worker.adapters.fitting import FittedAdapter, Fitting
from stanchion_worker.adapters.peft_tensors import AdapterFiles
from stanchion_worker.adapters.sites import Adapting
from stanchion_worker.backends.base import BLOCK_UNIT, Backend, Geometry
from stanchion_worker.backends.device_errors import classified_errors
from stanchion_worker.backends.memory_budget import check_weights_fit, count_blocks
from stanchion_worker.backends.range_checks import check_draw, check_plan
from stanchion_worker.backends.stage_pool import StagePool
from stanchion_worker.micro_batches import cut
from stanchion_worker.models.loading import read_family, read_spec
from stanchion_worker.models.spec import ModelSpec
from stanchion_worker.operations import CacheNeeds, Operations
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.runner import RunnerOptions, RunnerTraits, StepTooLargeError

_NO_LOGITS = torch.empty(0, 0)
_USEFUL_TOKENS = 1024


class ModelRunner:
    def __init__(
        self,
        options: RunnerOptions,
        make_backend: Callable[[Geometry], Backend[Any]],
        spec: ModelSpec | None = None,  # by default, that of the folder's model
    ) -> None:
        max_loras = 0 if spec else options.max_loras  # adapters are for the folder's generator
        spec, shard = spec or read_spec(options), options.shard
        geometry = Geometry(
            layers=spec.layers,
            states=spec.states,
            weight_dtype=spec.weight_dtype,
            cache_type=options.kv_cache_dtype,
            block_size=_block_size(options),
            context_length=spec.context_length,
            max_step_tokens=options.max_step_tokens,
            max_logit_rows=options.max_logit_rows,
            is_static=spec.is_static,
            operations={*spec.operations, "adapters"} if max_loras else spec.operations,
            max_loras=max_loras,
            max_lora_rank=options.max_lora_rank,
        )
        stages = spec.stages or (CacheNeeds(spec.layers, spec.states),)
        self._pool = pool = StagePool(geometry, stages, shard)
        geometry = pool.geometry
        self._backend = backend = make_backend(geometry)
        weight_bytes = spec.weight_bytes(backend.float_bytes)
        check_weights_fit(weight_bytes, backend.device, options, spec.packed_bytes > 0)
        try:
            with classified_errors(backend.device):
                model, self._fitting = _build(spec, backend, options, max_loras > 0)
                workspace = backend.workspace_bytes(model)
                num_blocks = count_blocks(
                    *(backend.block_bytes, workspace, backend.device, options, weight_bytes),
                    _useful_blocks(pool),
                )
                num_blocks = shard.least(min(num_blocks, backend.max_blocks))
                _check_one_sequence_fits(pool, num_blocks)
                self._run = backend.prepare(model, num_blocks)
                if spec.check:
                    spec.check(self._run)
        except StepTooLargeError as error:
            raise StartupError(
                f"the {backend.device.type} device ran out of memory while the model was loading; "
                "lower --max-num-batched-tokens or --gpu-memory-utilization"
            ) from error
        self._max_step_tokens = options.max_step_tokens
        self._logits = _NO_LOGITS
        self._relay, self._begin_step = spec.relay, spec.begin_step
        self._is_first_stage = shard.stage == 0
        # The MTP layer is given the hidden states of a whole step.
        self._cuts_steps = shard.num_stages > 1 and not (pool.blocks_per_state or spec.relay)

        # Only full attention costs more as the context grows long.
        layers = [layer for stage in stages for layer in stage.layers]
        growing = [x for x in layers if not (x.window or x.cross_length)] or layers
        multiplications_per_key = sum(2 * x.num_heads * x.head_size for x in growing)
        arithmetic = backend.arithmetic, f"weights {geometry.weight_dtype}", *spec.arithmetic
        self.traits = RunnerTraits(
            backend=backend.name,
            arithmetic=", ".join(arithmetic).replace("torch.", ""),
            vocab_size=spec.vocab_size,
            context_length=geometry.context_length,
            block_size=pool.groups[0].block_size,
            num_blocks=num_blocks,
            context_per_token=spec.multiplications_per_token / multiplications_per_key,
            groups=pool.groups,
            blocks_per_state=pool.blocks_per_state,
            block_bytes=backend.block_bytes,
            has_mtp=spec.relay is not None,
            max_logit_rows=options.max_logit_rows,
            max_loras=max_loras,
            runs_ahead=backend.device.type != "cpu" or shard.num_stages > 1,
        )

    def forward(self, plan: StepPlan) -> None:
        self._logits = _NO_LOGITS  # a step that fails must not leave the last one's behind
        check_plan(plan, self.traits, self._max_step_tokens)
        if plan.hidden_rows is not None and not self._is_first_stage:
            plan = StepPlan([], [], plan.copies, [])
        if self._relay:
            self._relay.begin(plan.hidden_rows)
        if self._begin_step:
            self._begin_step(plan)
        plan = self._pool.own_part(plan)
        *ahead, last = cut(plan, self._max_step_tokens) if self._cuts_steps else [plan]
        with classified_errors(self._backend.device):
            for micro_batch in ahead:
                self._run(micro_batch)
            self._logits = self._run(last)

    def sample(self, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        num_rows = self._logits.shape[0]
        for draw in draws:
            check_draw(draw, num_rows, self.traits.vocab_size)
        with classified_errors(self._backend.device):
            samples = self._backend.sample(self._logits, draws) if draws else []
            _rank_given_tokens(self._logits, draws, samples)
            return samples

    def store(self, layer: int, block_table: list[int], keys_and_values: torch.Tensor) -> None:
        """See `Backend.store`."""
        if not all(0 <= block < self.traits.num_blocks for block in block_table):
            raise ValueError(f"blocks must be in [0, {self.traits.num_blocks}), got {block_table}")
        with classified_errors(self._backend.device):
            self._backend.store(layer, block_table, keys_and_values)

    def read_adapter(self, folder: Path) -> FittedAdapter:
        return self.fitting.fit(AdapterFiles.read(folder))

    def place_adapter(self, slot: int, adapter: LoadedAdapter) -> None:
        if not 0 < slot <= self.traits.max_loras:
            raise ValueError(f"slot must be in [1, {self.traits.max_loras}], got {slot}")
        assert isinstance(adapter, FittedAdapter)
        with classified_errors(self._backend.device):
            self._backend.place_adapter(slot, adapter.packed)

    @property
    def fitting(self) -> Fitting:
        if self._fitting is None:
            raise bad_request("this model takes no adapters; serve a generator with --enable-lora")
        return self._fitting

    @property
    def logits(self) -> torch.Tensor:
        """[logit rows, vocab_size] of the last step; the next may overwrite them."""
        return self._logits


def _build(
    spec: ModelSpec, backend: Backend[Any], options: RunnerOptions, takes_adapters: bool
) -> tuple[Callable[[], Any], Fitting | None]:
    if not takes_adapters:
        return spec.build(backend), None
    adapting, family = Adapting(backend), read_family(options.folder)
    model = spec.build(cast(Operations[Any], adapting))
    base = BaseModel(options, family.RENAMES if family else {})
    return model, Fitting(backend, adapting, base, options)


def _rank_given_tokens(
    logits: torch.Tensor, draws: Sequence[Draw], samples: list[Sample | DrawFailure]
) -> None:
    """Among equal logits the lowest id is first, as in the lists of the likeliest."""
    counts = {}
    for index, draw in enumerate(draws):
        if (token_id := draw.given_token_id) is not None:
            before, own, after = logits[draw.row].tensor_split([token_id, token_id + 1])
            counts[index] = (before >= own).count_nonzero() + (after > own).count_nonzero()
    ahead = torch.stack(list(counts.values())).tolist() if counts else []
    for index, count in zip(counts, ahead, strict=True):
        if isinstance(sample := samples[index], Sample) and sample.logprobs:
            sample.logprobs = structs.replace(sample.logprobs, rank=count + 1)


def _useful_blocks(pool: StagePool) -> int:
    """For one sequence of a modest length, which may hold three recurrent states."""
    length = min(pool.geometry.context_length, _USEFUL_TOKENS)
    paged = sum(-(-(group.cross_length or length) // group.block_size) for group in pool.groups)
    return paged + 3 * pool.blocks_per_state


def _check_one_sequence_fits(pool: StagePool, num_blocks: int) -> None:
    paged = sum(-(-(group.cross_length or 1) // group.block_size) for group in pool.groups)
    least = paged + pool.blocks_per_state
    if num_blocks < least:
        raise StartupError(
            f"the KV pool has {num_blocks} of the {least} blocks that one token needs in this "
            "model; free some memory or raise --kv-cache-memory"
        )


def _block_size(options: RunnerOptions) -> int:
    size = BLOCK_UNIT if options.block_size is None else options.block_size
    if size <= 0 or size % BLOCK_UNIT:
        raise StartupError(f"--block-size must be a multiple of {BLOCK_UNIT}, got {size}")
    return size
