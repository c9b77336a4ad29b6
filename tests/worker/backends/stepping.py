"""Drives a runner by hand, as the step loop would."""

import random
from pathlib import Path
from typing import Any

import torch

from stanchion_worker.backends.builtin import load_runner
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.plan import BlockCopy, Chunk, StepPlan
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


def logits_after_reuse(runner: ModelRunner, tokens: list[int], num_cached: int) -> torch.Tensor:
    """Those from `num_cached` on, in other blocks, after `logits_of` has computed the tokens."""
    size = runner.traits.block_size
    num_shared, num_copied = divmod(num_cached, size)
    first_free = len(tokens) // size + 1
    runner.forward(StepPlan([], [], [BlockCopy(num_shared, first_free, num_copied)], []))
    table = [*range(num_shared), *range(first_free, 2 * first_free)]
    return logits_of(runner, tokens, start=num_cached, table=table)


def assert_any_batching_gives(
    runner: ModelRunner, prompts: list[list[int]], expected: list[torch.Tensor], seed: int
) -> None:
    """Runs the prompts in random chunks, company and blocks, and compares every bit."""
    rng = random.Random(seed)
    blocks = rng.sample(range(120), 120)
    done = [0] * len(prompts)
    while waiting := [i for i, prompt in enumerate(prompts) if done[i] < len(prompt)]:
        tokens, chunks, wanted = [], [], []
        for i in rng.sample(waiting, rng.randint(1, len(waiting))):
            ids = prompts[i][done[i] : done[i] + rng.choice([1, 1, 1, 2, 5, 17, 70])]
            chunks.append(Chunk(done[i], len(ids), blocks[i :: len(prompts)]))
            wanted.append(expected[i][done[i] : done[i] + len(ids)])
            tokens += ids
            done[i] += len(ids)
        rows = sorted(rng.sample(range(len(tokens)), rng.randint(0, len(tokens))))
        runner.forward(StepPlan(tokens, chunks, [], rows))
        assert torch.equal(runner.logits, torch.cat(wanted)[rows])
