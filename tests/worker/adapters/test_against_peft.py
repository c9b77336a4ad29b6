"""Adapters that peft has written give peft's logprobs."""

import shutil
from pathlib import Path

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

from tests.adapters import write_adapter
from tests.architectures import reference_logprobs, with_tensors, write_model
from tests.checkpoints import smollm2_folder, write_llama, write_qwen2
from tests.worker.adapters.adapted import POOL, TOKENS, Adapted, write_with_peft
from tests.worker.backends.stepping import FLOAT32, load, logits_of
from tests.worker.models import test_fallback
from tests.worker.models.proof import TOLERANCE, stand_in_for
from tests.worker.ranks.every_family import WRITERS, slow_but
from tests.worker.ranks.threaded_group import ThreadedGroup
from tests.worker.weights.gguf_fixtures.archives import GgufFile, converted
from tests.worker.weights.gguf_fixtures.convert_families import CASES, write_original

EXACT = POOL | FLOAT32 | {"max_loras": 2, "max_lora_rank": 24}
TEXT = (
    "The keeper climbed the stairs at dusk, as he had for thirty years, and lit the lamp. Far out, "
    "a ship that had lost its way in the fog turned slowly towards the harbour."
)


def errors(runner, expected, tokens=TOKENS):
    return (logits_of(runner, tokens, chunk_size=30).log_softmax(1) - expected).abs().amax(1)


def assert_matches(runner, adapter, expected):
    assert errors(Adapted(runner, adapter, slot=2), expected).max() < TOLERANCE
    assert errors(runner, expected).max() > 100 * TOLERANCE  # without it


@pytest.mark.parametrize("name", slow_but(WRITERS, "qwen2", "deepseek_v3", "qwen3-next"))
def test_every_linear_layer_and_table_of_a_family_is_adapted(tmp_path, name):
    model, adapter = WRITERS[name](tmp_path / "model"), tmp_path / "adapter"
    expected = write_with_peft(model, adapter)
    assert_matches(load("cpu", model, **EXACT), adapter, expected)
    assert_matches(load("portable", model, **EXACT), adapter, expected)
    assert_matches(ThreadedGroup("cpu", model, 2, **EXACT), adapter, expected)


@pytest.mark.parametrize("name", slow_but(test_fallback.MODELS, "gpt2"))
def test_a_model_that_runs_by_its_code_in_transformers_is_adapted(tmp_path, name):
    model, adapter = tmp_path / "model", tmp_path / "adapter"
    write_model(model, name, **test_fallback.MODELS[name])
    expected = write_with_peft(model, adapter, routes=False)
    for backend in ("cpu", "portable"):
        assert_matches(load(backend, model, **EXACT), adapter, expected)


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "r": 17},
        {
            "rank_pattern": {"q_proj": 24, r"layers\.1\.mlp\..*": 1, "proj": 3},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 40, "down_proj": 2.5},
            "use_rslora": True,
        },
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["norm", "lm_head"], "bias": "all"},
    ],
    ids=["rslora", "patterns", "some layers", "tied updates", "untrained copies"],
)
def test_peft_s_settings_are_honoured(tmp_path, config):
    model, adapter = write_qwen2(tmp_path / "model"), tmp_path / "adapter"
    expected = write_with_peft(model, adapter, **config)
    assert_matches(load("cpu", model, **EXACT), adapter, expected)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear"},  # which peft turns into the two stacks and the router
        {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]},
        {
            "target_modules": [],
            "target_parameters": ["gate_up_proj"],
            "alpha_pattern": {"gate_up_proj": 30},
        },
    ],
    ids=["all", "outward", "inward"],
)
def test_experts_are_adapted_as_peft_targets_them_also_where_ranks_have_whole_ones(
    tmp_path, config
):
    model, adapter = write_model(tmp_path / "model", "qwen3_moe"), tmp_path / "adapter"
    expected = write_with_peft(model, adapter, **{"target_parameters": None} | config)
    group = ThreadedGroup("cpu", model, 2, has_whole_experts=True, **EXACT)
    assert_matches(group, adapter, expected)


