"""Int8 checkpoints give the model that their weights stand for, or are refused by name."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from stanchion_shared.errors import StartupError
from stanchion_worker import _kernels
from stanchion_worker.backends.cpu.startup import INSTRUCTION_SET_VARIABLE
from stanchion_worker.models.loading import read_spec
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.registry import open_weights
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import ALL
from tests.architectures import reference_logprobs, write_model
from tests.checkpoints import write_llama
from tests.quantised import write_compressed_tensors, write_msmodelslim
from tests.worker.backends.stepping import (
    assert_any_batching_gives,
    load,
    logits_after_reuse,
    logits_of,
    random_tokens,
)

TOKENS = random_tokens(300)
CASES = {
    "compressed-qwen2": ("qwen2", write_compressed_tensors),
    "compressed-deepseek": ("deepseek_v3", write_compressed_tensors),
    "msmodelslim-qwen2": ("qwen2", partial(write_msmodelslim, packs_scales=True)),
    "msmodelslim-deepseek": ("deepseek_v3", write_msmodelslim),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("w8a8")
    for name, (model_type, write) in CASES.items():
        write(write_model(root / model_type, model_type), root / name, root / f"{name}-twin")
    return root


@pytest.mark.parametrize("name", CASES)
def test_every_layer_is_read_as_int8_and_equals_its_float_twin(root, name):
    weights = open_weights(root / name)
    twin = load_file(root / f"{name}-twin" / "model.safetensors")
    modules = [key.removesuffix(".weight") for key in twin if key.endswith("proj.weight")]
    assert weights.dtype == torch.bfloat16
    num_int8 = sum(math.prod(x.shape) for x in weights.source.entries.values() if x.type == "I8")
    assert num_int8 > 0.5 * sum(twin[f"{m}.weight"].numel() for m in modules)
    for module in modules:
        weight = twin[f"{module}.weight"]
        read = weights.weight(module, weight.shape)
        torch.testing.assert_close(read.dequantised(torch.float32), weight)
        read_bias = weights.bias(module, weight.shape, ALL, f"{module}.bias" in twin)
        if read_bias is not None:
            bias = twin.get(f"{module}.bias", torch.zeros(len(weight)))
            torch.testing.assert_close(read_bias, bias, atol=1e-4, rtol=0)


def test_the_int8_product_is_self_checked_and_its_weights_counted_apart(root):
    int8, floats = (
        read_spec(RunnerOptions(folder=root / x)) for x in ("compressed-qwen2", "qwen2")
    )
    assert int8.operations - floats.operations == {"int8_linear"}
    assert int8.num_weights[W8A8] == floats.multiplications_per_token


def logprobs_with_rounded_activations(twin):
    """By transformers, with W8A8's rounding of each token in front of the projections."""

    def rounded(_, inputs):
        scale = inputs[0].abs().amax(-1, keepdim=True) / 127
        return (inputs[0] / scale).round() * scale

    model = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    for name, module in model.named_modules():
        if "_proj" in name and "kv_b" not in name:
            module.register_forward_pre_hook(rounded)
    with torch.inference_mode():
        return model(torch.tensor([TOKENS])).logits[0].log_softmax(1)


