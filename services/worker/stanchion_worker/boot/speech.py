"""Loads a model that transcribes speech. The engine runs it as any that generates."""

import time
from importlib import metadata
from pathlib import Path
from typing import cast, get_args

from msgspec import structs

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.speech import SPEECH
from stanchion_worker.boot import numa
from stanchion_worker.boot.generator import Adjustment, describe_model, digest_of
from stanchion_worker.runner import BuiltinBackend, Runner
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.shard import WHOLE
from stanchion_worker.speech.whisper_config import is_speech, read_config, read_traits
from stanchion_worker.towers import SpeechEncoder

__all__ = ["is_speech", "load_speech"]


def load_speech(
    settings: WorkerSettings,
    folder: Path,
    boot_id: str,
    adjust: Adjustment = lambda options: options,
) -> tuple[Runner, Card, ModelAssets, SpeechEncoder]:
    started_at = time.monotonic()
    _check_settings(settings)
    config = read_config(folder)
    speech = read_traits(folder, config)
    # Not at the top: these load torch.
    from stanchion_worker.backends.builtin import choose_backend
    from stanchion_worker.models.config_keys import check_overrides
    from stanchion_worker.speech.speech_runner import SpeechRunner

    if settings.hf_overrides:
        check_overrides(folder, settings.hf_overrides, pooling=None)
    numa.bind(settings, WHOLE.rank)
    options = adjust(settings.runner_options(folder))
    runner = SpeechRunner(config, *choose_backend(cast(BuiltinBackend, settings.backend), options))
    card, assets = describe_model(settings, folder, boot_id, runner.traits, started_at)
    # These come from files that the weights' digest leaves out, and decide the tokens too.
    hearing = repr(config.spectrogram), repr(speech)
    card = structs.replace(
        card,
        speech=speech,
        features=card.features | {SPEECH},
        weights_id=digest_of(card.weights_id, *hearing),
        fingerprint=digest_of(card.fingerprint, *hearing, metadata.version("numpy"))[:16],
    )
    return runner, card, assets, runner


def _check_settings(settings: WorkerSettings) -> None:
    if settings.backend not in get_args(BuiltinBackend):
        problem = f"the {settings.backend} backend cannot run; use --backend auto"
    elif settings.num_ranks > 1:
        problem = f"runs on one device; use --workers, not {settings.group_flags}"
    elif settings.enable_lora or settings.lora_modules:
        problem = (
            "takes no adapters; merge one into the weights, and leave out --enable-lora and "
            "--lora-modules"
        )
    elif settings.drafting and settings.drafting.method != "ngram":
        problem = "no other model can guess for; leave out --speculative-config"
    elif settings.runner == "pooling" or settings.convert in ("embed", "classify"):
        problem = "yields no vectors; leave out --runner and --convert"
    else:
        return
    raise StartupError(f"{settings.model} is a speech model, which {problem}")
