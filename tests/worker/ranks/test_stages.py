"""Pipeline stages, alone and with several ranks each, against one rank."""

import threading

import pytest
import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.models.loading import read_spec
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.shard import Shard
from tests.worker.backends.hand_cache import Pool, Sequence
from tests.worker.backends.stepping import (
    FLOAT32,
    assert_any_batching_gives,
    load,
    logits_after_fork,
    logits_of,
    random_tokens,
)
from tests.worker.models.families.tiny_hybrids import write_hybrid
from tests.worker.ranks.every_family import WRITERS, slow_but
from tests.worker.ranks.threaded_group import ThreadedGroup

TOKENS = random_tokens(150)
POOL = {"kv_cache_bytes": 2**25}
# A window on some stages only; a shared cache and inputs for each layer; stages without attention.
QUICK = "gemma3", "gemma4-small", "nemotron"


@pytest.mark.parametrize("name", slow_but(WRITERS, *QUICK))
def test_stages_give_the_bits_of_one_rank_cold_cached_and_batched(folder_of, name, caplog):
    folder, prompts = folder_of(name), [TOKENS, TOKENS[:0:-4]]
    alone, group = load("cpu", folder, **POOL), ThreadedGroup("cpu", folder, 3, load, 3, **POOL)
    expected = [logits_of(alone, prompt) for prompt in prompts]
    assert expected[0].isfinite().all()
    assert_any_batching_gives(group, prompts, expected, seed=0)
    assert torch.equal(logits_after_fork(group, TOKENS, 113), expected[0][113:])
    assert "self-check" not in caplog.text


@pytest.mark.parametrize("backend", slow_but(["cpu", "portable"], "portable"))
@pytest.mark.parametrize("name", slow_but(WRITERS, "gemma4-small", "qwen3-next"))
def test_two_stages_of_two_ranks_match_one_rank_within_rounding(folder_of, name, backend):
    folder, options = folder_of(name), POOL | FLOAT32
    expected = logits_of(load(backend, folder, **options), TOKENS)
    group = ThreadedGroup(backend, folder, 4, num_stages=2, **options)
    assert (logits_of(group, TOKENS, chunk_size=90) - expected).abs().max() < 5e-4
    assert (logits_after_fork(group, TOKENS, 113) - expected[113:]).abs().max() < 5e-4


@pytest.mark.parametrize("quantization", slow_but(["int4", "int8"]))
@pytest.mark.parametrize("name", ["gemma4-small", "deepseek_v3", "qwen3-next"])
def test_stages_round_weights_as_one_rank_does(folder_of, name, quantization):
    folder, options = folder_of(name), POOL | {"quantization": quantization}
    group = ThreadedGroup("cpu", folder, 2, num_stages=2, **options)
    assert torch.equal(logits_of(group, TOKENS), logits_of(load("cpu", folder, **options), TOKENS))


def test_micro_batches_change_no_bit_beside_a_sequence_that_decodes(folder_of):
    folder, options = folder_of("gemma3"), POOL | {"max_step_tokens": 256}
    expected = logits_of(load("cpu", folder, **options), TOKENS)
    pool = Pool(ThreadedGroup("cpu", folder, 2, num_stages=2, **options))
    decoding, long, short = Sequence(pool), Sequence(pool), Sequence(pool)
    pool.step(TOKENS[:30], [decoding.chunk(30)], [])
    chunks = [decoding.chunk(1), short.chunk(70), long.chunk(150)]
    logits = pool.step([TOKENS[30], *TOKENS[:70], *TOKENS], chunks, [0, 70, 219, 220])
    assert torch.equal(logits, expected[[30, 69, 148, 149]])


def test_the_first_stage_computes_a_micro_batch_while_the_second_has_the_one_before(folder_of):
    group = ThreadedGroup("cpu", folder_of("llama"), 2, num_stages=2, max_step_tokens=256)
    first, second = group.runners
    run_first, run_second, sizes = first._run, second._run, []
    has_moved_on = threading.Event()

    def note(plan):
        sizes.append(len(plan.token_ids))
        if len(sizes) == 2:
            has_moved_on.set()
        return run_first(plan)

    def linger(plan):
        result = run_second(plan)
        assert has_moved_on.wait(60)
        return result

    first._run, second._run = note, linger
    group.forward(StepPlan(TOKENS, [Chunk(0, 150, list(range(10)))], [], [149]))
    assert sizes == [75, 75]


def test_each_weight_and_each_layers_cache_is_on_one_stage(folder_of):
    def spec(shard):
        return read_spec(RunnerOptions(folder=folder_of("gemma3"), shard=shard))

    whole, stages = spec(Shard()), [spec(Shard(stage=i, num_stages=3)) for i in range(3)]
    assert sum(stage.weight_bytes(2) for stage in stages) == whole.weight_bytes(2)
    assert sum((stage.layers for stage in stages), ()) == whole.layers


def test_a_pool_of_the_same_size_on_each_stage_holds_more_tokens(folder_of):
    folder = folder_of("llama")
    group = ThreadedGroup("cpu", folder, 3, num_stages=3, kv_cache_bytes=2**20)
    assert (
        group.traits.num_blocks == load("cpu", folder, kv_cache_bytes=3 * 2**20).traits.num_blocks
    )


@pytest.mark.parametrize(
    ("num_layers", "last_cut", "lengths"),
    [(61, 60, [30, 31]), (80, 79, [26, 27, 27]), (3, 2, [1, 1, 1]), (35, 13, [6, 7, 22])],
)
def test_stages_are_consecutive_and_as_equal_as_they_can_be(num_layers, last_cut, lengths):
    shards = [Shard(stage=i, num_stages=len(lengths)) for i in range(len(lengths))]
    stages = [shard.layers(num_layers, last_cut) for shard in shards]
    assert [len(stage) for stage in stages] == lengths
    assert [index for stage in stages for index in stage] == list(range(num_layers))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("llama", "is 4 but the model has only 3 layers; give at most 3"),
        ("gemma4-small", "from 2 on together, as they share a cache; give at most 3"),
    ],
)
def test_too_many_stages_are_refused(folder_of, name, reason):
    with pytest.raises(StartupError, match=reason):
        read_spec(RunnerOptions(folder=folder_of(name), shard=Shard(num_stages=4)))


def test_a_stage_that_would_cache_nothing_is_refused(tmp_path):
    folder = write_hybrid(tmp_path, "nemotron", hybrid_override_pattern="M*--")
    with pytest.raises(StartupError, match="neither attention nor a recurrent layer"):
        read_spec(RunnerOptions(folder=folder, shard=Shard(num_stages=2)))
