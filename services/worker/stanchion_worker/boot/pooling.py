"""Loads a model that yields vectors, an encoder or a decoder, and builds the engine around it."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

from msgspec import structs

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import AttemptId
from stanchion_shared.wire.sequences import POOLING, SequenceSpec
from stanchion_worker.backends.builtin import Choice, choose_backend
from stanchion_worker.backends.memory_budget import measure
from stanchion_worker.boot import numa
from stanchion_worker.boot.generator import checked_pool_limit, digest_of
from stanchion_worker.checkpoint import model_files
from stanchion_worker.checkpoint.assets import read_assets
from stanchion_worker.decoder_pooler import DecoderPooler
from stanchion_worker.encoder_runner import EncoderRunner
from stanchion_worker.engine.decoder_pooling import DecoderPoolingEngine
from stanchion_worker.engine.lanes import MAX_LANE_TOKENS, Lanes
from stanchion_worker.engine.pooling import EncoderEngine
from stanchion_worker.models.config_keys import check_overrides
from stanchion_worker.models.encoder import Encoder
from stanchion_worker.models.pooling_model import PoolingModel, describe
from stanchion_worker.models.spec import context_length
from stanchion_worker.pool_claim import ClaimPool, PoolClaim
from stanchion_worker.ranks.group import GroupRunner
from stanchion_worker.runner import BuiltinBackend, Runner, RunnerOptions, StepTooLargeError
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.shard import WHOLE, Shard

log = logging.getLogger(__name__)

_DECODER_WEIGHT = 1 / 8  # against a generator's pool: its sequences end with their prompts


def load_pooler(
    settings: WorkerSettings,
    folder: Path,
    boot_id: str,
    on_suspect: Callable[[AttemptId | None], None],
    report_failure: Callable[[str], None] = log.error,  # as for a generator
    wake: Callable[[], None] = lambda: None,  # says that the engine has something to report
    claim_pool: ClaimPool | None = None,
) -> tuple[EncoderEngine | DecoderPoolingEngine, Card, ModelAssets]:
    started_at = time.monotonic()
    if settings.backend not in get_args(BuiltinBackend):
        raise StartupError(
            f"The {settings.backend} backend cannot run a model that pools; use --backend auto"
        )
    model = describe(folder, settings)
    check_overrides(folder, settings.hf_overrides, model)
    assets = _read_assets(settings, folder, model)
    make_card = partial(_card, settings, folder, model, boot_id, assets.digest())
    engine: EncoderEngine | DecoderPoolingEngine
    if isinstance(model.family, Encoder):
        encoder = _load_encoder(settings, folder, model)
        if claim_pool and encoder.backend.device.type != "cpu":
            _claim_room_for_steps(encoder, settings, model, claim_pool)
        # Nothing is cached: a block is only room for one sequence.
        room = {"block_size": _length(settings, model), "num_blocks": settings.max_num_seqs}
        card = make_card(encoder.backend.name, encoder.arithmetic, settings.max_num_seqs, **room)
        lanes = Lanes(encoder.lanes, wake)
        engine = EncoderEngine(encoder.encode, card, assets.vocab_size, on_suspect, lanes)
    else:
        runner, first_rank = _load_decoder(settings, folder, model, report_failure, claim_pool)
        traits, step_tokens = runner.traits, settings.max_step_tokens
        card = make_card(
            *(traits.backend, traits.arithmetic, min(settings.max_num_seqs, step_tokens)),
            block_size=traits.block_size,
            num_blocks=traits.num_blocks,
            pool_limit=checked_pool_limit(traits, step_tokens),
            resumes_anywhere=traits.resumes_anywhere,
        )
        engine = DecoderPoolingEngine(
            *(runner, first_rank.vectors, card),
            padding_id=model.padding_id,
            caches=settings.enable_prefix_caching,
            on_suspect=on_suspect,
        )
    log.info(
        "Loaded %s in %.1f s on the %s backend, to %s texts of up to %d tokens",
        *(card.model, time.monotonic() - started_at, card.backend),
        *(model.traits.task, card.max_sequence_tokens),
    )
    return engine, card, assets


def load_pooling_shard(
    settings: WorkerSettings,
    folder: Path,
    model: PoolingModel,
    shard: Shard,
    claim_pool: ClaimPool | None = None,
) -> DecoderPooler:
    numa.bind(settings, shard.group_rank)
    options = settings.runner_options(folder, shard)
    claim_part = claim_pool and partial(_claim_part, claim_pool)
    options = replace(options, max_model_len=_length(settings, model), claim_pool=claim_part)
    options = replace(options, max_logit_rows=None)  # its logits are only hidden states
    return DecoderPooler(model, *_choose_backend(settings, options))


def _claim_part(claim_pool: ClaimPool, make_claim: Callable[[], PoolClaim]) -> int:
    return claim_pool(lambda: structs.replace(make_claim(), weight=_DECODER_WEIGHT))


def _claim_room_for_steps(
    encoder: EncoderRunner, settings: WorkerSettings, model: PoolingModel, claim_pool: ClaimPool
) -> None:
    """Torch's allocator keeps what the largest step took, so the others' pools will leave it."""
    length, lacking = _length(settings, model), 0
    count = max(settings.max_step_tokens // length, 1)
    try:
        encoder.encode([SequenceSpec([0] * length, 0)] * count)
    except StepTooLargeError:
        lacking = 1  # how much is not known
    device = encoder.backend.device
    claim_pool(lambda: structs.replace(measure(device), weight=0, least_bytes=lacking))


def _load_decoder(
    settings: WorkerSettings,
    folder: Path,
    model: PoolingModel,
    report_failure: Callable[[str], None],
    claim_pool: ClaimPool | None,
) -> tuple[Runner, DecoderPooler]:
    load_shard = partial(load_pooling_shard, settings, folder, model, claim_pool=claim_pool)
    if settings.num_ranks == 1:
        whole = load_shard(WHOLE)
        return whole, whole
    group = GroupRunner(settings, folder, load_shard, report_failure)
    return group, group.own


def _load_encoder(settings: WorkerSettings, folder: Path, model: PoolingModel) -> EncoderRunner:
    if settings.num_ranks > 1:
        raise StartupError(
            f"An encoder runs on one device; use --workers, not {settings.group_flags}"
        )
    numa.bind(settings, WHOLE.rank)
    # A sequence cannot be split, so one that is longer than a step has a step to itself.
    step_tokens = max(settings.max_step_tokens, _length(settings, model))
    options = replace(settings.runner_options(folder), max_step_tokens=step_tokens)
    return EncoderRunner(model, *_choose_backend(settings, options), MAX_LANE_TOKENS)


def _choose_backend(settings: WorkerSettings, options: RunnerOptions) -> Choice:
    return choose_backend(cast(BuiltinBackend, settings.backend), options)


def _length(settings: WorkerSettings, model: PoolingModel) -> int:
    return context_length(model.family.num_positions, settings.max_model_len or model.max_length)


def _read_assets(settings: WorkerSettings, folder: Path, model: PoolingModel) -> ModelAssets:
    assets = read_assets(folder, model.family.vocab_size, settings.chat_template)
    if (template := model.traits.template) and template.name not in assets.chat_templates:
        raise StartupError(
            f"sentence_bert_config.json has texts put into the {template.name} chat template, "
            "which the model lacks; download it again, or give --chat-template"
        )
    return assets


def _card(
    settings: WorkerSettings,
    folder: Path,
    model: PoolingModel,
    boot_id: str,
    assets_id: str,
    backend: str,
    arithmetic: str,
    max_num_sequences: int,
    **pool: Any,
) -> Card:
    output = model.traits.task, model.pooling, repr(model.token_score)
    weights_id = digest_of(model_files.identify_weights(folder), *output)
    return Card(
        model=settings.served_name,
        boot_id=boot_id,
        context_length=_length(settings, model),
        max_num_sequences=max_num_sequences,
        max_step_tokens=settings.max_step_tokens,
        features=frozenset({POOLING}),
        xgrammar_version="",
        assets_id=assets_id,
        weights_id=weights_id,
        fingerprint=digest_of(weights_id, assets_id, arithmetic)[:16],
        backend=backend,
        encoder=model.traits,
        **pool,
    )
