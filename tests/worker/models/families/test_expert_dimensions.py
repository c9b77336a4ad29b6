"""The large expert models on the meta device, with their publishers' settings and tensor names."""

import math
import re

import pytest

from stanchion_worker.shard import Shard
from tests.worker.ranks.meta_checkpoint import load_on_meta, meta_model, saved_tensors

_MLP = "(gate|up|down)_proj.weight"
_GROUPED = "self_attn.[qkvo]_proj.weight"
_LATENT = "self_attn.(kv_a_proj_with_mqa|kv_a_layernorm|kv_b_proj|o_proj).weight"
_QUERY_LATENT = "self_attn.q_(a_proj|a_layernorm|b_proj).weight"
_DEEPSEEK_MOE = f"mlp.gate.weight mlp.{_MLP} mlp.shared_experts.{_MLP} mlp.experts.N.{_MLP}"
_CHOICE_BIAS = "mlp.gate.e_score_correction_bias"
_NUMBERED = "block_sparse_moe.gate.weight block_sparse_moe.experts.N.w[123].weight"
_LLAMA4_MOE = (
    "feed_forward.router.weight feed_forward.experts.(gate_up|down)_proj "
    f"feed_forward.shared_expert.{_MLP}"
)

_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_DEEPSEEK_V2 = {
    "model_type": "deepseek_v2",
    "vocab_size": 102_400,
    "max_position_embeddings": 163_840,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 6,
    "rope_theta": 10_000,
    "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}


def sizes(hidden, inner, layers, heads, **others):
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return dict(zip(names, (hidden, inner, layers, heads), strict=True)) | others


# config.json, the billions of weights in the text part, and patterns for the layers' tensors.
MODELS = {
    "DeepSeek-V2-Lite": (
        _DEEPSEEK_V2 | sizes(2048, 10_944, 27, 16, q_lora_rank=None, moe_intermediate_size=1408),
        15.7,
        f"{_LATENT} self_attn.q_proj.weight {_DEEPSEEK_MOE}",
    ),
    "DeepSeek-V2": (
        _DEEPSEEK_V2
        | sizes(5120, 12_288, 60, 128, n_routed_experts=160, moe_intermediate_size=1536)
        | {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3},
        235.7,
        f"{_LATENT} {_QUERY_LATENT} {_DEEPSEEK_MOE}",
    ),
    "DeepSeek-V3.2": (
        {"model_type": "deepseek_v32", "vocab_size": 129_280, "max_position_embeddings": 163_840}
        | sizes(7168, 18_432, 61, 128, rope_scaling=_YARN | {"mscale": 1, "mscale_all_dim": 1}),
        671.9,
        f"{_LATENT} {_QUERY_LATENT} {_DEEPSEEK_MOE} {_CHOICE_BIAS} self_attn.indexer.k_norm.bias "
        "self_attn.indexer.(wq_b|wk|k_norm|weights_proj).weight",
    ),
    "GLM-4.5": (
        {"model_type": "glm4_moe", "vocab_size": 151_552, "max_position_embeddings": 131_072}
        | sizes(5120, 12_288, 92, 96, head_dim=128, attention_bias=True, use_qk_norm=True)
        | {"n_routed_experts": 160, "moe_intermediate_size": 1536, "first_k_dense_replace": 3},
        352.8,
        f"{_GROUPED} self_attn.[qkv]_proj.bias self_attn.[qk]_norm.weight {_DEEPSEEK_MOE} "
        + _CHOICE_BIAS,
    ),
    "MiniMax-M2": (
        {"model_type": "minimax_m2", "vocab_size": 200_064, "max_position_embeddings": 196_608}
        | sizes(3072, 1536, 62, 48, rotary_dim=64, attn_type_list=[1] * 62),
        228.7,
        f"{_GROUPED} self_attn.[qk]_norm.weight {_NUMBERED} "
        "block_sparse_moe.e_score_correction_bias",
    ),
    "Mixtral-8x7B": (
        {"model_type": "mixtral", "vocab_size": 32_000, "max_position_embeddings": 32_768}
        | sizes(4096, 14_336, 32, 32),
        46.7,
        f"{_GROUPED} {_NUMBERED}",
    ),
    "gpt-oss-120b": (
        {"model_type": "gpt_oss", "vocab_size": 201_088, "max_position_embeddings": 131_072}
        | sizes(2880, 2880, 36, 64),
        116.8,
        f"{_GROUPED} self_attn.[qkvo]_proj.bias self_attn.sinks mlp.router.(weight|bias) "
        "mlp.experts.(gate_up|down)_proj mlp.experts.(gate_up|down)_proj_bias",
    ),
    "Llama-4-Scout": (
        {"model_type": "llama4", "text_config": {"no_rope_layers": []}},
        107.8,
        f"{_GROUPED} {_LLAMA4_MOE}",
    ),
    "Llama-4-Maverick": (
        {
            "model_type": "llama4",
            "text_config": {"num_local_experts": 128, "interleave_moe_layer_step": 2},
        },
        400.7,
        f"{_GROUPED} {_LLAMA4_MOE} feed_forward.{_MLP}",
    ),
}
ON_EVERY_RANK = re.compile(r"norm\.|\.(gate|router|indexer)\.|_a_proj|correction_bias")


def cut_down(fields):
    if "text_config" in fields:
        return fields | {"text_config": cut_down(fields["text_config"])}
    return fields | {"num_hidden_layers": 4, "n_routed_experts": 16, "num_local_experts": 16}


def is_of_tower(name):
    return name.startswith(("vision_model.", "multi_modal_projector."))


@pytest.mark.parametrize("name", MODELS)
def test_the_tensors_that_are_read_have_their_published_names(tmp_path, name):
    fields, _, patterns = MODELS[name]
    tensors = saved_tensors(meta_model(tmp_path, cut_down(fields)))
    read = set(tensors) - load_on_meta(tmp_path, tensors).unread

    root = "language_model." if "text_config" in fields else ""
    in_layers = [*patterns.split(), "(input|post_attention)_layernorm.weight"]
    published = [f"{root}model.layers.N.{each}" for each in in_layers]
    published += [f"{root}model.(embed_tokens|norm).weight", f"{root}lm_head.weight"]
    names = {re.sub(r"\.\d+\.", ".N.", each) for each in read}
    assert [x for x in names if not any(re.fullmatch(each, x) for each in published)] == []
    assert [each for each in published if not any(re.fullmatch(each, x) for x in names)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_rank_holds_its_share_and_reads_no_tower_or_further_layer(tmp_path, name):
    fields, billions, _ = MODELS[name]
    tensors = saved_tensors(meta_model(tmp_path, fields))
    counts = {key: math.prod(shape) for key, (shape, _) in tensors.items() if not is_of_tower(key)}
    assert round(sum(counts.values()) / 1e9, 1) == billions
    if last := fields.get("num_hidden_layers"):  # as for multi-token prediction
        tensors[f"model.layers.{last}.input_layernorm.weight"] = tensors["model.norm.weight"]

    rank = load_on_meta(tmp_path, tensors, Shard(0, 8))
    assert rank.unread == set(tensors) - set(counts)
    share = sum(n // (1 if ON_EVERY_RANK.search(key) else 8) for key, n in counts.items())
    assert rank.num_values == pytest.approx(share, rel=1e-3)
