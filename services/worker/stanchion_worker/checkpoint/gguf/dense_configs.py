"""The settings that all families share, and those of the families without experts."""

from typing import Any

from stanchion_worker.checkpoint.gguf.hyperparameters import Hyperparameters
from stanchion_worker.checkpoint.gguf.rope_settings import rope_parameters

Config = dict[str, Any]

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
# Only its depth tells the 27B model of a generation, which scales its queries otherwise.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_STANDING_STILL = 1e29  # a pair with so large a rope factor is not rotated


def shared_settings(model: Hyperparameters, architecture: str, model_type: str) -> Config:
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "hidden_size": model.size("embedding_length"),
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.size("attention.head_count"),
        "max_position_embeddings": model.size("context_length"),
        "rms_norm_eps": model.number(
            "attention.layer_norm_rms_epsilon", model.get("attention.layer_norm_epsilon")
        ),
        "tie_word_embeddings": "output.weight" not in model.header.tensors,
        "attention_bias": model.has(r"attn_(q|k|v|qkv|output)\.bias"),
        "mlp_bias": model.has(r"ffn_(latent_)?(gate|up|down)(_shexp)?\.bias"),
    }


def usual_settings(model: Hyperparameters, architecture: str, model_type: str) -> Config:
    """Of a family with grouped queries, which are the same in all layers."""
    config = shared_settings(model, architecture, model_type)
    return config | {
        # A model with experts in every layer may state only their size.
        "intermediate_size": model.count("feed_forward_length", 0)
        or model.count("expert_feed_forward_length", 0)
        or model.size("feed_forward_length"),
        "num_key_value_heads": model.size("attention.head_count_kv", config["num_attention_heads"]),
        "head_dim": model.head_size,
        "rope_parameters": rope_parameters(model, model.head_size),
    }


def layer_types(model: Hyperparameters, period: int) -> list[str]:
    """The file lists the sliding layers, or says of how many the last is global, or neither."""
    key = "attention.sliding_window_pattern"
    if isinstance(model.get(key), list):
        slides = list(map(bool, model.by_layer(key)))
    else:
        period = model.count(key, period)
        slides = [not period or (i + 1) % period > 0 for i in range(model.num_layers)]
    return [_LOCAL if each else _GLOBAL for each in slides]


def mistral3(model: Hyperparameters) -> Config:
    config = usual_settings(model, "Ministral3ForCausalLM", "ministral3")
    config["rope_parameters"]["llama_4_scaling_beta"] = model.number(
        "attention.temperature_scale", 0
    )
    return config


def qwen2(model: Hyperparameters) -> Config:
    has_output_bias = model.has(r"attn_output\.bias")
    return usual_settings(model, "Qwen2ForCausalLM", "qwen2") | {"attention_bias": has_output_bias}


def qwen3(model: Hyperparameters) -> Config:
    return usual_settings(model, "Qwen3ForCausalLM", "qwen3")


def phi3(model: Hyperparameters) -> Config:
    config = usual_settings(model, "Phi3ForCausalLM", "phi3")
    if config["rope_parameters"]["rope_type"] == "yarn":  # the family would take it for long rope
        model.refuse("has YaRN in a phi3 model")
    length = model.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = model.count("attention.sliding_window", 0) or None
    return config | {"original_max_position_embeddings": length, "sliding_window": window}


def gemma2(model: Hyperparameters) -> Config:
    config = usual_settings(model, "Gemma2ForCausalLM", "gemma2")
    return config | {
        "query_pre_attn_scalar": _query_scalar(model),
        "sliding_window": model.size("attention.sliding_window", 4096),
        "layer_types": layer_types(model, 2),
        "attn_logit_softcapping": model.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": model.number("final_logit_softcapping", 30) or None,
    }


def gemma3(model: Hyperparameters) -> Config:
    config = usual_settings(model, "Gemma3ForCausalLM", "gemma3_text")
    window = model.count("attention.sliding_window", 0)
    return config | {
        "query_pre_attn_scalar": _query_scalar(model),
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": layer_types(model, 6) if window else [_GLOBAL] * model.num_layers,
        "rope_parameters": {_GLOBAL: config["rope_parameters"], _LOCAL: _local_rope(model)},
        "final_logit_softcapping": model.number("final_logit_softcapping", 0) or None,
    }


def gemma4(model: Hyperparameters) -> Config:
    config = shared_settings(model, "Gemma4ForCausalLM", "gemma4_text")
    kinds = layer_types(model, 6)
    has_keys, has_values = (model.layers_with(f"attn_{part}.weight") for part in "kv")
    sizes = {_GLOBAL: model.head_size, _LOCAL: model.size("attention.key_length_swa")}
    kv_heads, widths = map(model.by_layer, ("attention.head_count_kv", "feed_forward_length"))
    if model.size("rope.dimension_count_swa", sizes[_LOCAL]) != sizes[_LOCAL]:
        model.refuse("rotates only a part of its sliding layers' heads")
    config |= {
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_key_value_heads": kv_heads[0],
        "head_dim": sizes[_LOCAL],
        "per_layer_config": {
            str(index): {"head_dim": sizes[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(kinds)
            if kind == _GLOBAL or kv_heads[index] != kv_heads[0]
        },
        "attention_k_eq_v": has_keys != has_values,
        "num_kv_shared_layers": model.count("attention.shared_kv_layers", 0),
        "sliding_window": model.size("attention.sliding_window"),
        "layer_types": kinds,
        "rope_parameters": {_GLOBAL: _proportional_rope(model), _LOCAL: _local_rope(model)},
        "final_logit_softcapping": model.number("final_logit_softcapping", 0) or None,
        "hidden_size_per_layer_input": model.count("embedding_length_per_layer_input", 0),
    }
    if table := model.header.tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    if not model.has(r"ffn_gate_inp\.weight"):
        return config
    return config | {
        "enable_moe_block": True,
        "num_experts": model.size("expert_count"),
        "top_k_experts": model.size("expert_used_count"),
        "moe_intermediate_size": model.size("expert_feed_forward_length"),
    }


def _query_scalar(model: Hyperparameters) -> float:
    if model.num_layers == _GEMMA_27B_LAYERS[model.architecture]:
        return model.size("embedding_length") // model.size("attention.head_count")
    return model.head_size


def _local_rope(model: Hyperparameters) -> Config:
    return {"rope_type": "default", "rope_theta": model.number("rope.freq_base_swa", 10_000)}


def _proportional_rope(model: Hyperparameters) -> Config:
    rope = rope_parameters(model, model.head_size)
    if not (factors := rope.get("long_factor")):
        model.miss("rope_freqs.weight")
    num_rotated = factors.count(1)
    rest_stands_still = all(each >= _STANDING_STILL for each in factors[num_rotated:])
    if "partial_rotary_factor" in rope or not rest_stands_still:
        model.refuse("has a rope other than the proportional one in a gemma4 model")
    return {
        "rope_type": "proportional",
        "rope_theta": rope["rope_theta"],
        "partial_rotary_factor": num_rotated / len(factors),
    }
