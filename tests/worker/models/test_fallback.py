"""Models that are not built in run by transformers' code on the paged cache, or are refused."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from stanchion_shared.errors import StartupError
from tests.architectures import reference_logprobs, write_model
from tests.worker.backends.stepping import (
    assert_any_batching_gives,
    load,
    logits_after_reuse,
    logits_of,
    random_tokens,
)

TOKENS = random_tokens(150)
MODELS = {
    "gpt2": {"num_attention_heads": 3, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"num_attention_heads": 3},  # rotates part of a head
    "opt": {"num_attention_heads": 3},  # scales its queries itself
    # Grouped queries. It scales embeddings by the root of the width, in the weights' type.
    "gemma": {"hidden_size": 64},
    "mixtral": {"num_local_experts": 4},
    "olmo": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},  # only beyond the context
}
# Its layers without rope scale their queries by the token's row in the step.
LLAMA4 = {"no_rope_layer_interval": 2, "intermediate_size_mlp": 200, "num_local_experts": 2}
LONGROPE = {
    "head_dim": 24,
    "original_max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 12,
        "long_factor": [4.0] * 12,
    },
}


@pytest.mark.parametrize("model_type", MODELS)
def test_every_logprob_matches_transformers_cold_and_cached(tmp_path, model_type, caplog):
    folder = write_model(tmp_path, model_type, **MODELS[model_type])
    expected = reference_logprobs(folder, TOKENS)
    for backend in ("cpu", "portable"):
        runner = load(backend, folder, kv_cache_dtype="float32")
        cold = logits_of(runner, TOKENS, chunk_size=61).log_softmax(1)
        cached = logits_after_reuse(runner, TOKENS, 101).log_softmax(1)
        assert (cold - expected).abs().max() < 2e-4
        assert (cached - expected[101:]).abs().max() < 2e-4
    assert "self-check" not in caplog.text


def test_batch_chunks_and_threads_change_no_bit_of_gpt2(tmp_path):
    folder = write_model(tmp_path, "gpt2", **MODELS["gpt2"])
    prompts, alone = [TOKENS, random_tokens(40, seed=1)], load("cpu", folder)
    expected = [logits_of(alone, prompt) for prompt in prompts]
    assert_any_batching_gives(load("cpu", folder, num_threads=3), prompts, expected, seed=0)


@pytest.mark.parametrize(
    ("model_type", "overrides", "complaint"),
    [
        ("gemma2", {}, "caps its attention scores"),
        ("starcoder2", {"sliding_window": 64}, "give --max-model-len 64"),
        ("bloom", {}, "BloomForCausalLM cannot be served"),
        ("bert", {}, "differs from its own forward pass on a cold prompt"),
        ("llama4_text", LLAMA4 | {"floor_scale": 8}, "differs from its own forward pass"),
        ("llama4_text", LLAMA4 | {"floor_scale": 1024}, "at positions up to 2,048"),
        ("phi3", LONGROPE, "beside a sequence at positions up to 2,048"),
    ],
)
def test_a_model_that_paging_would_spoil_is_refused(tmp_path, model_type, overrides, complaint):
    with pytest.raises(StartupError, match=complaint) as refusal:
        load("portable", write_model(tmp_path, model_type, **overrides))
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("scale", [1, 0.01])
def test_a_convolution_is_found_however_small_its_weights(tmp_path, scale):
    path = write_model(tmp_path, "lfm2", full_attn_idxs=[1]) / "model.safetensors"
    save_file({k: x * (scale if ".conv." in k else 1) for k, x in load_file(path).items()}, path)
    with pytest.raises(StartupError, match=r"beside another sequence, first in \S+\.conv"):
        load("portable", tmp_path)


def test_a_rope_that_changes_with_the_length_is_served_below_the_change(tmp_path):
    folder = write_model(tmp_path, "phi3", **LONGROPE)
    runner = load("cpu", folder, max_model_len=256, max_step_tokens=256, kv_cache_dtype="float32")
    logprobs = logits_of(runner, TOKENS).log_softmax(1)
    assert (logprobs - reference_logprobs(folder, TOKENS)).abs().max() < 2e-4


def test_a_missing_tensor_is_not_made_up(tmp_path):
    path = write_model(tmp_path, "gpt2") / "model.safetensors"
    save_file({k: x.clone() for k, x in load_file(path).items() if "ln_f.bias" not in k}, path)
    with pytest.raises(StartupError, match=r"lacks the tensor transformer\.ln_f\.bias"):
        load("portable", tmp_path)


REMOTE_CODE = """
from pathlib import Path

from transformers import GPT2Config, GPT2LMHeadModel

Path({witness!r}).touch()


class OwnConfig(GPT2Config):
    model_type = "own"


class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path)  # so that what transformers adds is taken out again
    folder, witness = write_model(tmp_path / "model", "gpt2"), tmp_path / "witness"
    expected = logits_of(load("portable", folder), TOKENS)
    (folder / "own.py").write_text(REMOTE_CODE.format(witness=str(witness)))
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own",
        "architectures": ["OwnModel"],
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        load("portable", folder)
    assert not witness.exists()
    assert torch.equal(
        logits_of(load("portable", folder, trust_remote_code=True), TOKENS), expected
    )
    assert witness.exists()


def test_the_real_gpt2_matches_transformers_and_reuses_a_prefix_exactly():
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = Path(snapshot_download("openai-community/gpt2", allow_patterns=files))
    text = (
        "The lighthouse keeper counted the ships each night, and wrote their names in a red book."
    )
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    runner = load("cpu", folder)
    logits = logits_of(runner, tokens)
    assert (logits.log_softmax(1) - reference_logprobs(folder, tokens)).abs().max() < 0.02
    assert torch.equal(logits_after_reuse(runner, tokens, 17), logits[17:])
    assert runner.traits.context_length == 1024
