"""The recurrent hybrids at their real sizes, with config.json and tensors as published."""

import math
import re

import pytest

from stanchion_worker.shard import Shard
from tests.worker.ranks.meta_checkpoint import load_on_meta, meta_model, saved_tensors

_QWEN = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "max_position_embeddings": 262_144,
    "linear_num_key_heads": 16,
    "hidden_size": 2048,
    "num_key_value_heads": 2,
}
_QWEN35 = _QWEN | {
    "vocab_size": 248_320,
    "attn_output_gate": True,
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_GRANITE = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100_352,
    "num_hidden_layers": 40,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "normalization_function": "rmsnorm",
    "tie_word_embeddings": True,
    "rope_scaling": None,
}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "vocab_size": 131_072,
    "max_position_embeddings": 131_072,
    "head_dim": 128,
    "sliding_window": None,
    "layer_norm_epsilon": 1e-5,
    "mlp_hidden_act": "relu2",
}
_LFM2 = {
    "vocab_size": 65_536,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
}
CONFIGS = {
    "Qwen3.5-2B": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "vision_config": {"depth": 1},
        "text_config": _QWEN35
        | {"num_hidden_layers": 24, "num_attention_heads": 8, "intermediate_size": 6144}
        | {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "vision_config": {"depth": 1},
        "text_config": _QWEN35 | {"num_hidden_layers": 40, "num_attention_heads": 16},
    },
    "Qwen3-Next-80B-A3B": _QWEN
    | {"model_type": "qwen3_next", "vocab_size": 151_936, "num_hidden_layers": 48}
    | {"num_attention_heads": 16, "intermediate_size": 5120}
    | {"partial_rotary_factor": 0.25, "rope_theta": 10_000_000, "rope_scaling": None},
    "granite-4.0-h-small": _GRANITE
    | {"hidden_size": 4096, "num_attention_heads": 32, "position_embedding_type": "nope"}
    | {"num_local_experts": 72, "num_experts_per_tok": 10}
    | {"intermediate_size": 768, "shared_intermediate_size": 1536}
    | {"layer_types": ["attention" if index % 10 == 5 else "mamba" for index in range(40)]},
    "granite-4.0-micro": _GRANITE
    | {"hidden_size": 2560, "num_attention_heads": 40, "position_embedding_type": "rope"}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_d_head": 40}
    | {"intermediate_size": 8192, "shared_intermediate_size": 8192}
    | {"layer_types": ["attention"] * 40},
    "Nemotron-Nano-9B-v2": _NEMOTRON
    | {"hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"}
    | {"hidden_size": 4480, "intermediate_size": 15_680, "num_attention_heads": 40}
    | {"mamba_head_dim": 80, "num_hidden_layers": 56, "time_step_limit": [0.0, math.inf]},
    "Nemotron-3-Nano-30B-A3B": _NEMOTRON
    | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
    | {"hidden_size": 2688, "intermediate_size": 1856, "mamba_num_heads": 64}
    | {"num_attention_heads": 32, "num_key_value_heads": 2, "num_hidden_layers": 52}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "n_shared_experts": 1}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    "LFM2-1.2B": _LFM2
    | {"model_type": "lfm2", "num_hidden_layers": 16, "block_ff_dim": 12_288}
    | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "LFM2-8B-A1B": _LFM2
    | {"model_type": "lfm2_moe", "num_hidden_layers": 24, "intermediate_size": 7168}
    | {
        "layer_types": [
            "full_attention" if index in (2, 6, 10, 14, 18, 21) else "conv" for index in range(24)
        ]
    },
}
# Billions of weights, layers with attention, states, and the name of one published tensor.
FACTS = {
    "Qwen3.5-2B": (1.9, 6, 36, "model.language_model.layers.0.linear_attn.in_proj_qkv.weight"),
    "Qwen3.5-35B-A3B": (34.7, 10, 60, "model.language_model.layers.0.mlp.experts.gate_up_proj"),
    "Qwen3-Next-80B-A3B": (79.7, 12, 72, "model.layers.0.mlp.experts.511.gate_proj.weight"),
    "granite-4.0-h-small": (32.2, 4, 72, "model.layers.0.block_sparse_moe.router.layer.weight"),
    "granite-4.0-micro": (3.4, 40, 0, "model.layers.0.shared_mlp.input_linear.weight"),
    "Nemotron-Nano-9B-v2": (8.9, 4, 54, "backbone.embeddings.weight"),
    "Nemotron-3-Nano-30B-A3B": (31.6, 6, 46, "backbone.layers.1.mixer.experts.0.up_proj.weight"),
    "LFM2-1.2B": (1.2, 6, 10, "model.layers.2.self_attn.q_layernorm.weight"),
    "LFM2-8B-A1B": (8.3, 6, 18, "model.layers.2.feed_forward.experts.0.w3.weight"),
}
NOT_TEXT = re.compile(r"model\.visual\.|mtp\.")


def published_tensors(model):
    """Qwen3.5's experts are published in stacks, as transformers holds them in memory."""
    tensors = saved_tensors(model)
    kind = next(iter(tensors.values()))[1]
    if model.config.model_type == "qwen3_5_moe":
        tensors = {name: (tuple(x.shape), kind) for name, x in model.state_dict().items()}
    return tensors | {"mtp.norm.weight": ((8,), kind)}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_all_of_the_text_model_is_read_and_nothing_else(tmp_path, name):
    billions, num_layers, num_states, example = FACTS[name]
    tensors = published_tensors(meta_model(tmp_path, CONFIGS[name]))
    assert example in tensors

    whole = load_on_meta(tmp_path, tensors)
    assert whole.unread == set(filter(NOT_TEXT.match, tensors))
    assert round(sum(whole.spec.num_weights.values()) / 1e9, 1) == billions
    assert (len(whole.spec.layers), len(whole.spec.states)) == (num_layers, num_states)

    part = load_on_meta(tmp_path, tensors, Shard(3, 4))
    assert len(part.spec.states) == num_states
    assert sum(part.spec.states) == pytest.approx(sum(whole.spec.states) / 4, rel=0.01)
    assert part.num_values < 0.35 * whole.num_values
