"""Loads a model that generates text, and describes it in a card."""

import hashlib
import importlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import get_args

from msgspec import structs

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.images import IMAGES
from stanchion_shared.wire.sequences import ANSWER_START, TOKEN_LIMITS
from stanchion_worker.boot import numa
from stanchion_worker.boot.vision import Vision, wants_images
from stanchion_worker.cache.assembly import pool_limit
from stanchion_worker.checkpoint import generation_config, model_files
from stanchion_worker.checkpoint.assets import read_assets
from stanchion_worker.runner import BuiltinBackend, Runner, RunnerOptions, RunnerTraits
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.shard import WHOLE, Shard

log = logging.getLogger(__name__)

Adjustment = Callable[[RunnerOptions], RunnerOptions]  # for this process's runner alone

_BUILTIN_BACKENDS = get_args(BuiltinBackend)


def with_device(settings: WorkerSettings) -> WorkerSettings:
    """Resolves `--device auto` for our own kernels, since the size of a step depends on it."""
    if (settings.backend, settings.device) != ("auto", "auto"):
        return settings
    from stanchion_worker.backends.builtin import find_device  # loads torch

    return settings.model_copy(update={"device": find_device("auto").type})


def load_model(
    settings: WorkerSettings,
    folder: Path,
    boot_id: str,
    report_failure: Callable[[str], None] = log.error,
    adjust: Adjustment = lambda options: options,
    vision: Vision | None = None,
) -> tuple[Runner, Card, ModelAssets]:
    """`report_failure` is told why another rank could not load, just before the process exits.

    `vision` has its tower afterwards.
    """
    started_at, vision = time.monotonic(), vision or Vision(settings, folder)
    if settings.hf_overrides and settings.backend in _BUILTIN_BACKENDS:
        from stanchion_worker.models.config_keys import check_overrides  # loads torch

        check_overrides(folder, settings.hf_overrides, pooling=None)
    try:
        runner = _load_runner(settings, folder, report_failure, lambda x: vision.load(adjust(x)))
    except StartupError as error:
        if vision.tower and "memory" in str(error):
            raise StartupError(f"{error}. --language-model-only frees the vision tower's") from None
        raise
    card, assets = describe_model(
        settings, folder, boot_id, runner.traits, started_at, vision.chat_template
    )
    return runner, _with_vision(card, vision), assets


def describe_model(
    settings: WorkerSettings,
    folder: Path,
    boot_id: str,
    traits: RunnerTraits,
    started_at: float,
    image_template: str | None = None,
) -> tuple[Card, ModelAssets]:
    _check_traits(traits, settings)
    assets = read_assets(folder, traits.vocab_size, settings.chat_template, image_template)
    assets_id, weights_id = assets.digest(), model_files.identify_weights(folder)
    generation = folder, settings.generation_config, settings.override_generation_config
    card = Card(
        model=settings.served_name,
        boot_id=boot_id,
        context_length=traits.context_length,
        block_size=traits.block_size,
        num_blocks=traits.num_blocks,
        pool_limit=checked_pool_limit(traits, settings.max_step_tokens),
        resumes_anywhere=traits.resumes_anywhere,
        max_num_sequences=min(settings.max_num_seqs, settings.max_step_tokens),
        max_step_tokens=settings.max_step_tokens,
        generation_defaults=generation_config.sampling_defaults(*generation),
        max_output_tokens=generation_config.output_limit(*generation),
        features=frozenset({ANSWER_START, TOKEN_LIMITS}),
        xgrammar_version=metadata.version("xgrammar"),
        assets_id=assets_id,
        weights_id=weights_id,
        fingerprint=digest_of(weights_id, assets_id, traits.arithmetic)[:16],
        backend=traits.backend,
    )
    log.info(
        "Loaded %s in %.1f s on the %s backend, with a KV cache of %s tokens",
        *(card.model, time.monotonic() - started_at, card.backend, f"{card.pool_tokens:,}"),
    )
    if card.max_sequence_tokens < card.context_length:
        log.warning(
            "The KV cache is smaller than the context of %s tokens, so it limits a sequence's "
            "length to %s; --kv-cache-memory enlarges it",
            *(f"{card.context_length:,}", f"{card.max_sequence_tokens:,}"),
        )
    return card, assets


def _with_vision(card: Card, vision: Vision) -> Card:
    if vision.traits is None:
        return structs.replace(card, why_no_images=vision.why_no_images)
    return structs.replace(
        card,
        images=vision.traits,
        features=card.features | {IMAGES},
        assets_id=digest_of(card.assets_id, vision.processor_digest),
        fingerprint=digest_of(card.fingerprint, vision.processor_digest, vision.arithmetic)[:16],
    )


def checked_pool_limit(traits: RunnerTraits, max_step_tokens: int) -> int:
    if limit := pool_limit(traits, max_step_tokens):
        return limit
    raise StartupError(
        f"The KV pool's {traits.num_blocks} blocks cannot hold even one sequence of this model, "
        "which needs some for each kind of layer; free some memory or raise --kv-cache-memory"
    )


def digest_of(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def load_shard(
    settings: WorkerSettings,
    folder: Path,
    shard: Shard,
    adjust: Adjustment = lambda options: options,
) -> Runner:
    numa.bind(settings, shard.group_rank)
    options = settings.runner_options(folder, shard)
    options = replace(options, takes_images=wants_images(settings, folder))
    return find_backend(settings.backend)(adjust(options))


def _load_runner(
    settings: WorkerSettings,
    folder: Path,
    report_failure: Callable[[str], None],
    adjust: Adjustment,
) -> Runner:
    load = partial(load_shard, settings, folder, adjust=adjust)
    if settings.num_ranks == 1:
        return load(WHOLE)
    if settings.backend not in _BUILTIN_BACKENDS:
        raise StartupError(
            f"{settings.group_flags} works with the built-in backends, not {settings.backend!r}; "
            "leave it out"
        )
    from stanchion_worker.ranks.group import GroupRunner  # loads torch

    return GroupRunner(settings, folder, load, report_failure)


def _check_traits(traits: RunnerTraits, settings: WorkerSettings) -> None:
    if settings.max_step_tokens < traits.min_step_tokens:
        raise StartupError(
            f"The {traits.backend} backend needs --max-num-batched-tokens of at least "
            f"{traits.min_step_tokens}, got {settings.max_step_tokens}"
        )
    if settings.block_size not in (None, traits.block_size):
        log.warning(
            "--block-size %d is ignored: the %s backend has blocks of %d tokens",
            *(settings.block_size, traits.backend, traits.block_size),
        )


def find_backend(name: str) -> Callable[[RunnerOptions], Runner]:
    if name in _BUILTIN_BACKENDS:
        # Not at the top: it loads torch, which a plug-in may have no use for.
        return partial(
            importlib.import_module("stanchion_worker.backends.builtin").load_runner, name
        )
    plugins = metadata.entry_points(group="stanchion.backends")
    if name not in plugins.names:
        known = ", ".join([*_BUILTIN_BACKENDS, *sorted(plugins.names)])
        raise StartupError(f"There is no backend {name!r}; choose one of {known}")
    load: Callable[[RunnerOptions], Runner] = plugins[name].load()
    return load
