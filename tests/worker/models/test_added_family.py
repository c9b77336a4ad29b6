"""A family that no backend has heard of runs on them, with layers that differ."""

import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker import _kernels
from stanchion_worker.backends.cpu import startup
from stanchion_worker.models.loading import read_spec
from stanchion_worker.runner import RunnerOptions
from tests.worker.backends.stepping import (
    FLOAT32,
    assert_any_batching_gives,
    load,
    logits_after_reuse,
    logits_of,
    random_tokens,
)
from tests.worker.models import layered_family
from tests.worker.ranks.threaded_group import ThreadedGroup

TOKENS = random_tokens(300)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    layered_family.install(monkeypatch)
    return layered_family.write(tmp_path)


def assert_matches_reference(runner, folder):
    expected = layered_family.reference_logits(folder, TOKENS)
    assert (logits_of(runner, TOKENS, chunk_size=77) - expected).abs().max() < 2e-4
    assert (logits_after_reuse(runner, TOKENS, 277) - expected[277:]).abs().max() < 2e-4


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_it_matches_its_reference_cold_cached_and_on_two_ranks(folder, backend, caplog):
    assert_matches_reference(load(backend, folder, **FLOAT32), folder)
    assert_matches_reference(ThreadedGroup(backend, folder, 2, **FLOAT32), folder)
    assert not caplog.messages


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
def test_batch_chunks_and_threads_change_no_bit(folder, instruction_set, monkeypatch):
    monkeypatch.setenv(startup.INSTRUCTION_SET_VARIABLE, instruction_set)
    prompts, alone = [TOKENS, random_tokens(40, seed=1)], load("cpu", folder)
    assert "by torch" not in alone.traits.arithmetic
    expected = [logits_of(alone, prompt) for prompt in prompts]
    assert_any_batching_gives(load("cpu", folder, num_threads=3), prompts, expected, seed=0)


@pytest.mark.parametrize("operation", ["activation", "scale", "add", "attention"])
def test_any_of_its_operations_can_fall_back(folder, monkeypatch, operation):
    assert operation in read_spec(RunnerOptions(folder=folder)).operations
    monkeypatch.setattr(startup, "find_faults", lambda *_: {operation: "it was told to fail"})
    assert_matches_reference(load("cpu", folder, **FLOAT32), folder)


def test_the_self_check_tries_every_kind_of_layer(folder, caplog):
    layered_family.write(folder, [layered_family.LOCAL, layered_family.GLOBAL | {"size": 24}])
    assert_matches_reference(load("cpu", folder, **FLOAT32), folder)
    (warning,) = caplog.messages
    assert "attention failed its self-check" in warning


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_block_holds_more_tokens_of_the_layers_that_cache_less(folder, backend):
    local_bytes, global_bytes = 2 * (2 * 2 * 32 * 4), 2 * 1 * 16 * 4  # for one token
    runner = load(backend, folder, kv_cache_dtype="float32", kv_cache_bytes=1600 * local_bytes)
    sizes = [group.block_size for group in runner.traits.groups]
    assert (runner.traits.num_blocks, sizes) == (100, [16, 16 * local_bytes // global_bytes])


def test_a_pool_without_a_block_for_each_group_is_refused(folder):
    with pytest.raises(StartupError, match="has 1 of the 2 blocks"):
        load("portable", folder, kv_cache_dtype="float32", kv_cache_bytes=20_000)
