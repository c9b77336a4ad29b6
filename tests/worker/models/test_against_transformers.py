import codecs
import functools
import this as zen
from pydoc_data.topics import topics

import pytest
import torch
from tokenizers import Tokenizer
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from tests.architectures import reference_logprobs
from tests.checkpoints import smollm2_folder, write_llama, write_qwen2
from tests.worker.backends.stepping import FLOAT32, load, logits_of, random_tokens

CHECKPOINTS = {
    "llama": write_llama,
    "llama-float16-sharded": functools.partial(write_llama, dtype=torch.float16, num_shards=3),
    "llama-biases-linear-rope": functools.partial(
        write_llama,
        attention_bias=True,
        mlp_bias=True,
        rope_scaling={"type": "linear", "factor": 4.0},
    ),
    "qwen2": write_qwen2,
    "qwen2-float32": functools.partial(write_qwen2, dtype=torch.float32),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tiny_checkpoints_match_in_every_logprob(tmp_path, name):
    folder, tokens = CHECKPOINTS[name](tmp_path), random_tokens(300)
    expected = reference_logprobs(folder, tokens)
    for backend in ("cpu", "portable"):
        for cache_type, tolerance in (("float32", 1e-4), ("float16", 0.01), ("auto", 0.002)):
            runner = load(backend, folder, dtype="float32", kv_cache_dtype=cache_type)
            actual = logits_of(runner, tokens, chunk_size=77).log_softmax(1)
            assert (actual - expected).abs().max() < tolerance


def test_a_config_that_transformers_saved_gives_the_same_model(tmp_path):
    old, new, tokens = write_llama(tmp_path / "old"), tmp_path / "new", random_tokens(100)
    AutoModelForCausalLM.from_pretrained(old).save_pretrained(new)
    assert "rope_parameters" in (new / "config.json").read_text()
    assert torch.equal(logits_of(load("cpu", new), tokens), logits_of(load("cpu", old), tokens))


@pytest.fixture(scope="module")
def smollm2():
    """The Zen of Python, whose logprobs are unusually sensitive to rounding, and their values."""
    folder = smollm2_folder()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(codecs.decode(zen.s, "rot13")).ids
    return folder, tokens, reference_logprobs(folder, tokens)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_smollm2_matches_in_chosen_and_top_five_logprobs(smollm2, backend):
    folder, tokens, expected = smollm2
    runner = load(backend, folder, dtype="float32", num_threads=2)
    error = (logits_of(runner, tokens, chunk_size=90).log_softmax(1) - expected).abs()
    assert error.gather(1, expected.topk(5).indices).max() < 0.02
    assert error[range(len(tokens) - 1), tokens[1:]].max() < 0.02


def test_smollm2s_default_arithmetic_is_closer_to_float32_than_bfloat16_is(smollm2):
    folder, tokens, expected = smollm2
    top = expected.topk(5).indices

    def error(logits):
        return (logits.float().log_softmax(1) - expected).gather(1, top).abs().max()

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        in_bfloat16 = model(torch.tensor([tokens])).logits[0]
    assert error(logits_of(load("cpu", folder, num_threads=2), tokens)) < error(in_bfloat16)


@pytest.mark.slow
def test_quantising_keeps_smollm2s_perplexity():
    folder = smollm2_folder()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(topics["execmodel"]).ids[:512]

    def perplexity(**options):
        logits = logits_of(load("cpu", folder, num_threads=2, **options), tokens)
        return cross_entropy(logits[:-1], torch.tensor(tokens[1:])).exp().item()

    exact = perplexity(**FLOAT32)
    assert perplexity(quantization="int16") == pytest.approx(exact, rel=0.0005)
    assert perplexity(quantization="int8") == pytest.approx(exact, rel=0.02)
