"""A tiny checkpoint of every built-in decoder, by name."""

from functools import partial

import pytest

from tests.architectures import write_model
from tests.checkpoints import write_llama, write_qwen2
from tests.worker.models.families import tiny_dense, tiny_experts, tiny_hybrids

WRITERS = {
    "llama": partial(write_llama, attention_bias=True, mlp_bias=True, num_hidden_layers=3),
    "qwen2": partial(write_qwen2, num_hidden_layers=3),
    **{x: partial(write_model, model_type=x) for x in ("mistral", "qwen3", "qwen3_moe")},
    "deepseek_v3": partial(write_model, model_type="deepseek_v3"),
    **{name: partial(tiny_dense.write, name=name) for name in tiny_dense.MODELS},
    **{name: partial(tiny_experts.write_variant, name=name) for name in tiny_experts.VARIANTS},
    **{
        name: partial(tiny_hybrids.write_hybrid, name=name)
        for name in tiny_hybrids.FAMILIES | tiny_hybrids.VARIANTS
    },
}
WITH_EXPERTS = [
    *tiny_experts.VARIANTS,
    *("qwen3_moe", "deepseek_v3", "gemma4-experts", "qwen3-vl-moe", "qwen3-next", "granite"),
    *("qwen3.5-moe", "nemotron-moe", "nemotron-latent-biases", "lfm2-moe"),
]


def slow_but(names, *quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in names]