@pytest.mark.parametrize("name", slow_but(["qwen3_moe", "mixtral"], "mixtral"))
def test_experts_that_were_modules_of_their_own_in_training_are_adapted(tmp_path, name):
    """As in transformers 4. The reference is the model with the updates merged into its weights."""
    model = WRITERS[name](tmp_path / "model")
    adapter = write_adapter(model, tmp_path / "adapter", modules=r".*(experts\.[0-2]\..*|\.gate)")
    factors = load_file(adapter / "adapter_model.safetensors")

    def merged(tensors):
        for name in tensors:
            module = "base_model.model." + name.removesuffix(".weight")
            if (down := factors.get(f"{module}.lora_A.weight")) is not None:
                tensors[name] = tensors[name] + 2 * factors[f"{module}.lora_B.weight"] @ down
        return tensors

    twin = with_tensors(shutil.copytree(model, tmp_path / "twin"), merged)
    assert_matches(load("cpu", model, **EXACT), adapter, reference_logprobs(twin, TOKENS))


@pytest.mark.parametrize(
    "name", slow_but(["llama", "mixtral", "qwen3.5", "qwen3.5-moe-fused", "gemma3"], "mixtral")
)
def test_a_gguf_file_takes_the_adapter_of_its_original(tmp_path, name):
    """Also where the parts of one product, or a gate and its `up`, are quantised differently."""
    with torch.no_grad():
        original = write_original(tmp_path / "original", *CASES[name][:2])
    expected = write_with_peft(original, adapter := tmp_path / "adapter")
    file = GgufFile.read(converted(name, tmp_path))
    assert_matches(load("cpu", file.folder(tmp_path / "floats"), **EXACT), adapter, expected)

    mixed = file.quantised(Type.Q8_0, Type.Q5_0).folder(tmp_path / "mixed")
    reference = Adapted(load("portable", mixed, **EXACT), adapter)
    assert_matches(
        load("cpu", mixed, **EXACT), adapter, logits_of(reference, TOKENS).log_softmax(1)
    )


def test_stages_of_several_ranks_share_an_adapter(tmp_path):
    model, adapter = write_llama(tmp_path / "model"), tmp_path / "adapter"
    expected = write_with_peft(model, adapter)
    assert_matches(ThreadedGroup("cpu", model, 4, num_stages=2, **EXACT), adapter, expected)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.slow), "npu"])
def test_an_accelerator_comes_close_in_float16(tmp_path, device):
    model, adapter = write_llama(tmp_path / "model"), tmp_path / "adapter"
    expected = write_with_peft(model, adapter)
    options = {"dtype": "float16", "max_step_tokens": 32, "enforce_eager": True, "max_loras": 2}
    with stand_in_for(device) as load_on_device:
        runner = load_on_device(model, **POOL | options)
        assert errors(Adapted(runner, adapter), expected).max() < 0.05


@pytest.mark.parametrize(
    ("options", "limit"), [({}, 0.03), pytest.param(FLOAT32, TOLERANCE, marks=pytest.mark.slow)]
)
def test_smollm2_gives_peft_s_logprobs(tmp_path, options, limit):
    assert_real_model_matches(smollm2_folder(), tmp_path, options, limit)


@pytest.mark.slow
def test_gpt2_gives_peft_s_logprobs(tmp_path):
    files = ["*.json", "model.safetensors"]
    model = Path(snapshot_download("openai-community/gpt2", allow_patterns=files))
    assert_real_model_matches(model, tmp_path, FLOAT32, TOLERANCE)


def assert_real_model_matches(model, adapter, options, limit):
    """In the five likeliest tokens of each position."""
    tokens = Tokenizer.from_file(str(model / "tokenizer.json")).encode(TEXT).ids
    config = {"target_modules": "all-linear", "r": 16, "lora_alpha": 32}
    expected, likeliest = write_with_peft(model, adapter, tokens, **config).topk(5)
    runner = load("cpu", model, max_loras=1, **POOL | options)
    adapted, plain = (
        logits_of(each, tokens).log_softmax(1).gather(1, likeliest)
        for each in (Adapted(runner, adapter), runner)
    )
    torch.testing.assert_close(adapted, expected, atol=limit, rtol=0)
    assert (plain - expected).abs().max() > 0.5
