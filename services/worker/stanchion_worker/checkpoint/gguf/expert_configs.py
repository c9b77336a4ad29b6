"""The settings of the families that have, or may have, experts and attention in every layer."""

from gguf import ExpertGatingFuncType

from stanchion_worker.checkpoint.gguf.dense_configs import (
    Config,
    layer_types,
    shared_settings,
    usual_settings,
)
from stanchion_worker.checkpoint.gguf.hyperparameters import Hyperparameters
from stanchion_worker.checkpoint.gguf.rope_settings import rope_parameters

# Early files do not state DeepSeek's groups. By the numbers of layers and experts of V2 and V3: the
# groups, and how many of them are chosen.
_UNSTATED_GROUPS = {(60, 160): (8, 3), (61, 256): (8, 4)}
_MAVERICK_EXPERTS = 128  # only they tell the Llama 4 that has no norm on its queries and keys


def routing(model: Hyperparameters, scoring: str) -> Config:
    """`scoring` is the function that the family routes by."""
    expected = ExpertGatingFuncType[scoring.upper()].value
    if model.count("expert_gating_func", 0) not in (0, expected):
        model.refuse(f"has an expert_gating_func other than {scoring}")
    return {
        "num_experts": model.size("expert_count"),
        "num_experts_per_tok": model.size("expert_used_count"),
        "moe_intermediate_size": model.count("expert_feed_forward_length", 0)
        or model.size("feed_forward_length"),
    }


def grouped_routing(model: Hyperparameters, scoring: str) -> Config:
    config = routing(model, scoring)
    groups, chosen = _UNSTATED_GROUPS.get((model.num_layers, config["num_experts"]), (1, 1))
    return config | {
        "n_group": model.count("expert_group_count", groups) or 1,
        "topk_group": model.count("expert_group_used_count", chosen) or 1,
        "norm_topk_prob": model.flag("expert_weights_norm", False),
        "routed_scaling_factor": model.number("expert_weights_scale", 0) or 1.0,
    }


def llama(model: Hyperparameters) -> Config:
    if model.count("expert_count", 0):
        return usual_settings(model, "MixtralForCausalLM", "mixtral") | routing(model, "softmax")
    return usual_settings(model, "LlamaForCausalLM", "llama")


def qwen3_moe(model: Hyperparameters) -> Config:
    config = usual_settings(model, "Qwen3MoeForCausalLM", "qwen3_moe") | routing(model, "softmax")
    dense = [index for index, has in enumerate(model.layers_with("ffn_up.weight")) if has]
    return config | {"norm_topk_prob": True, "mlp_only_layers": dense}


def gpt_oss(model: Hyperparameters) -> Config:
    config = usual_settings(model, "GptOssForCausalLM", "gpt_oss") | routing(model, "softmax")
    window = model.size("attention.sliding_window")
    return config | {"sliding_window": window, "layer_types": layer_types(model, 2)}


def minimax_m2(model: Hyperparameters) -> Config:
    return usual_settings(model, "MiniMaxM2ForCausalLM", "minimax_m2") | routing(model, "sigmoid")


def llama4(model: Hyperparameters) -> Config:
    config, count = _llama4(model), model.count("expert_count", 0)
    config["use_qk_norm"] = count != _MAVERICK_EXPERTS
    if model.get("attention.sliding_window") == 0:  # MobileLLM
        config |= {"attention_chunk_size": None, "no_rope_layers": _rope_layers(model, 0)}
    if not count:
        return config
    has_experts = model.layers_with("ffn_gate_inp.weight")
    return config | {
        "num_experts": count,
        "num_local_experts": count,
        "num_experts_per_tok": model.size("expert_used_count"),
        "intermediate_size": model.size("expert_feed_forward_length"),
        "moe_layers": [index for index, has in enumerate(has_experts) if has],
    }


def smollm3(model: Hyperparameters) -> Config:
    """It is Llama 4 without experts, chunks, temperatures or norms on heads."""
    plain = {"attention_chunk_size": None, "attn_temperature_tuning": False, "use_qk_norm": False}
    return _llama4(model) | plain


def glm4_moe(model: Hyperparameters) -> Config:
    config = usual_settings(model, "Glm4MoeForCausalLM", "glm4_moe")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    has_norms = model.has(r"attn_q_norm\.weight")
    return config | _deepseek_experts(model, "sigmoid") | {"use_qk_norm": has_norms}


def deepseek2(model: Hyperparameters) -> Config:
    # Some files state no function. Only models that route by a sigmoid have the bias.
    scoring = "sigmoid" if model.has(r"exp_probs_b\.bias") else "softmax"
    if scoring == "sigmoid" or model.flag("expert_weights_norm", False):
        return _deepseek(model, "DeepseekV3ForCausalLM", "deepseek_v3", scoring)
    config = _deepseek(model, "DeepseekV2ForCausalLM", "deepseek_v2", scoring)
    is_grouped = config.get("n_group", 1) > 1
    return config | {"topk_method": "group_limited_greedy" if is_grouped else "greedy"}


def deepseek32(model: Hyperparameters) -> Config:
    is_dense = model.layers_with("ffn_up.weight")
    return _deepseek(model, "DeepseekV32ForCausalLM", "deepseek_v32", "sigmoid") | {
        "index_n_heads": model.size("attention.indexer.head_count"),
        "index_head_dim": model.size("attention.indexer.key_length"),
        "index_topk": model.size("attention.indexer.top_k"),
        "mlp_layer_types": ["dense" if each else "sparse" for each in is_dense],
    }


def _llama4(model: Hyperparameters) -> Config:
    config = usual_settings(model, "Llama4ForCausalLM", "llama4_text")
    return config | {
        "intermediate_size_mlp": config["intermediate_size"],
        "no_rope_layers": _rope_layers(model, 4),
        "moe_layers": [],
    }


def _rope_layers(model: Hyperparameters, period: int) -> list[int]:
    """Unless the file lists them, the last of each `period` layers has no rope."""
    if model.get("attention.rope_pattern") is not None:
        return list(map(int, model.by_layer("attention.rope_pattern")))
    return [int(not period or (index + 1) % period > 0) for index in range(model.num_layers)]


def _deepseek(model: Hyperparameters, architecture: str, model_type: str, scoring: str) -> Config:
    # Files that keep `attn_kv_b` whole give the heads' sizes under the usual keys.
    key, value = (
        model.count(f"attention.{part}_length_mla", 0) or model.size(f"attention.{part}_length")
        for part in ("key", "value")
    )
    rotated = model.size("rope.dimension_count")
    config = shared_settings(model, architecture, model_type) | _deepseek_experts(model, scoring)
    return config | {
        "intermediate_size": model.size("feed_forward_length"),
        "q_lora_rank": model.count("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": model.size("attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": value,
        "rope_parameters": rope_parameters(model, rotated),
    }


def _deepseek_experts(model: Hyperparameters, scoring: str) -> Config:
    if not model.count("expert_count", 0):
        return {"n_routed_experts": 0}
    return grouped_routing(model, scoring) | {
        "scoring_func": scoring,
        "n_shared_experts": model.count("expert_shared_count", 0),
        "first_k_dense_replace": model.count("leading_dense_block_count", 0),
    }
