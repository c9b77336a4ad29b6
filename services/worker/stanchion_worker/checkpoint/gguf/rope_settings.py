"""The `rope_parameters` of config.json, from a GGUF model's metadata and its tensors of factors."""

from typing import Any

from stanchion_worker.checkpoint.gguf.hyperparameters import Hyperparameters

_KIMI_K2 = "deepseek2", 384  # only the number of its experts tells it from DeepSeek


def rope_parameters(model: Hyperparameters, head_size: int) -> dict[str, Any]:
    size = model.size("rope.dimension_count", head_size)
    rope: dict[str, Any] = {"rope_theta": model.number("rope.freq_base", 10_000)}
    if size != head_size:
        rope["partial_rotary_factor"] = size / head_size
    scaling = _scaling(model)
    fixed, short, long = (
        model.vector(f"rope_{name}.weight", size // 2)
        for name in ("freqs", "factors_short", "factors_long")
    )
    gain = model.number("rope.scaling.attn_factor", 1)
    if (short or long or model.get("rope.scaling.type") == "longrope") and not (short and long):
        model.miss(f"rope_factors_{'long' if short else 'short'}.weight")
    if not (fixed or short):
        if gain != 1:
            model.refuse("scales its rope by rope.scaling.attn_factor")
        return rope | scaling
    if scaling["rope_type"] != "default" or (fixed and short):
        model.refuse("has rope factors beside another scaling")
    # Llama 3's scaling is stored as a factor for each pair: a long rope with one set of factors.
    return rope | {
        "rope_type": "longrope",
        "short_factor": fixed or short,
        "long_factor": fixed or long,
        "attention_factor": gain,
        "factor": model.size("context_length") / _original_length(model),
        "original_max_position_embeddings": _original_length(model),
    }


def _original_length(model: Hyperparameters) -> int:
    return model.count("rope.scaling.original_context_length", 0) or model.size("context_length")


def _scaling(model: Hyperparameters) -> dict[str, Any]:
    kind = model.get("rope.scaling.type", "linear")
    factor = model.number("rope.scaling.factor", model.number("rope.scale_linear", 0)) or 1.0
    if kind not in ("none", "linear", "yarn", "longrope"):
        model.refuse(f"has the rope scaling {kind!r}")
    if kind in ("none", "longrope") or (kind == "linear" and factor == 1):
        return {"rope_type": "default"}
    return {"rope_type": kind, "factor": factor} | (_yarn(model) if kind == "yarn" else {})


def _yarn(model: Hyperparameters) -> dict[str, Any]:
    if model.number("rope.scaling.yarn_ext_factor", 1) != 1:
        model.refuse("has a rope.scaling.yarn_ext_factor other than 1")
    # Early files state no betas, and Kimi K2's is not the usual one.
    beta_fast = 1 if (model.architecture, model.get("expert_count")) == _KIMI_K2 else 32
    yarn: dict[str, Any] = {
        "original_max_position_embeddings": _original_length(model),
        "beta_fast": model.number("rope.scaling.yarn_beta_fast", beta_fast),
        "beta_slow": model.number("rope.scaling.yarn_beta_slow", 1),
        # The first files of gpt-oss do not say.
        "truncate": model.flag("rope.scaling.yarn_truncate", model.architecture != "gpt-oss"),
    }
    if gain := model.number("rope.scaling.yarn_attn_factor", 0):
        yarn["attention_factor"] = gain
    if strength := model.number("rope.scaling.yarn_log_multiplier", 0):
        # `mscale` is not stored. DeepSeek's equals the other, of which a tenth is stored.
        is_deepseek = model.architecture.startswith("deepseek")
        strength = round(10 * strength, 6) if is_deepseek else strength
        yarn |= {"mscale": strength if is_deepseek else 1.0, "mscale_all_dim": strength}
    return yarn