@pytest.mark.parametrize("name", CASES)
def test_logprobs_are_as_near_the_twins_as_rounding_activations_allows(root, name, caplog):
    twin = root / f"{name}-twin"
    expected = reference_logprobs(twin, TOKENS)

    def error(logprobs):
        """The median over tokens, since any rounding tips a few to another expert."""
        return (logprobs - expected[-len(logprobs) :]).abs().mean(1).median()

    allowed = 1.25 * error(logprobs_with_rounded_activations(twin))
    assert allowed < 0.1
    for backend in ("cpu", "portable"):
        runner = load(backend, root / name)
        assert error(logits_of(runner, TOKENS, chunk_size=77).log_softmax(1)) < allowed
        assert error(logits_after_reuse(runner, TOKENS, 130).log_softmax(1)) < allowed
    assert "self-check" not in caplog.text


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
def test_batch_chunks_and_threads_change_no_bit(root, instruction_set, monkeypatch, caplog):
    monkeypatch.setenv(INSTRUCTION_SET_VARIABLE, instruction_set)
    folder, prompts = root / "msmodelslim-deepseek", [TOKENS, random_tokens(40, seed=1)]
    alone = load("cpu", folder)
    expected = [logits_of(alone, prompt) for prompt in prompts]
    assert_any_batching_gives(load("cpu", folder, num_threads=3), prompts, expected, seed=0)
    assert "self-check" not in caplog.text


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_bias_that_smoothing_put_on_a_norm_is_applied(tmp_path, backend):
    folder = write_llama(tmp_path, attention_bias=True, dtype=torch.float32)
    expected = logits_of(load(backend, folder, kv_cache_dtype="float32"), TOKENS[:20])
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    shift = tensors["model.layers.0.input_layernorm.bias"] = torch.linspace(-1, 1, 96)
    for module in (f"model.layers.0.self_attn.{letter}_proj" for letter in "qkv"):
        tensors[f"{module}.bias"] -= tensors[f"{module}.weight"] @ shift
    save_file(tensors, folder / "model.safetensors")
    actual = logits_of(load(backend, folder, kv_cache_dtype="float32"), TOKENS[:20])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def rewrite(folder, change):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def test_of_a_norms_two_copies_int8_layers_get_the_smoothed_one(tmp_path):
    folder = write_msmodelslim(write_llama(tmp_path / "float"), tmp_path / "int8")
    norms = "model.layers.0.input_layernorm", "model.layers.1.post_attention_layernorm"
    rewrite(folder, lambda x: x.update({f"{n}.bias": torch.linspace(-1, 1, 96) for n in norms}))
    expected = logits_of(load("portable", folder), TOKENS[:20])

    def keep_both(tensors):
        for norm in norms:
            for part in ("weight", "bias"):
                tensors[f"{norm}.module.{part}"] = tensors.pop(f"{norm}.{part}")
            tensors[f"{norm}.weight"] = torch.full((96,), 3.0)
        tensors["model.norm.module.weight"] = torch.full((96,), 3.0)  # the output layer is float

    rewrite(folder, keep_both)
    assert torch.equal(logits_of(load("portable", folder), TOKENS[:20]), expected)

    in_floats = {"model.layers.1.mlp.up_proj.weight": torch.ones(200, 96).bfloat16()}
    rewrite(folder, lambda tensors: tensors.update(in_floats))
    with pytest.raises(StartupError, match="post_attention_layernorm has a smoothed copy"):
        load("portable", folder)


def test_a_description_that_is_named_after_its_scheme_is_found(tmp_path):
    folder = write_msmodelslim(write_llama(tmp_path / "float"), tmp_path / "int8")
    expected = logits_of(load("portable", folder), TOKENS[:20])
    (folder / "quant_model_description.json").rename(folder / "quant_model_description_w8a8.json")
    assert torch.equal(logits_of(load("portable", folder), TOKENS[:20]), expected)


def test_a_scheme_under_its_older_key_is_found(root, tmp_path):
    folder = shutil.copytree(root / "compressed-qwen2", tmp_path / "older")
    expected, path = logits_of(load("portable", folder), TOKENS[:20]), folder / "config.json"
    path.write_text(path.read_text().replace('"quantization_config"', '"compression_config"'))
    assert torch.equal(logits_of(load("portable", folder), TOKENS[:20]), expected)


@pytest.mark.parametrize(
    "labels", [{"lm_head.weight": "W4A8_DYNAMIC"}, {"kv_cache_type": "C8"}, {"fa_quant_type": "FA"}]
)
def test_other_msmodelslim_schemes_are_refused_by_name(tmp_path, labels):
    (write_llama(tmp_path) / "quant_model_description.json").write_text(json.dumps(labels))
    with pytest.raises(StartupError, match=f"msmodelslim's {next(iter(labels.values()))}"):
        load("portable", tmp_path)


def test_an_offset_on_the_weights_is_not_ignored(tmp_path):
    folder = write_msmodelslim(write_llama(tmp_path / "float"), tmp_path / "int8")
    rewrite(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight_offset"][3].fill_(2))
    with pytest.raises(StartupError, match=r"up_proj\.weight_offset is not zero"):
        load("portable", folder)
