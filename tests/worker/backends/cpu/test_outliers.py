"""The default arithmetic of a 16-bit model with outliers, against transformers' bfloat16."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.checkpoints import write_qwen2
from tests.worker.backends.stepping import load, logits_of, random_tokens

TOKENS = random_tokens(150)
LAYER, CHANNELS = "model.layers.0.", [3, 40]


def none(weights):
    pass


def massive_activations(weights):
    """A few tokens carry values beyond float16's range through the residual, as in Gemma."""
    for token in TOKENS[::20]:
        weights["model.embed_tokens.weight"][token, CHANNELS] = 2e5


def massive_neuron(weights):
    weights[LAYER + "mlp.up_proj.weight"][5] *= 1e5
    weights[LAYER + "mlp.down_proj.weight"][:, 5] /= 1e5


def loud_norm_gains(weights):
    weights[LAYER + "input_layernorm.weight"][CHANNELS] *= 500
    for part in "qkv":
        weights[f"{LAYER}self_attn.{part}_proj.weight"][:, CHANNELS] /= 500


def large_key_biases(weights):
    """As in Qwen2's first layer."""
    weights[LAYER + "self_attn.k_proj.bias"][15::16] = 200


def loud_value_channels(weights):
    weights[LAYER + "self_attn.v_proj.weight"][3] *= 100


@pytest.mark.parametrize(
    "inject",
    [
        none,
        massive_activations,
        massive_neuron,
        loud_norm_gains,
        large_key_biases,
        loud_value_channels,
    ],
)
def test_logprobs_are_closer_to_float32_than_those_of_bfloat16(tmp_path, instruction_set, inject):
    file = write_qwen2(tmp_path, tie_word_embeddings=False) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    inject(weights)
    save_file(weights, file)

    @torch.no_grad()
    def reference(dtype):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
        return model(torch.tensor([TOKENS])).logits[0].float()

    expected, top = reference(torch.float32).log_softmax(1).topk(5)

    def error(logits):
        return (logits.log_softmax(1).gather(1, top) - expected).abs().max()

    assert error(logits_of(load("cpu", tmp_path), TOKENS)) < error(reference(torch.bfloat16)) / 2
