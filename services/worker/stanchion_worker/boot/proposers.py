"""Loads the model that `--speculative-config` names. Nothing of it enters the card."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from stanchion_shared.errors import StartupError
from stanchion_shared.vocabulary.token_bytes import read_vocabulary
from stanchion_shared.wire.cards import ModelAssets
from stanchion_worker.boot.generator import find_backend
from stanchion_worker.checkpoint import model_files
from stanchion_worker.checkpoint.assets import read_assets
from stanchion_worker.checkpoint.gguf import derived_folder
from stanchion_worker.runner import Quantization, Runner, RunnerOptions, RunnerTraits
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.speculation.draft_model import DraftModel
from stanchion_worker.speculation.mtp import MtpProposer
from stanchion_worker.speculation.proposer import Proposer
from stanchion_worker.speculation.speculator import DraftLimits
from stanchion_worker.speculative_config import SpeculativeConfig

log = logging.getLogger(__name__)

_POOL_SHARE = 1 / 8  # of the memory for KV caches, which a draft model gets
# The loaders' errors name these flags, which are the served model's alone.
_KEYS_FOR_FLAGS = {
    "--max-model-len": "max_model_len",
    "--quantization": "quantization",
    "--revision": "revision",
}


@dataclass(frozen=True)
class DraftFiles:
    config: SpeculativeConfig
    folder: Path

    def leave_room(self, options: RunnerOptions) -> RunnerOptions:
        """The target's options, such that the draft model fits in the same budget after it."""
        if derived_folder.is_derived(self.folder):
            paths = list(derived_folder.source_parts(self.folder))
        else:
            paths = list(self.folder.glob("*.safetensors"))
        options = replace(options, reserved_bytes=sum(path.stat().st_size for path in paths))
        if options.kv_cache_bytes is None:
            return replace(options, pool_share=1 - _POOL_SHARE)
        return replace(options, kv_cache_bytes=int(options.kv_cache_bytes * (1 - _POOL_SHARE)))


def locate_draft(settings: WorkerSettings) -> DraftFiles | None:
    """Before the target is loaded, which may take long."""
    if (config := settings.drafting) is None or config.model is None:
        return None
    with _naming_draft(config):
        folder = model_files.locate(config.model, config.revision, settings.download_dir)
    return DraftFiles(config, folder)


def load_proposer(
    settings: WorkerSettings, draft: DraftFiles | None, target: Runner, assets: ModelAssets
) -> Proposer | None:
    if (config := settings.drafting) is None:
        return None
    if not target.traits.takes_drafts:
        raise StartupError(
            f"The {target.traits.backend} backend cannot verify guessed tokens; leave out "
            "--speculative-config"
        )
    if draft is None:
        return MtpProposer(target) if config.method == "mtp" else None
    with _naming_draft(config), derived_folder.errors_naming_source(draft.folder):
        _check_vocabulary(assets, read_assets(draft.folder, assets.vocab_size, None))
        return _load_draft_model(settings, draft, target.traits)


def draft_limits(config: SpeculativeConfig | None) -> DraftLimits:
    usual = DraftLimits()
    if config is None:
        return usual
    shortest, longest = config.prompt_lookup_min, config.prompt_lookup_max
    return DraftLimits(
        max_tokens=config.num_speculative_tokens or usual.max_tokens,
        min_match=shortest or min(usual.min_match, longest or usual.min_match),
        max_match=longest or max(usual.max_match, shortest or usual.max_match),
    )


def _load_draft_model(
    settings: WorkerSettings, draft: DraftFiles, target: RunnerTraits
) -> DraftModel:
    """Whole, and in the first rank's process."""
    options = replace(
        settings.runner_options(draft.folder),
        max_loras=0,
        dtype="auto",
        quantization=_quantization(draft.config, target),
        kv_cache_dtype="auto",
        kv_cache_bytes=_pool_bytes(settings, target),
        accepts_less_cache=settings.kv_cache_memory is None,  # its steps need room too
        max_model_len=draft.config.max_model_len,
    )
    runner = find_backend(settings.backend)(options)
    if not runner.traits.takes_drafts:
        raise StartupError(f"the {runner.traits.backend} backend cannot run it from any token on")
    model = DraftModel(
        runner, target.vocab_size, options.max_step_tokens, settings.enable_prefix_caching
    )
    if not model.max_sequence_tokens:
        raise StartupError("its eighth of the KV pool holds no sequence; raise --kv-cache-memory")
    log.info(
        "Loaded the draft model %s, which guesses in sequences of up to %s tokens",
        *(draft.config.model, f"{model.max_sequence_tokens:,}"),
    )
    return model


def _quantization(config: SpeculativeConfig, target: RunnerTraits) -> Quantization | None:
    """Rounded to int8, a model is right as often and reads half the bytes."""
    if config.quantization is None:
        return "int8" if target.backend == "cpu" else None
    return None if config.quantization == "none" else config.quantization


def _pool_bytes(settings: WorkerSettings, target: RunnerTraits) -> int | None:
    """What `leave_room` left. None for a plug-in that does not say what it took."""
    if settings.kv_cache_memory is not None:
        return int(settings.kv_cache_memory * _POOL_SHARE)
    return int(target.num_blocks * target.block_bytes * _POOL_SHARE / (1 - _POOL_SHARE)) or None


def _check_vocabulary(target: ModelAssets, draft: ModelAssets) -> None:
    """Control tokens may differ, and either model may have some more tokens at the end."""
    if draft.tokenizer_json == target.tokenizer_json:
        return
    ours, theirs = (read_vocabulary(assets).token_bytes for assets in (target, draft))
    for token_id, (wanted, found) in enumerate(zip(ours, theirs, strict=True)):
        if wanted and found and wanted != found:
            raise StartupError(
                f"its token {token_id} is {found!r} where the served model's is {wanted!r}; "
                "choose one with the same tokenizer"
            )


@contextmanager
def _naming_draft(config: SpeculativeConfig) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        reason = str(error)
        for flag, key in _KEYS_FOR_FLAGS.items():
            reason = reason.replace(flag, f'--speculative-config\'s "{key}"')
        raise StartupError(f"The draft model {config.model} cannot be used: {reason}") from error
