"""The settings of the families with recurrent layers. A layer's tensors tell its kind."""

from stanchion_worker.checkpoint.gguf.dense_configs import Config, usual_settings
from stanchion_worker.checkpoint.gguf.expert_configs import grouped_routing, routing
from stanchion_worker.checkpoint.gguf.hyperparameters import Hyperparameters


def qwen35(model: Hyperparameters) -> Config:
    return _delta_nets(model, "Qwen3_5ForCausalLM", "qwen3_5_text")


def qwen35_moe(model: Hyperparameters) -> Config:
    """Qwen3-Next too, whose matrices the converter has mostly given the same form."""
    config = _delta_nets(model, "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text")
    shared = model.size("expert_shared_feed_forward_length")
    return config | routing(model, "softmax") | {"shared_expert_intermediate_size": shared}


def granite(model: Hyperparameters) -> Config:
    config = usual_settings(model, "GraniteMoeHybridForCausalLM", "granitemoehybrid")
    has_rope = model.flag("rope.scaling.finetuned", True)  # llama.cpp's switch for it
    config |= {
        "layer_types": _kinds(model, "ssm_a", "linear_attention"),
        "position_embedding_type": "rope" if has_rope else "nope",
        "attention_multiplier": model.number("attention.scale", 0) or model.head_size**-0.5,
        "embedding_multiplier": model.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": model.number("residual_scale", 0) or 1.0,
        "logits_scaling": model.number("logit_scale", 0) or 1.0,
        "num_local_experts": model.count("expert_count", 0),
        "shared_intermediate_size": model.count("expert_shared_feed_forward_length", 0)
        or config["intermediate_size"],
    }
    if config["num_local_experts"]:
        if not model.has(r"ffn_up_shexp\.weight"):
            model.refuse("is a Granite with experts but no shared one")
        config |= routing(model, "softmax")
    if not model.has("ssm_a"):
        return config
    return config | {
        "mamba_n_heads": model.size("ssm.time_step_rank"),
        "mamba_n_groups": model.size("ssm.group_count"),
        "mamba_d_state": model.size("ssm.state_size"),
        "mamba_expand": model.size("ssm.inner_size") // config["hidden_size"],
        "mamba_d_conv": model.size("ssm.conv_kernel"),
        "mamba_proj_bias": model.has(r"ssm_(in|out)\.bias"),
        "mamba_conv_bias": model.has(r"ssm_conv1d\.bias"),
    }


def nemotron_h(model: Hyperparameters) -> Config:
    marks = {"M": "ssm_a", "*": "attn_output.weight", "E": "ffn_gate_inp.weight"}
    present = zip(*map(model.layers_with, marks.values()), strict=True)
    pattern = "".join(list(marks)[has.index(True)] if any(has) else "-" for has in present)
    heads = model.size("ssm.time_step_rank")
    config = usual_settings(model, "NemotronHForCausalLM", "nemotron_h") | {
        "hybrid_override_pattern": pattern,
        "mamba_num_heads": heads,
        "mamba_head_dim": model.size("ssm.inner_size") // heads,
        "n_groups": model.size("ssm.group_count"),
        "ssm_state_size": model.size("ssm.state_size"),
        "conv_kernel": model.size("ssm.conv_kernel"),
        "use_bias": model.has(r"ssm_(in|out)\.bias"),
        "use_conv_bias": model.has(r"ssm_conv1d\.bias"),
    }
    del config["rope_parameters"]  # the converter states a rope that the model does not have
    if "E" not in pattern:
        return config
    config |= grouped_routing(model, "sigmoid")
    return config | {
        "n_routed_experts": config["num_experts"],
        "moe_shared_expert_intermediate_size": model.size("expert_shared_feed_forward_length"),
        "moe_latent_size": model.count("moe_latent_size", 0) or None,
    }


def lfm2(model: Hyperparameters) -> Config:
    return _convolutions(model, "Lfm2ForCausalLM", "lfm2") | {"block_auto_adjust_ff_dim": False}


def lfm2_moe(model: Hyperparameters) -> Config:
    config = _convolutions(model, "Lfm2MoeForCausalLM", "lfm2_moe") | routing(model, "sigmoid")
    return config | {
        "num_dense_layers": model.count("leading_dense_block_count", 0),
        "use_expert_bias": model.has(r"exp_probs_b\.bias"),
        "routed_scaling_factor": model.number("expert_weights_scale", 0) or 1.0,
    }


def _kinds(model: Hyperparameters, mark: str, kind: str) -> list[str]:
    return [kind if has else "full_attention" for has in model.layers_with(mark)]


def _delta_nets(model: Hyperparameters, architecture: str, model_type: str) -> Config:
    config = usual_settings(model, architecture, model_type)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    heads = model.size("ssm.time_step_rank")
    return config | {
        "layer_types": _kinds(model, "ssm_a", "linear_attention"),
        "attn_output_gate": True,
        "linear_num_value_heads": heads,
        "linear_num_key_heads": model.size("ssm.group_count"),
        "linear_key_head_dim": model.size("ssm.state_size"),
        "linear_value_head_dim": model.size("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": model.size("ssm.conv_kernel"),
    }


def _convolutions(model: Hyperparameters, architecture: str, model_type: str) -> Config:
    if model.count("attention.sliding_window", 0):
        model.refuse("has a sliding window in an LFM2 model")
    return usual_settings(model, architecture, model_type) | {
        "layer_types": _kinds(model, "shortconv.conv.weight", "conv"),
        "conv_L_cache": model.size("shortconv.l_cache"),
        "conv_bias": model.has(r"shortconv\.\w+\.bias"),
    }
