"""A model that cannot be served as it is gets one line that says why."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from stanchion_shared.errors import StartupError
from tests.checkpoints import write_llama, write_qwen2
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
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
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


def test_a_window_in_only_some_layers_is_refused_unless_the_context_fits_in_it(tmp_path):
    folder = write_qwen2(tmp_path, use_sliding_window=True, max_window_layers=1)
    assert_refused(folder, "give --max-model-len 32")
    assert load("portable", folder, max_model_len=32).traits.context_length == 32


def test_a_mistral_that_alternates_its_window_is_not_given_it_in_every_layer(tmp_path):
    path = write_llama(tmp_path) / "config.json"
    ministral = {
        "architectures": ["MistralForCausalLM"],
        "sliding_window": 32,
        "layer_types": ["full_attention", "sliding_attention"],
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | ministral))
    assert_refused(tmp_path, "give --max-model-len 32")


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
