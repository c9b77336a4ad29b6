"""A tiny model of each recurrent hybrid, and of each variant that is computed another way."""

from pathlib import Path
from typing import Any

from tests.architectures import UNSET, YARN, write_model

_LINEAR, _FULL = "linear_attention", "full_attention"
_QWEN = {
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_QWEN_MOE = _QWEN | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 56,
}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
_MROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_NARROW_HEADS = {"head_dim": UNSET, "num_attention_heads": 6}
_GRANITE = _NARROW_HEADS | {
    "layer_types": [_LINEAR, _FULL, _LINEAR],
    "intermediate_size": 40,
    "shared_intermediate_size": 56,
    "num_experts_per_tok": 3,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "position_embedding_type": "nope",
    "embedding_multiplier": 12,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_NEMOTRON = {
    "num_hidden_layers": UNSET,
    "mamba_num_heads": 8,
    "mamba_head_dim": 20,
    "n_groups": 4,
    "ssm_state_size": 16,
    "chunk_size": 32,
}
_NEMOTRON_MOE = _NEMOTRON | {
    "hybrid_override_pattern": "ME*EM",
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 56,
    "routed_scaling_factor": 2.5,
}
_LFM2 = _NARROW_HEADS | {"layer_types": ["conv", _FULL, "conv"]}
_LFM2_MOE = _LFM2 | {
    "num_dense_layers": 1,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
}


def _with_tower(model_type: str) -> dict[str, Any]:
    wrapper = {"model_type": model_type, "vision_config": _TOWER | {"out_hidden_size": 96}}
    return {"wrapper": wrapper, "rope_parameters": _MROPE}


FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5": ("qwen3_5_text", _QWEN),
    "qwen3-next": ("qwen3_next", _QWEN_MOE),
    "granite": ("granitemoehybrid", _GRANITE),
    "nemotron": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*M-"}),
    "lfm2": ("lfm2", _LFM2 | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.25}),
}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5-tower-tied": (
        "qwen3_5_text",
        _QWEN | _with_tower("qwen3_5") | {"tie_word_embeddings": True},
    ),
    "qwen3.5-yarn-biases": (
        "qwen3_5_text",
        _QWEN | {"rope_parameters": _MROPE | YARN, "attention_bias": True},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", _QWEN_MOE | {"intermediate_size": UNSET}),
    "qwen3.5-moe-tower": (
        "qwen3_5_moe_text",
        _QWEN_MOE | _with_tower("qwen3_5_moe") | {"intermediate_size": UNSET},
    ),
    "qwen3-next-one-key-head": (
        "qwen3_next",
        _QWEN_MOE | {"linear_num_key_heads": 1, "norm_topk_prob": False, "mlp_only_layers": [1]},
    ),
    "granite-dense-rope-biases": (
        "granitemoehybrid",
        _GRANITE
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
        | {"mamba_n_groups": 2, "mamba_proj_bias": True, "attention_bias": True}
        | {"mamba_conv_bias": False, "time_step_limit": (0.2, 1.0)},
    ),
    "granite-only-attention": (
        "granitemoehybrid",
        _GRANITE
        | {"layer_types": [_FULL] * 3, "num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "nemotron-moe": ("nemotron_h", _NEMOTRON_MOE),
    "nemotron-latent-biases": (
        "nemotron_h",
        _NEMOTRON_MOE
        | {"moe_latent_size": 48, "n_group": 2, "norm_topk_prob": False}
        | {"mlp_bias": True, "use_bias": True, "time_step_limit": (0.2, 1.0)},
    ),
    "lfm2-moe": ("lfm2_moe", _LFM2_MOE | {"routed_scaling_factor": 1.5}),
    "lfm2-moe-biases": (
        "lfm2_moe",
        _LFM2_MOE
        | {"conv_bias": True, "conv_L_cache": 5, "tie_word_embeddings": False}
        | {"use_expert_bias": False, "norm_topk_prob": False},
    ),
}


def write_hybrid(folder: Path, name: str, **overrides: Any) -> Path:
    """Takes the options of `write_model`."""
    model_type, fields = (FAMILIES | VARIANTS)[name]
    return write_model(folder, model_type, **fields | overrides)
