"""Drives a runner by hand, as the step loop would."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from stanchion_worker.backends.builtin import load_runner
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.plan import BlockCopy, Chunk, StepPlan
from stanchion_worker.runner import RunnerOptions
from tests.worker.backends.hand_cache import Pool, Sequence, ranks_of

# With these options no activation is rounded, as for a comparison with a float32 reference.
FLOAT32 = {"dtype": "float32", "kv_cache_dtype": "float32"}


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
    """Those of every position from `start` on. `start` and `table` are for a pool of one group."""
    if _shares_pool(runner):
        assert (start, table) == (0, None)
        pool = Pool(runner)
        return _continue(pool, Sequence(pool), tokens, chunk_size)
    table = table or list(range(len(tokens) // runner.traits.block_size + 1))
    rows = []
    for first in range(start, len(tokens), chunk_size):
        ids = tokens[first : first + chunk_size]
        runner.forward(StepPlan(ids, [Chunk(first, len(ids), table)], [], list(range(len(ids)))))
        rows.append(runner.logits.clone())
    return torch.cat(rows)


def logits_after_reuse(runner: ModelRunner, tokens: list[int], num_cached: int) -> torch.Tensor:
    """Those from `num_cached` on, in other blocks, after `logits_of` has computed the tokens."""
    if _shares_pool(runner):
        return logits_after_fork(runner, tokens, num_cached)
    size = runner.traits.block_size
    num_shared, num_copied = divmod(num_cached, size)
    first_free = len(tokens) // size + 1
    runner.forward(StepPlan([], [], [BlockCopy(num_shared, first_free, num_copied)], []))
    table = [*range(num_shared), *range(first_free, 2 * first_free)]
    return logits_of(runner, tokens, start=num_cached, table=table)


def logits_after_fork(runner: ModelRunner, tokens: list[int], num_cached: int) -> torch.Tensor:
    """Those from `num_cached` on, where they leave another text in the middle of its chunk."""
    pool, other = Pool(runner), [*tokens[:num_cached], *tokens[num_cached:][:5][::-1]]
    parent, size = Sequence(pool), _step_tokens(runner)
    while parent.length < num_cached:
        ids = other[parent.length :][:size]
        pool.step(ids, [parent.chunk(len(ids), snapshot=num_cached)], [])
    return _continue(pool, parent.fork(num_cached), tokens, size)


def batched_logits(
    runner: ModelRunner, prompts: list[list[int]], expected: list[torch.Tensor], seed: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Runs the prompts in random chunks, company and blocks, some with a rejected draft.

    Yields each step's logits, and their rows of `expected`.
    """
    rng, pool = random.Random(seed), Pool(runner, seed)
    sequences = [Sequence(pool) for _ in prompts]
    while waiting := [i for i, prompt in enumerate(prompts) if sequences[i].length < len(prompt)]:
        tokens: list[int] = []
        chunks, wanted = [], {}
        for i in rng.sample(waiting, rng.randint(1, len(waiting))):
            start, room = sequences[i].length, _step_tokens(runner) - len(tokens)
            ahead = prompts[i][start:][:room]
            if ids := ahead[: rng.choice([1, 1, 1, 2, 5, 17, 70])]:
                draft = [token ^ 1 for token in ahead[len(ids) :][: rng.choice([0, 0, 2])]]
                chunks.append(sequences[i].chunk(len(ids), num_rejected=len(draft)))
                wanted |= dict(enumerate(expected[i][start : start + len(ids)], len(tokens)))
                tokens += ids + draft
        rows = sorted(rng.sample(list(wanted), rng.randint(0, len(wanted))))
        logits = pool.step(tokens, chunks, rows)
        assert len(logits) == len(rows)
        if rows:
            yield logits, torch.stack([wanted[row] for row in rows])


def assert_any_batching_gives(
    runner: ModelRunner, prompts: list[list[int]], expected: list[torch.Tensor], seed: int
) -> None:
    """Compares every bit."""
    for actual, wanted in batched_logits(runner, prompts, expected, seed):
        assert torch.equal(actual, wanted)


def _continue(pool: Pool, sequence: Sequence, tokens: list[int], chunk_size: int) -> torch.Tensor:
    rows = []
    while ids := tokens[sequence.length :][:chunk_size]:
        rows.append(pool.step(ids, [sequence.chunk(len(ids))], range(len(ids))))
    return torch.cat(rows)


def _shares_pool(runner: ModelRunner) -> bool:
    return len(runner.traits.groups) > 1 or bool(runner.traits.blocks_per_state)


def _step_tokens(runner: ModelRunner) -> int:
    return int(ranks_of(runner)[0]._max_step_tokens)
