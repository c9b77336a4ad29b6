"""The module that a built-in family reads each of llama.cpp's tensors from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_READ_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_STORED_EXPERT = re.compile(r"\.(\d+)\.")
_EXPERT = "{}"  # in a name, stands for the number of an expert


@dataclass(frozen=True)
class Names:
    layer: Mapping[str, str]  # whole names, after `blk.N.` and after `model.layers.N.`
    model: Mapping[str, str]

    def as_read(self, stored: str) -> str | None:
        if not (match := _LAYER.fullmatch(stored)):
            return self.model.get(stored)
        expert = _STORED_EXPERT.search(match[2])
        name = self.layer.get(_STORED_EXPERT.sub("_exps.", match[2]))
        if name is None or (_EXPERT in name) != bool(expert):
            return None
        return f"model.layers.{match[1]}.{name.replace(_EXPERT, expert[1]) if expert else name}"

    def as_stored(self, read: str) -> str:
        if not (match := _READ_LAYER.fullmatch(read)):
            return next((key for key, name in self.model.items() if name == read), read)
        wanted = re.sub(r"experts\.\d+", f"experts.{_EXPERT}", match[2])
        return next((f"blk.{match[1]}.{k}" for k, x in self.layer.items() if x == wanted), read)


def _weights(prefix: str = "", /, **modules: str) -> dict[str, str]:
    return {f"{key}.weight": f"{prefix}{module}.weight" for key, module in modules.items()}


def _biased(weights: Mapping[str, str]) -> dict[str, str]:
    """Only for modules whose bias the family reads wherever the file has one."""
    biases = {
        k.replace(".weight", ".bias"): x.replace(".weight", ".bias") for k, x in weights.items()
    }
    return {**weights, **biases}


def _qkv(prefix: str = "self_attn.") -> dict[str, str]:
    return _weights(prefix, attn_q="q_proj", attn_k="k_proj", attn_v="v_proj")


def _mlp(
    prefix: str, suffix: str = "", modules: tuple[str, ...] = ("down_proj", "up_proj", "gate_proj")
) -> dict[str, str]:
    stored = (f"ffn_{part}{suffix}" for part in ("down", "up", "gate"))
    return _weights(prefix, **dict(zip(stored, modules, strict=False)))


def _experts(prefix: str, router: str = "gate", *modules: str) -> dict[str, str]:
    stacks = f"{prefix}experts.{_EXPERT}.", "_exps"
    routed = _mlp(*stacks, modules) if modules else _mlp(*stacks)
    return routed | _weights(prefix, ffn_gate_inp=router)


def _recurrence(prefix: str) -> dict[str, str]:
    vectors = {"ssm_a": f"{prefix}A_log", "ssm_dt.bias": f"{prefix}dt_bias"}
    return vectors | _weights(prefix, ssm_conv1d="conv1d", ssm_norm="norm", ssm_out="out_proj")


def _mamba(prefix: str) -> dict[str, str]:
    products = _weights(prefix, ssm_in="in_proj", ssm_conv1d="conv1d", ssm_out="out_proj")
    return _recurrence(prefix) | _biased(products) | {"ssm_d": f"{prefix}D"}


def _names(*tables: Mapping[str, str], **outside_layers: str) -> Names:
    layer = {key: name for table in tables for key, name in table.items()}
    return Names(layer, _weights(**_OUTSIDE_LAYERS | outside_layers))


_NUMBERED, _UNGATED = ("w2", "w3", "w1"), ("down_proj", "up_proj")
_JOINED = "output_linear", "input_linear"  # the gate has become the first half of `up`

_NORMS = _weights(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
_LATER_NORMS = _weights(attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
_GEMMA_NORMS = _LATER_NORMS | _weights(
    ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm"
)
_OUTPUT = _weights("self_attn.", attn_output="o_proj")
_ATTENTION = _biased(_qkv() | _OUTPUT)
_HEAD_NORMS = _weights("self_attn.", attn_q_norm="q_norm", attn_k_norm="k_norm")
_MLP = _biased(_mlp("mlp."))
_LLAMA = _NORMS | _ATTENTION | _MLP
_MTP = _weights(
    **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm")},
    **{"nextn.shared_head_norm": "shared_head.norm"},
)
_DEEPSEEK_MLPS = (
    _mlp("mlp.")
    | _experts("mlp.")
    | _mlp("mlp.shared_experts.", "_shexp")
    | {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
)
_LATENT_ATTENTION = _OUTPUT | _weights(
    "self_attn.",
    attn_q="q_proj",
    attn_q_a="q_a_proj",
    attn_q_a_norm="q_a_layernorm",
    attn_q_b="q_b_proj",
    attn_kv_a_mqa="kv_a_proj_with_mqa",
    attn_kv_a_norm="kv_a_layernorm",
    attn_kv_b="kv_b_proj",
)
_INDEXER = _biased(_weights("self_attn.indexer.", **{"indexer.k_norm": "k_norm"})) | _weights(
    "self_attn.indexer.",
    **{"indexer.attn_q_b": "wq_b", "indexer.attn_k": "wk", "indexer.proj": "weights_proj"},
)
_QWEN_HYBRID = (
    _LATER_NORMS
    | _ATTENTION
    | _HEAD_NORMS
    | _MTP
    | _recurrence("linear_attn.")
    | _weights("linear_attn.in_proj_", attn_qkv="qkv", attn_gate="z", ssm_alpha="a", ssm_beta="b")
)
_GEMMA4_ADDITIONS = _weights(
    pre_ffw_norm_2="pre_feedforward_layernorm_2",
    post_ffw_norm_1="post_feedforward_layernorm_1",
    post_ffw_norm_2="post_feedforward_layernorm_2",
    inp_gate="per_layer_input_gate",
    proj="per_layer_projection",
    post_norm="post_per_layer_input_norm",
) | {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_LFM2 = (
    _weights(attn_norm="operator_norm", ffn_norm="ffn_norm")
    | _qkv()
    | _OUTPUT
    | _HEAD_NORMS
    | _biased(_weights("conv.", **{f"shortconv.{x}": x for x in ("in_proj", "conv", "out_proj")}))
    | _mlp("feed_forward.", "", _NUMBERED)
)
_QWEN3 = _names(_LLAMA, _HEAD_NORMS)
_DEEPSEEK = _names(_NORMS, _LATENT_ATTENTION, _DEEPSEEK_MLPS, _MTP)

NAMES: dict[str, Names] = {  # by the architecture in config.json
    "DeepseekV2ForCausalLM": _DEEPSEEK,
    "DeepseekV32ForCausalLM": _names(_DEEPSEEK.layer, _INDEXER),
    "DeepseekV3ForCausalLM": _DEEPSEEK,
    "Gemma2ForCausalLM": _names(_GEMMA_NORMS, _ATTENTION, _MLP),
    "Gemma3ForCausalLM": _names(_GEMMA_NORMS, _ATTENTION, _HEAD_NORMS, _MLP),
    "Gemma4ForCausalLM": _names(
        *(_GEMMA_NORMS, _ATTENTION, _HEAD_NORMS, _MLP),
        *(_experts("", "router.proj"), _GEMMA4_ADDITIONS),
        per_layer_token_embd="model.embed_tokens_per_layer",
        per_layer_model_proj="model.per_layer_model_projection",
        per_layer_proj_norm="model.per_layer_projection_norm",
    ),
    "Glm4MoeForCausalLM": _names(
        _LATER_NORMS, _biased(_qkv()), _OUTPUT, _HEAD_NORMS, _DEEPSEEK_MLPS, _MTP
    ),
    "GptOssForCausalLM": _names(
        *(_LATER_NORMS, _ATTENTION, {"attn_sinks.weight": "self_attn.sinks"}),
        _biased(_experts("mlp.", "router")),
    ),
    "GraniteMoeHybridForCausalLM": _names(
        *(_NORMS, _ATTENTION, _mamba("mamba."), _experts("block_sparse_moe.", "router", *_JOINED)),
        *(_biased(_mlp("shared_mlp.", "", _JOINED)), _mlp("shared_mlp.", "_shexp", _JOINED)),
    ),
    "Lfm2ForCausalLM": _names(_LFM2, token_embd_norm="model.norm"),
    "Lfm2MoeForCausalLM": _names(
        *(_LFM2, _experts("feed_forward.", "gate", *_NUMBERED)),
        {"exp_probs_b.bias": "feed_forward.expert_bias"},
        token_embd_norm="model.norm",
    ),
    "Llama4ForCausalLM": _names(
        _LLAMA, _experts("mlp.", "router"), _mlp("mlp.shared_expert.", "_shexp")
    ),
    "LlamaForCausalLM": _names(_LLAMA),
    "MiniMaxM2ForCausalLM": _names(
        *(_NORMS, _ATTENTION, _HEAD_NORMS, _experts("mlp.", "gate", *_NUMBERED)),
        {"exp_probs_b.bias": "mlp.e_score_correction_bias"},
    ),
    "Ministral3ForCausalLM": _names(_LLAMA),
    "MixtralForCausalLM": _names(_NORMS, _ATTENTION, _experts("mlp.", "gate", *_NUMBERED)),
    "NemotronHForCausalLM": _names(
        _weights(attn_norm="norm") | _mamba("mixer."),
        _biased(_qkv("mixer.") | _weights("mixer.", attn_output="o_proj")),
        _biased(_mlp("mixer.", "", _UNGATED) | _mlp("mixer.shared_experts.", "_shexp", _UNGATED)),
        _biased(
            _weights("mixer.fc", ffn_latent_down="1_latent_proj", ffn_latent_up="2_latent_proj")
        ),
        _experts("mixer.", "gate", *_UNGATED),
        {"exp_probs_b.bias": "mixer.gate.e_score_correction_bias"},
    ),
    "Phi3ForCausalLM": _names(
        _NORMS | _OUTPUT | _weights("self_attn.", attn_qkv="qkv_proj"),
        _mlp("mlp.", "", ("down_proj", "gate_up_proj")),
    ),
    "Qwen2ForCausalLM": _names(_LLAMA),
    "Qwen3ForCausalLM": _QWEN3,
    "Qwen3MoeForCausalLM": _names(_QWEN3.layer, _experts("mlp.")),
    "Qwen3_5ForCausalLM": _names(_QWEN_HYBRID, _MLP),
    "Qwen3_5MoeForCausalLM": _names(
        *(_QWEN_HYBRID, _experts("mlp."), _mlp("mlp.shared_expert.", "_shexp")),
        _weights("mlp.", ffn_gate_inp_shexp="shared_expert_gate"),
    ),
}
