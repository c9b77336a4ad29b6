"""Every family computes with a quantised checkpoint what it does with the same values as floats."""

import re
from functools import partial
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from stanchion_shared.errors import StartupError
from stanchion_worker.models.fallback.quantised_layers import read_quantised_model
from stanchion_worker.models.loading import read_spec
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.registry import open_weights
from stanchion_worker.weights.weight import Floats
from tests.architectures import reference_logprobs, write_model
from tests.worker.backends.stepping import load, logits_of, random_tokens
from tests.worker.models import test_encoders
from tests.worker.models.families import tiny_dense, tiny_experts, tiny_hybrids
from tests.worker.ranks.every_family import WITH_EXPERTS
from tests.worker.ranks.threaded_group import ThreadedGroup
from tests.worker.weights.quantisers import FORMATS, write_quantised

TOKENS = random_tokens(20)
EXACT = {"dtype": "float32", "kv_cache_dtype": "float32", "kv_cache_bytes": 2**23}
WIDENED = re.compile(r"\.(gate|router(\.\w+)?|kv_b_proj)\.weight$")
FAMILIES = (
    {x: partial(write_model, model_type=x) for x in ("llama", "qwen2", "qwen3_moe", "deepseek_v3")}
    | {name: partial(tiny_dense.write, name=name) for name in tiny_dense.MODELS}
    | {name: partial(tiny_experts.write_variant, name=name) for name in tiny_experts.VARIANTS}
    | {
        name: partial(tiny_hybrids.write_hybrid, name=name)
        for name in tiny_hybrids.FAMILIES | tiny_hybrids.VARIANTS
    }
)
# Families whose tensors are laid out in a way of their own, in a format that they are published in.
USUAL = {
    "deepseek-v3.2": "fp8-block",
    "gpt-oss": "mxfp4",
    "llama4-scout": "nvfp4",
    "phi3-window": "gptq",
    "granite": "awq",
}
# All families, with the formats taking turns.
RARE = [
    pytest.param(family, name, marks=pytest.mark.slow)
    for family, name in zip(FAMILIES, cycle(FORMATS))
    if USUAL.get(family) != name
]


def quantised(folder, family, name):
    is_transposed = family.startswith(("gpt-oss", "llama4"))
    source = FAMILIES[family](folder / "model")
    return write_quantised(
        source, name, is_transposed=is_transposed, is_interleaved=family == "gpt-oss"
    )


@pytest.mark.parametrize(("family", "name"), [*USUAL.items(), *RARE])
def test_it_gives_the_logits_of_its_twin_on_one_rank_or_two(tmp_path, family, name):
    folder, twin = quantised(tmp_path, family, name)
    expected = logits_of(load("portable", twin, **EXACT), TOKENS)
    runners = [load("portable", folder, **EXACT), ThreadedGroup("cpu", folder, 2, **EXACT)]
    if family in WITH_EXPERTS:
        runners.append(ThreadedGroup("cpu", folder, 2, has_whole_experts=True, **EXACT))
    for runner in runners:
        torch.testing.assert_close(logits_of(runner, TOKENS), expected, atol=1e-3, rtol=0)
    widened = [x for key, x in load_file(twin / "model.safetensors").items() if WIDENED.search(key)]
    counts = read_spec(RunnerOptions(folder=folder)).num_weights
    assert counts[Floats] == sum(x.numel() for x in widened)


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("BertForSequenceClassification", "gptq"), ("ModernBertModel", "awq")],
)
def test_an_encoder_gives_the_results_of_its_twin(tmp_path, architecture, name):
    test_encoders.write(tmp_path / "model", architecture)
    actual, expected = (
        test_encoders.load(folder, "portable").encode(test_encoders.SPECS)
        for folder in write_quantised(tmp_path / "model", name)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "name", "only"),
    [
        ("olmo2", "gptq", ""),  # its embedding and output layer too
        pytest.param("opt", "fp8-block", "layers", marks=pytest.mark.slow),  # tied, with biases
        pytest.param("gpt_neox", "awq", "layers", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_is_not_built_in_keeps_its_linear_layers_packed(
    tmp_path, model_type, name, only
):
    folder, twin = write_quantised(write_model(tmp_path / "model", model_type), name, only=only)
    actual = logits_of(load("cpu", folder, **EXACT), TOKENS).log_softmax(1)
    torch.testing.assert_close(actual, reference_logprobs(twin, TOKENS), atol=1e-3, rtol=0)
    spec = read_spec(RunnerOptions(folder=folder))
    tensors = load_file(twin / "model.safetensors").items()
    matrices = [
        x for key, x in tensors if x.ndim == 2 and only in key and "embed_tokens" not in key
    ]
    assert spec.num_weights[Quantised] == sum(x.numel() for x in matrices)
    assert 0 < spec.packed_bytes < 1.1 * spec.num_weights[Quantised]


def test_transformers_is_given_no_memory_for_a_quantised_layer(tmp_path):
    folder, _ = write_quantised(write_model(tmp_path / "model", "olmo2"), "awq", only="proj")
    config, weights = AutoConfig.from_pretrained(folder), open_weights(folder)
    model, _ = read_quantised_model(
        config, weights, trust_remote_code=False, dtype=weights.dtype, output_loading_info=True
    )
    matrices = [x.weight for name, x in model.named_modules() if name.endswith("proj")]
    assert {x.untyped_storage().nbytes() for x in matrices} == {2}


def test_a_model_that_is_not_built_in_can_be_rounded_to_int4(tmp_path):
    folder = write_model(tmp_path, "gpt2", num_attention_heads=3)
    exact = reference_logprobs(folder, TOKENS)
    rounded = logits_of(load("cpu", folder, quantization="int4"), TOKENS).log_softmax(1)
    assert 0.01 < (rounded - exact).abs().mean() / exact.std() < 0.3


def test_quantised_experts_need_a_built_in_family(tmp_path):
    source = write_model(tmp_path / "model", "phimoe", num_local_experts=2, num_hidden_layers=1)
    folder, _ = write_quantised(source, "awq", only="experts")
    with pytest.raises(StartupError, match=r"Only a built-in family .* such as .*experts\.0\."):
        load("portable", folder)
