"""Expert parallelism: each rank of a stage has some of a layer's experts, whole."""

import pytest
import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.models.loading import read_spec
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.shard import Shard
from tests.quantised import write_msmodelslim
from tests.worker.backends.stepping import (
    FLOAT32,
    assert_any_batching_gives,
    load,
    logits_after_fork,
    logits_of,
    random_tokens,
)
from tests.worker.ranks.every_family import WITH_EXPERTS, slow_but
from tests.worker.ranks.threaded_group import ThreadedGroup

TOKENS = random_tokens(90)
POOL = {"kv_cache_bytes": 2**25}


def group_of(backend, folder, num_ranks, **options):
    group = ThreadedGroup(backend, folder, num_ranks, has_whole_experts=True, **POOL | options)
    assert "whole experts" in group.traits.arithmetic
    return group


def spec_of(folder, shard):
    return read_spec(RunnerOptions(folder=folder, shard=shard))


@pytest.mark.parametrize(
    ("backend", "num_ranks", "num_stages"),
    [("cpu", 3, 1), pytest.param("portable", 4, 2, marks=pytest.mark.slow)],
)
# Biases in a stack; biases around a latent width, a shared expert and a count that does not divide.
@pytest.mark.parametrize("name", slow_but(WITH_EXPERTS, "gpt-oss", "nemotron-latent-biases"))
def test_they_match_one_rank_within_rounding(folder_of, name, backend, num_ranks, num_stages):
    folder = folder_of(name)
    expected = logits_of(load(backend, folder, **POOL | FLOAT32), TOKENS)
    group = group_of(backend, folder, num_ranks, num_stages=num_stages, **FLOAT32)
    assert (logits_of(group, TOKENS, chunk_size=50) - expected).abs().max() < 5e-4


@pytest.mark.parametrize("name", slow_but(WITH_EXPERTS, "deepseek_v3"))
def test_batching_and_caching_change_no_bit_in_two_stages_of_two_ranks(folder_of, name):
    group, prompts = group_of("cpu", folder_of(name), 4, num_stages=2), [TOKENS, TOKENS[:0:-4]]
    expected = [logits_of(group, prompt) for prompt in prompts]
    assert_any_batching_gives(group, prompts, expected, seed=0)
    assert torch.equal(logits_after_fork(group, TOKENS, 71), expected[0][71:])


@pytest.mark.slow
def test_in_w8a8_they_are_as_near_the_float_twin_as_one_rank_is(folder_of, tmp_path):
    folder = write_msmodelslim(folder_of("deepseek_v3"), tmp_path / "w8a8", tmp_path / "twin")
    expected = logits_of(load("portable", tmp_path / "twin"), TOKENS)
    one, two = (
        (logits_of(runner, TOKENS) - expected).abs().median()
        for runner in (load("cpu", folder), group_of("cpu", folder, 2))
    )
    assert two < 1.1 * one


def test_a_rank_counts_only_its_own_experts_among_its_weights(folder_of):
    folder = folder_of("mixtral")  # three layers of six experts, of three matrices of 40 by 96
    sizes = [
        spec_of(folder, Shard(rank, 4, has_whole_experts=True)).weight_bytes(1)
        - spec_of(folder, Shard(rank, 4)).weight_bytes(1)
        for rank in range(4)
    ]
    assert sizes == [(count - 6 / 4) * 3 * 3 * 40 * 96 for count in (1, 2, 1, 2)]


def test_fewer_experts_than_ranks_are_refused():
    with pytest.raises(StartupError, match="only 4 experts in a layer; give at most 4, or leave"):
        Shard(0, 5, has_whole_experts=True).experts(4)


def test_a_model_without_experts_is_served_as_without_the_flag_and_the_log_says_so(
    folder_of, caplog
):
    spec = spec_of(folder_of("llama"), Shard(0, 2, has_whole_experts=True))
    assert spec.arithmetic == spec_of(folder_of("llama"), Shard(0, 2)).arithmetic
    assert caplog.messages == [
        "--enable-expert-parallel has no effect, since the model has no experts"
    ]


def test_a_lone_rank_says_that_it_holds_all_experts(folder_of, caplog):
    folder = folder_of("deepseek_v3")
    caplog.clear()
    spec_of(folder, Shard(has_whole_experts=True))
    assert ["each worker holds all of them" in each for each in caplog.messages] == [True]
