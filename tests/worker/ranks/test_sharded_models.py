from functools import partial

import pytest
import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.plan import BlockCopy, Chunk, StepPlan
from stanchion_worker.shard import Shard
from tests.architectures import write_model
from tests.checkpoints import write_llama, write_qwen2
from tests.quantised import write_msmodelslim
from tests.worker.backends.stepping import FLOAT32, load, logits_of, random_tokens
from tests.worker.ranks.threaded_group import ThreadedGroup

TOKENS = random_tokens(90)
# Six heads over two KV heads, and 515 tokens: little divides evenly.
CHECKPOINTS = {
    "llama": partial(write_llama, attention_bias=True, mlp_bias=True, num_shards=2),
    "qwen2": write_qwen2,
    **{
        name: partial(write_model, model_type=name)
        for name in ("mistral", "qwen3_moe", "deepseek_v3")
    },
}


@pytest.fixture(scope="module", params=CHECKPOINTS)
def folder(request, tmp_path_factory):
    return CHECKPOINTS[request.param](tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize(("backend", "num_ranks"), [("cpu", 2), ("portable", 3)])
def test_several_ranks_match_one_within_rounding(folder, backend, num_ranks):
    expected = logits_of(load(backend, folder, **FLOAT32), TOKENS)
    group = ThreadedGroup(backend, folder, num_ranks, **FLOAT32)
    assert (logits_of(group, TOKENS, chunk_size=50) - expected).abs().max() < 1e-4


def test_w8a8_on_two_ranks_is_as_near_its_float_twin_as_on_one(tmp_path):
    source = write_model(tmp_path / "source", "qwen3", attention_bias=True)
    folder = write_msmodelslim(source, tmp_path / "w8a8", tmp_path / "twin")
    expected = logits_of(load("portable", tmp_path / "twin"), TOKENS)
    one, two = (
        (logits_of(runner, TOKENS) - expected).abs().mean()
        for runner in (load("cpu", folder), ThreadedGroup("cpu", folder, 2))
    )
    assert two < 1.1 * one


def test_with_four_ranks_chunking_batching_and_caching_change_no_bit(folder):
    group = ThreadedGroup("cpu", folder, 4)
    expected = logits_of(group, TOKENS)

    group.forward(StepPlan([], [], [BlockCopy(4, 10, 7)], []))
    cached = logits_of(group, TOKENS, start=71, table=[0, 1, 2, 3, 10, 11], chunk_size=18)
    assert torch.equal(cached, expected[71:])

    chunks = [Chunk(0, 13, [20]), Chunk(0, 37, [21, 22, 23])]
    group.forward(StepPlan([*random_tokens(13, seed=1), *TOKENS[:37]], chunks, [], []))
    chunks = [Chunk(13, 2, [20]), Chunk(37, 9, [21, 22, 23])]
    group.forward(StepPlan([1, 2, *TOKENS[37:46]], chunks, [], [0, 2, 10]))
    assert torch.equal(group.logits[1:], expected[[37, 45]])


def test_the_pool_is_as_large_as_the_fullest_rank_allows(tmp_path):
    folder = write_llama(tmp_path, num_key_value_heads=3)  # the second rank holds two of them
    whole = load("cpu", folder, kv_cache_bytes=3 * 2**22)
    group = ThreadedGroup("cpu", folder, 2, kv_cache_bytes=2 * 2**22)
    assert {runner.traits.num_blocks for runner in group.runners} == {whole.traits.num_blocks}


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads"), [(9, 3), (14, 2), (32, 8), (16, 16), (8, 1)]
)
def test_every_head_is_on_one_rank_with_the_kv_head_that_it_reads(num_heads, num_kv_heads):
    for num_ranks in range(1, num_heads + 1):
        pairs = []
        for rank in range(num_ranks):
            heads, kv_heads = Shard(rank, num_ranks).heads(num_heads, num_kv_heads)
            assert heads
            pairs += [(h, kv_heads[i * len(kv_heads) // len(heads)]) for i, h in enumerate(heads)]
        assert pairs == [(h, h * num_kv_heads // num_heads) for h in range(num_heads)]


def test_more_ranks_than_heads_are_refused():
    with pytest.raises(StartupError, match="is 7 but the model has only 6 attention heads"):
        Shard(0, 7).heads(6, 2)
