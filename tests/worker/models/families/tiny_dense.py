"""Tiny checkpoints of Gemma, Mistral 3, Phi and Qwen3-VL. Windows are shorter than the prompts."""

from tests.architectures import UNSET, write_model

LOCAL, GLOBAL = "sliding_attention", "full_attention"
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_SIGLIP = _TOWER | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2} | {
    "out_hidden_size": 96,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
_MROPE = {"rope_type": "default", "mrope_section": [6, 5, 5], "mrope_interleaved": True}
_GEMMA = {"sliding_window": 20, "query_pre_attn_scalar": 50}
_GEMMA3 = _GEMMA | {
    "layer_types": [LOCAL, GLOBAL, LOCAL],
    "rope_parameters": {
        LOCAL: {"rope_type": "default", "rope_theta": 300.0},
        GLOBAL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 50_000.0},
    },
}
_GEMMA4 = {
    "sliding_window": 20,
    "layer_types": [LOCAL, LOCAL, GLOBAL],
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 6,
    "layer_types": [LOCAL, GLOBAL] * 3,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 515,
}
_MINISTRAL = {
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 64.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    }
}
_PIXTRAL = {"model_type": "mistral3", "image_token_index": 514} | {
    "vision_config": _SIGLIP | {"model_type": "pixtral"}
}
_PHI = {"head_dim": UNSET, "hidden_size": 128}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 10 for pair in range(12)],
    "long_factor": [1.0 + pair for pair in range(12)],
}
MODELS = {
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-tower": (
        "gemma3_text",
        _GEMMA3
        | {"wrapper": {"model_type": "gemma3", "mm_tokens_per_image": 4, "vision_config": _SIGLIP}},
    ),
    "gemma4-small": ("gemma4_text", _GEMMA4_SMALL),
    "gemma4-keys-as-values-tower": (
        "gemma4_text",
        _GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
        | {"use_bidirectional_attention": "vision", "pad_token_id": 0}
        | {"wrapper": {"model_type": "gemma4", "vision_config": _TOWER}},
    ),
    "gemma4-experts": (
        "gemma4_text",
        _GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 40},
    ),
    "ministral3": ("ministral3", _MINISTRAL),
    "ministral3-tower": (
        "ministral3",
        _MINISTRAL | {"tie_word_embeddings": True, "wrapper": _PIXTRAL},
    ),
    "mistral-small-tower": ("mistral", {"sliding_window": None, "wrapper": _PIXTRAL}),
    "phi3-window": ("phi3", _PHI | {"sliding_window": 20}),
    "phi4-long-rope": (
        "phi3",
        _PHI | {"original_max_position_embeddings": 64, "rope_parameters": LONG_ROPE},
    ),
    "qwen3-vl": (
        "qwen3_vl_text",
        {"rope_parameters": _MROPE}
        | {"wrapper": {"model_type": "qwen3_vl", "vision_config": _QWEN_TOWER}},
    ),
    "qwen3-vl-moe": (
        "qwen3_vl_moe_text",
        {"rope_parameters": _MROPE, "tie_word_embeddings": False}
        | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
        | {"wrapper": {"model_type": "qwen3_vl_moe", "vision_config": _QWEN_TOWER}},
    ),
}


def write(folder, name):
    model_type, sizes = MODELS[name]
    return write_model(folder, model_type, **sizes)
