"""Loads an encoder and builds the engine around it."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import AttemptId
from stanchion_shared.wire.sequences import POOLING
from stanchion_worker.backends.builtin import choose_backend
from stanchion_worker.boot.generator import digest_of
from stanchion_worker.checkpoint import model_files
from stanchion_worker.encoder_runner import EncoderRunner
from stanchion_worker.engine.pooling import EncoderEngine
from stanchion_worker.models.sentence_transformers import describe
from stanchion_worker.models.spec import context_length
from stanchion_worker.runner import BuiltinBackend
from stanchion_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


def load_encoder(
    settings: WorkerSettings, folder: Path, boot_id: str, on_suspect: Callable[[AttemptId], None]
) -> tuple[EncoderEngine, Card, ModelAssets]:
    started_at = time.monotonic()
    if settings.tensor_parallel_size > 1:
        raise StartupError(
            "An encoder runs on one device; use --workers, not --tensor-parallel-size"
        )
    if settings.backend not in get_args(BuiltinBackend):
        raise StartupError(
            f"The {settings.backend} backend cannot run an encoder; use --backend auto"
        )
    spec = describe(folder)
    length = context_length(spec.family.num_positions, settings.max_model_len or spec.max_length)
    # A sequence cannot be split, so one that is longer than a step has a step to itself.
    step_tokens = max(settings.max_num_batched_tokens, length)
    options = replace(settings.runner_options(folder), max_step_tokens=step_tokens)
    runner = EncoderRunner(spec, *choose_backend(cast(BuiltinBackend, settings.backend), options))

    assets = model_files.read_assets(folder, spec.family.vocab_size, None)
    assets_id = assets.digest()
    weights_id = digest_of(model_files.identify_weights(folder), spec.pooling)
    card = Card(
        model=settings.served_name,
        boot_id=boot_id,
        context_length=length,
        block_size=length,  # nothing is cached: a block is only room for one sequence
        num_blocks=settings.max_num_seqs,
        max_num_sequences=settings.max_num_seqs,
        max_step_tokens=settings.max_num_batched_tokens,
        features=frozenset({POOLING}),
        xgrammar_version="",
        assets_id=assets_id,
        weights_id=weights_id,
        fingerprint=digest_of(weights_id, assets_id, runner.arithmetic)[:16],
        backend=runner.backend.name,
        encoder=spec.traits,
    )
    log.info(
        "Loaded %s in %.1f s on the %s backend, to %s texts of up to %d tokens",
        *(card.model, time.monotonic() - started_at, card.backend),
        *(spec.traits.task, length),
    )
    return EncoderEngine(runner.encode, card, assets.vocab_size, on_suspect), card, assets
