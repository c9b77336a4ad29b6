"""Loads an encoder and builds the engine around it."""

import hashlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from stanchion_shared.errors import StartupError
from stanchion_shared.process.machine import available_cores
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import AttemptId
from stanchion_shared.wire.sequences import POOLING
from stanchion_worker.backends.builtin import find_device
from stanchion_worker.checkpoint import model_files
from stanchion_worker.encoder.operations import EncoderOperations, PortableOperations
from stanchion_worker.engine.pooling import EncoderEngine
from stanchion_worker.models.families.bert import Bert
from stanchion_worker.models.sentence_transformers import describe
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.weights.reader import Checkpoint

log = logging.getLogger(__name__)


def load_encoder(
    settings: WorkerSettings, folder: Path, boot_id: str, on_suspect: Callable[[AttemptId], None]
) -> tuple[EncoderEngine, Card, ModelAssets]:
    started_at = time.monotonic()
    if settings.tensor_parallel_size > 1:
        raise StartupError(
            "An encoder runs on one device; use --workers, not --tensor-parallel-size"
        )
    description = describe(folder)
    context_length = settings.max_model_len or description.max_length
    if context_length > description.num_positions:
        raise StartupError(
            f"--max-model-len must be at most the model's {description.num_positions} positions, "
            f"got {context_length}"
        )
    weights = Checkpoint(folder, settings.dtype)
    operations = _choose_operations(settings, weights.dtype)
    # A sequence cannot be split, so one that is longer than a step has a step to itself.
    max_tokens = max(settings.max_num_batched_tokens, context_length)
    model = Bert(description, weights, operations, max_tokens)

    assets = model_files.read_assets(folder, description.config.vocab_size, None)
    assets_id = assets.digest()
    weights_id = _digest(model_files.identify_weights(folder), description.pooling)
    card = Card(
        model=settings.served_name,
        boot_id=boot_id,
        context_length=context_length,
        block_size=context_length,  # nothing is cached: a block is only room for one sequence
        num_blocks=settings.max_num_seqs,
        max_num_sequences=settings.max_num_seqs,
        max_step_tokens=settings.max_num_batched_tokens,
        features=frozenset({POOLING}),
        xgrammar_version="",
        assets_id=assets_id,
        weights_id=weights_id,
        fingerprint=_digest(weights_id, assets_id, operations.arithmetic)[:16],
        backend=operations.name,
        encoder=description.traits,
    )
    log.info(
        "Loaded %s in %.1f s on the %s backend, to %s texts of up to %d tokens",
        *(card.model, time.monotonic() - started_at, card.backend),
        *(description.traits.task, context_length),
    )
    engine = EncoderEngine(
        model.encode,
        card,
        assets.vocab_size,
        device_errors=(torch.AcceleratorError,),
        on_suspect=on_suspect,
    )
    return engine, card, assets


def _choose_operations(settings: WorkerSettings, dtype: torch.dtype) -> EncoderOperations[Any]:
    name = settings.backend
    if name not in ("auto", "cpu", "portable"):
        raise StartupError(f"The {name} backend cannot run an encoder; use --backend auto")
    device = find_device("cpu" if name == "cpu" and settings.device == "auto" else settings.device)
    num_threads = settings.threads or max(1, available_cores() // settings.workers)
    problem = f"it cannot use --device {device}"
    if name != "portable" and device.type == "cpu":
        try:
            from stanchion_worker.backends.cpu.startup import choose_instruction_set
            from stanchion_worker.encoder.cpu_operations import CpuOperations
        except ImportError as error:
            problem = f"its kernels cannot be loaded ({error}); reinstall with a C++ compiler"
            log.warning("The cpu backend is not available: %s", problem)
        else:
            torch.set_num_threads(1)  # torch's would spin on the cores that the kernels need
            weight_format = settings.quantization or str(dtype).removeprefix("torch.")
            return CpuOperations(choose_instruction_set(), num_threads, weight_format)
    if name == "cpu":
        raise StartupError(f"The cpu backend is not available: {problem}")
    if settings.quantization:
        raise StartupError(f"Only the cpu backend has --quantization {settings.quantization}")
    torch.set_num_threads(num_threads)
    return PortableOperations(device)


def _digest(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]
