"""Runs one operation over whole sequences, in a pool that is full of NaN wherever it may be."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu.backend import CpuBackend
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.plan import Chunk, StateWrite, StepPlan
from stanchion_worker.weights.weight import Floats

NUM_BLOCKS = 300
UNWRITTEN_BLOCK = 0
LENGTHS = (530, 70, 3)  # the first has three spans
NUM_TOKENS = sum(LENGTHS)

# Makes an operation of a backend.
Build = Callable[[Any], Callable[..., Any]]


def geometry_of(**fields: Any) -> Geometry:
    fields = {"layers": (), "cache_type": "float32", "weight_dtype": torch.float32} | fields
    return Geometry(context_length=1024, max_step_tokens=NUM_TOKENS, **fields)


def native(geometry: Geometry, instruction_set: str, num_threads: int = 1, **options: Any) -> Any:
    return CpuBackend(geometry, instruction_set=instruction_set, num_threads=num_threads, **options)


def portable(geometry: Geometry) -> PortableBackend:
    return PortableBackend(geometry, torch.device("cpu"))


def relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    return ((actual - expected).abs().amax(1) / expected.abs().amax(1)).max()


def prepare(backend: Any, build: Build, inputs: Sequence[Tensor]) -> Callable[[StepPlan], Tensor]:
    """A token's id is its row of the inputs."""
    make_pool = _kernels.SharedPool

    def make_spoilt_pool(*arguments: Any) -> _kernels.SharedPool:
        pool = make_pool(*arguments)
        pool.view()[:] = 0xFF
        return pool

    apply, embeddings = build(backend), [backend.embedding(Floats(x)) for x in inputs]
    with patch.object(_kernels, "SharedPool", make_spoilt_pool):
        run = backend.prepare(lambda: apply(*(embed() for embed in embeddings)), NUM_BLOCKS)
    return lambda plan: run(plan).clone()


def run_sequences(
    run: Callable[[StepPlan], Tensor], geometry: Geometry, seed: int | None = None
) -> Tensor:
    """Every token's result: in one step, or with a seed in random chunks and company."""
    rng = random.Random(seed or 0)
    free = iter(rng.sample(range(UNWRITTEN_BLOCK + 1, NUM_BLOCKS), NUM_BLOCKS - 1))
    sequences = [_Sequence(geometry, i, lambda: next(free)) for i in range(len(LENGTHS))]
    results = {}
    while waiting := [each for each in sequences if each.token_ids]:
        tokens, chunks = [], []
        for each in waiting if seed is None else rng.sample(waiting, rng.randint(1, len(waiting))):
            ids = each.token_ids[: None if seed is None else rng.choice([1, 1, 2, 5, 17, 70])]
            tokens += ids
            chunks.append(each.take(len(ids)))
        results.update(zip(tokens, run(StepPlan(tokens, chunks, [], [])), strict=True))
    return torch.stack([results[token] for token in range(NUM_TOKENS)])


class _Sequence:
    def __init__(self, geometry: Geometry, index: int, allocate: Callable[[], int]) -> None:
        def blocks(number: int) -> list[int]:
            return [allocate() for _ in range(number)]

        first, self._groups, self._position = sum(LENGTHS[:index]), geometry.groups, 0
        self.token_ids = list(range(first, first + LENGTHS[index]))  # those still to run
        self._tables = [blocks(LENGTHS[index] // each.block_size + 1) for each in self._groups]
        self._slots = [blocks(geometry.layout.blocks_per_state) for _ in range(2)]

    def take(self, num_tokens: int) -> Chunk:
        start, self._position = self._position, self._position + num_tokens
        del self.token_ids[:num_tokens]
        for group, table in zip(self._groups, self._tables, strict=True):
            if window := group.attention.window:
                num_stale = window.start(start) // group.block_size
                table[:num_stale] = [UNWRITTEN_BLOCK] * num_stale
        first, *further = self._tables or [[]]
        self._slots.reverse()
        old, new = self._slots
        writes = (StateWrite(self._position, new),) if new else ()
        return Chunk(start, num_tokens, first, (*further,), old if start and old else None, writes)


def assert_right_and_invariant(
    geometry: Geometry,
    instruction_set: str,
    build: Build,
    inputs: Sequence[Tensor],
    tolerance: float = 2e-5,
) -> None:
    """Like the portable backend, and to the bit whatever the chunks, threads and block size."""
    expected = run_sequences(prepare(portable(geometry), build, inputs), geometry)
    whole = run_sequences(prepare(native(geometry, instruction_set), build, inputs), geometry)
    assert relative_error(whole, expected) < tolerance
    for num_threads, block_size in ((2, 48), (9, 16)):
        other = replace(geometry, block_size=block_size)
        run = prepare(native(other, instruction_set, num_threads), build, inputs)
        assert torch.equal(run_sequences(run, other, seed=num_threads), whole)
