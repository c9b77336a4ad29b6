"""On the cpu backend a position's logits depend on the tokens up to it, and on nothing else."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from stanchion_worker.plan import BlockCopy, Chunk, StepPlan
from tests.checkpoints import write_llama
from tests.worker.backends.stepping import (
    assert_any_batching_gives,
    load,
    logits_after_reuse,
    logits_of,
    random_tokens,
)
from tests.worker.weights.random_scheme import with_random_codes

pytestmark = pytest.mark.usefixtures("small_pools")

TOKENS = random_tokens(600)
MIXTRAL = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_local_experts": 4,
    "num_experts_per_tok": 3,
}


@pytest.mark.parametrize("quantization", [None, "int16", "int8"])
def test_chunking_batching_threads_and_block_size_change_no_bit(
    tiny, instruction_set, quantization
):
    prompts = [TOKENS, random_tokens(300, seed=1), random_tokens(40, seed=2)]
    alone = load("cpu", tiny, quantization=quantization)
    expected = [logits_of(alone, prompt) for prompt in prompts]
    for num_threads, block_size in ((2, 128), (5, 16)):
        runner = load(
            "cpu", tiny, quantization=quantization, num_threads=num_threads, block_size=block_size
        )
        assert_any_batching_gives(runner, prompts, expected, seed=num_threads)


@pytest.mark.parametrize("cache_type", ["auto", "float16", "float32"])
@pytest.mark.parametrize("block_size", [16, 128])
def test_a_prefix_reused_to_the_token_changes_no_bit(tiny, block_size, cache_type):
    runner = load("cpu", tiny, num_threads=2, block_size=block_size, kv_cache_dtype=cache_type)
    expected = logits_of(runner, TOKENS)
    for num_cached in (1, 15, 16, 129, 293, 599):
        assert torch.equal(logits_after_reuse(runner, TOKENS, num_cached), expected[num_cached:])


@pytest.mark.parametrize("config", [{}, MIXTRAL], ids=["dense", "experts"])
def test_a_quantised_model_gives_the_same_bits_alone_batched_chunked_and_cached(
    tmp_path, monkeypatch, instruction_set, config
):
    """Each matrix has its own format. The long prompt fills several tiles, of an expert too."""
    folder = with_random_codes(write_llama(tmp_path, intermediate_size=300, **config), monkeypatch)
    alone, runner = load("cpu", folder), load("cpu", folder, num_threads=3, block_size=32)
    assert "by torch" not in runner.traits.arithmetic
    prompts = [TOKENS[:100], TOKENS[200:230], TOKENS[300:309]]
    expected = [logits_of(alone, prompt, chunk_size=1) for prompt in prompts]
    assert_any_batching_gives(runner, prompts, expected, seed=0)
    assert torch.equal(logits_of(runner, prompts[0]), expected[0])
    for num_cached in (37, 99):
        actual = logits_after_reuse(runner, prompts[0], num_cached)
        assert torch.equal(actual, expected[0][num_cached:])


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_copies_come_first_and_in_order(tiny, backend):
    runner = load(backend, tiny)
    expected = logits_of(runner, TOKENS[:10])[-1]
    # Block 0 goes to 2 by way of 1, and both are then overwritten in the same step.
    chunks = [Chunk(0, 9, [0]), Chunk(0, 9, [1]), Chunk(9, 1, [2])]
    copies = [BlockCopy(0, 1, 9), BlockCopy(1, 2, 9)]
    runner.forward(StepPlan([*TOKENS[100:118], TOKENS[9]], chunks, copies, [18]))
    torch.testing.assert_close(runner.logits[0], expected, atol=5e-3, rtol=0)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """A model whose token 514 puts NaN into every layer's cache."""
    folder = write_llama(tmp_path_factory.mktemp("poisoned"))
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][514] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_nan_left_in_blocks_and_buffers_reaches_no_result(poisoned, instruction_set, backend):
    runner = load(backend, poisoned, block_size=128)
    expected = logits_of(runner, TOKENS[:150], chunk_size=37)
    assert logits_of(runner, [514] * 256).isnan().all()
    assert torch.equal(logits_of(runner, TOKENS[:150], chunk_size=37), expected)


def test_nan_spoils_only_the_later_tokens_of_its_own_sequence(poisoned, instruction_set):
    runner = load("cpu", poisoned)
    expected = logits_of(runner, TOKENS[:7])
    chunks = [Chunk(0, 9, [1]), Chunk(0, 7, [2])]
    runner.forward(StepPlan([*TOKENS[:7], 514, 3, *TOKENS[:7]], chunks, [], list(range(16))))
    assert torch.equal(runner.logits[:7], expected)
    assert runner.logits[7:9].isnan().all()
    assert torch.equal(runner.logits[9:], expected)
