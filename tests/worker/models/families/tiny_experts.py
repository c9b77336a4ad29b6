"""Tiny checkpoints of the large expert models, in each variant that is computed otherwise."""

from tests.architectures import UNSET, YARN, write_model

NUM_PICKED = 37
_LATENT = {
    "num_key_value_heads": 4,
    "head_dim": UNSET,
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
}
_ROUTED = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 40,
}
_IN_GROUPS = _ROUTED | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_NUMBERED = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
# With few heads, many tokens have a merit of exactly 0, and transformers breaks ties at will.
_INDEXED = (
    _LATENT | _IN_GROUPS | {"index_n_heads": 24, "index_head_dim": 32, "index_topk": NUM_PICKED}
)
_LLAMA4 = {
    "num_hidden_layers": 4,
    "num_local_experts": 4,
    "intermediate_size": 40,
    "intermediate_size_mlp": 72,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 41,
    "floor_scale": 20,
    "attn_scale": 0.5,
}
_SCOUT_ROPE = {
    "rope_type": "llama3",
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 64,
}
_TOWER = {
    "model_type": "llama4",
    "vision_config": {
        "hidden_size": 16,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "vision_output_dim": 16,
        "projector_input_dim": 16,
        "projector_output_dim": 16,
    },
}

VARIANTS = {
    "deepseek-v2": (
        "deepseek_v2",
        _LATENT
        | _IN_GROUPS
        | {
            "topk_method": "group_limited_greedy",
            "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    # Its groups count for nothing.
    "deepseek-v2-lite": ("deepseek_v2", _LATENT | _IN_GROUPS | {"q_lora_rank": None}),
    "deepseek-v3.2": (
        "deepseek_v32",
        _INDEXED | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek-v3.2-rope-gain": (
        "deepseek_v32",
        _INDEXED | {"rope_parameters": YARN, "mlp_layer_types": ["sparse", "dense", "sparse"]},
    ),
    "glm": ("glm4_moe", _ROUTED | {"use_qk_norm": True, "attention_bias": True}),
    "glm-groups-yarn": ("glm4_moe", _IN_GROUPS | {"rope_parameters": YARN}),
    "minimax": ("minimax_m2", _NUMBERED | {"rotary_dim": 16}),
    "mixtral": ("mixtral", _NUMBERED),
    "mixtral-window": ("mixtral", _NUMBERED | {"sliding_window": 41}),
    # As in the real one, an expert's last matrix is square. The limit is low enough to be met.
    "gpt-oss": (
        "gpt_oss",
        _NUMBERED | {"intermediate_size": 96, "sliding_window": 41, "swiglu_limit": 0.7},
    ),
    "llama4-scout": ("llama4_text", _LLAMA4 | {"rope_parameters": _SCOUT_ROPE, "wrapper": _TOWER}),
    "llama4-maverick": (
        "llama4_text",
        _LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False, "num_experts_per_tok": 2},
    ),
    "llama4-unchunked-yarn": (
        "llama4_text",
        _LLAMA4
        | {"attention_chunk_size": None, "attn_temperature_tuning": False, "rope_parameters": YARN},
    ),
}


def write_variant(folder, name, **changes):
    model_type, fields = VARIANTS[name]
    return write_model(folder, model_type, **fields | changes)
