"""Gemma, Mistral 3, Phi and Qwen3-VL at their real dimensions, on the meta device."""

import re

import pytest
import torch

from stanchion_worker.checkpoint.text_part import is_of_tower
from stanchion_worker.shard import Shard
from tests.worker.ranks.meta_checkpoint import load_on_meta, meta_model, saved_tensors


def sizes(*values):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip((*names, "num_key_value_heads", "head_dim"), values, strict=False))


def with_tower(model_type, text_type, **text):
    return {"model_type": model_type, "text_config": {"model_type": text_type} | text}


_GEMMA4_LARGE = {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
_MISTRAL = {"vocab_size": 131_072, "max_position_embeddings": 131_072}
_QWEN = {
    "vocab_size": 151_936,
    "max_position_embeddings": 262_144,
    "rope_theta": 5_000_000,
    "rope_scaling": {
        "rope_type": "default",
        "mrope_interleaved": True,
        "mrope_section": [24, 20, 20],
    },
}
# config.json, written for the transformers of its day; billions of weights for text; their prefix.
MODELS = {
    "gemma-2-9b": ({"model_type": "gemma2"} | sizes(3584, 14_336, 42, 16, 8), 9.2, "model."),
    "gemma-3-1b": (
        {"model_type": "gemma3_text", "vocab_size": 262_144, "sliding_window": 512}
        | {"sliding_window_pattern": 6, "rope_local_base_freq": 10_000, "rope_theta": 1_000_000}
        | sizes(1152, 6912, 26, 4, 1),
        1.0,
        "model.",
    ),
    "gemma-3-4b": (
        with_tower(
            *("gemma3", "gemma3_text"),
            **sizes(2560, 10_240, 34),
            sliding_window=1024,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
        ),
        3.9,
        "language_model.model.",
    ),
    "gemma-4-E2B": (
        with_tower(
            *("gemma4", "gemma4_text"),
            **sizes(1536, 6144, 35, 8, 1),
            layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
            num_kv_shared_layers=20,
            use_double_wide_mlp=True,
        ),
        4.6,
        "model.language_model.",
    ),
    "gemma-4-26B-A4B": (
        with_tower(
            *("gemma4", "gemma4_text"),
            **sizes(2816, 2112, 30, 16, 8) | _GEMMA4_LARGE,
            num_global_key_value_heads=2,
            enable_moe_block=True,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
        ),
        25.2,
        "model.language_model.",
    ),
    "gemma-4-31B": (
        with_tower(
            *("gemma4", "gemma4_text"),
            **sizes(5376, 21_504, 60, 32, 16) | _GEMMA4_LARGE,
            num_global_key_value_heads=4,
        ),
        30.7,
        "model.language_model.",
    ),
    "Mistral-Small-3.1": (
        with_tower(
            *("mistral3", "mistral"),
            **sizes(5120, 32_768, 40, 32, 8, 128) | _MISTRAL,
            rope_theta=1e9,
            sliding_window=None,
        )
        | {"tie_word_embeddings": False},
        23.6,
        "language_model.model.",
    ),
    "Ministral-3-3B": (
        with_tower(
            *("mistral3", "ministral3"),
            **sizes(3072, 9216, 26, 32, 8, 128) | _MISTRAL,
            tie_word_embeddings=True,
        ),
        3.4,
        "language_model.model.",
    ),
    "Phi-4-mini": (
        {"model_type": "phi3", "vocab_size": 200_064, "max_position_embeddings": 131_072}
        | {"partial_rotary_factor": 0.75, "sliding_window": 262_144, "tie_word_embeddings": True}
        | {"rope_scaling": {"type": "longrope", "short_factor": [1] * 48, "long_factor": [2] * 48}}
        | sizes(3072, 8192, 32, 24, 8),
        3.8,
        "model.",
    ),
    "phi-4": (
        {"model_type": "phi3", "vocab_size": 100_352, "max_position_embeddings": 16_384}
        | {"original_max_position_embeddings": 16_384, "rope_theta": 250_000}
        | sizes(5120, 17_920, 40, 40, 10),
        14.7,
        "model.",
    ),
    "Qwen3-VL-8B": (
        with_tower("qwen3_vl", "qwen3_vl_text", **sizes(4096, 12_288, 36, 32, 8, 128) | _QWEN),
        8.2,
        "model.language_model.",
    ),
    "Qwen3-VL-30B-A3B": (
        with_tower(
            *("qwen3_vl_moe", "qwen3_vl_moe_text"),
            **sizes(2048, 6144, 48, 32, 4, 128) | _QWEN,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
        )
        | {"tie_word_embeddings": False},
        30.5,
        "model.language_model.",
    ),
}


def published_tensors(model, prefix):
    """Under the prefix that transformers' conversion map takes off when it loads them."""
    head = "language_model.lm_head." if prefix == "language_model.model." else "lm_head."
    tensors = {}
    for name, (shape, dtype) in saved_tensors(model).items():
        name = re.sub(r"^(model\.)?language_model\.(?!lm_head)(model\.)?", prefix, name)
        tensors[re.sub(r"^(language_model\.)?lm_head\.", head, name)] = shape, dtype
    return tensors


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_tensor_for_text_is_read_and_none_of_a_tower(tmp_path, name):
    config, billions, prefix = MODELS[name]
    tensors = published_tensors(meta_model(tmp_path, config), prefix)
    towers = {key for key in tensors if not key.startswith(prefix) and "lm_head" not in key}
    assert towers == set(filter(is_of_tower, tensors))
    num_weights = sum(torch.Size(tensors[key][0]).numel() for key in tensors.keys() - towers)
    assert round(num_weights / 1e9, 1) == billions

    whole, quarter = (load_on_meta(tmp_path, tensors, x) for x in (Shard(), Shard(3, 4)))
    assert whole.unread == quarter.unread == towers
    assert whole.spec.weight_dtype == torch.bfloat16
    assert sum(whole.spec.num_weights.values()) == pytest.approx(num_weights, rel=0.01)
    assert quarter.num_values < 0.35 * num_weights
