"""A model that cannot be served as it is gets one line that says why."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from stanchion_shared.errors import StartupError
from tests.architectures import write_model
from tests.checkpoints import write_llama
from tests.worker.backends.stepping import load

TENSOR = "model.layers.1.mlp.up_proj.weight"


def assert_refused(folder, complaint):
    with pytest.raises(StartupError, match=complaint) as refusal:
        load("portable", folder)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"architectures": ["Novel"], "model_type": "novel"}, "cannot be served.*`novel`"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "rope type 'dynamic'"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        (
            {"architectures": ["MistralForCausalLM"], "layer_types": ["full_attention"]},
            "lacks layer 1",
        ),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 4}, "6 heads of size 32 over 4"),
        ({"hidden_size": 0}, "hidden_size"),
        ({"intermediate_size": 208}, r"\[200, 96\] where config.json implies \[208, 96\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
    ],
)
def test_unsupported_or_mismatched_config(tmp_path, changes, complaint):
    path = write_llama(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_refused(tmp_path, complaint)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"n_group": 5}, "4 of 12 experts from 2 of 5"),
    ],
)
def test_experts_that_would_be_computed_wrongly(tmp_path, changes, complaint):
    assert_refused(write_model(tmp_path, "deepseek_v3", **changes), complaint)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "model-00002-of-00002.safetensors"]
)
def test_a_truncated_or_missing_file_is_named(tmp_path, name):
    path = write_llama(tmp_path, num_shards=2) / name
    path.write_bytes(path.read_bytes()[:-10])
    assert_refused(tmp_path, name)
    path.unlink()
    assert_refused(tmp_path, name)


def test_an_integer_tensor_is_not_misread(tmp_path):
    path = write_llama(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {TENSOR: tensors[TENSOR].to(torch.int8)}, path)
    assert_refused(tmp_path, f"{TENSOR} is stored as I8")
