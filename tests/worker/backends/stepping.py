"""Drives a runner by hand, as the step loop would."""

import random
from pathlib import Path
from typing import Any

import torch

from stanchion_worker.backends.builtin import load_runner
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.runner import RunnerOptions


def load(backend: str, folder: Path, **options: Any) -> ModelRunner:
    return load_runner(backend, RunnerOptions(folder=folder, **{"device": "cpu"} | options))


def random_tokens(count: int, seed: int = 0, vocab_size: int = 500) -> list[int]:
    return random.Random(seed).choices(range(vocab_size), k=count)


def logits_of(
    runner: ModelRunner,
    tokens: list[int],
    *,
    start: int = 0,
    chunk_size: int = 512,
    table: list[int] | None = None,
) -> torch.Tensor:
    """Those of every position from `start` on."""
    table = table or list(range(len(tokens) // runner.traits.block_size + 1))
    rows = []
    for first in range(start, len(tokens), chunk_size):
        ids = tokens[first : first + chunk_size]
        runner.forward(StepPlan(ids, [Chunk(first, len(ids), table)], [], list(range(len(ids)))))
        rows.append(runner.logits.clone())
    return torch.cat(rows)
