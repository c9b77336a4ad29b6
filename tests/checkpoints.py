"""Tiny checkpoints with random weights, in the layouts that models are published in."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]

_COMMON = {
    "vocab_size": 515,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "head_dim": 32,
    "tie_word_embeddings": False,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,  # so that a short prompt feels the scaling
    },
}
_QWEN2 = _COMMON | {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
    "sliding_window": 32,
    "use_sliding_window": False,
}


def smollm2_folder() -> Path:
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))


def write_llama(folder: Path, **options: Any) -> Path:
    """Llama 3.1. Takes the options of `write_checkpoint`."""
    return write_checkpoint(folder, _LLAMA, **options)


def write_qwen2(folder: Path, **options: Any) -> Path:
    """Takes the options of `write_checkpoint`."""
    return write_checkpoint(folder, _QWEN2, **options)


def write_checkpoint(
    folder: Path,
    config: dict[str, Any],
    *,
    with_tokenizer: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    num_shards: int = 1,
    seed: int = 0,
    **overrides: Any,
) -> Path:
    """`with_tokenizer` adds SmolLM2's tokenizer and template; `overrides` go into config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    if with_tokenizer:
        source = smollm2_folder()
        for name in [*_TOKENIZER_FILES, "generation_config.json"]:
            shutil.copyfile(source / name, folder / name)
        config = config | {"vocab_size": 49_152}
    config = config | {"dtype": str(dtype).removeprefix("torch.")} | overrides
    (folder / "config.json").write_text(json.dumps(config))

    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in _shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 2:
            tensors[name] = (noise * shape[1] ** -0.5).to(dtype)
        else:
            tensors[name] = (noise * 0.2 + ("norm" in name)).to(dtype)
    _save(folder, tensors, num_shards)
    return folder


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_size
    keys = config["num_key_value_heads"] * head_size
    output_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = output_bias or config["model_type"] == "qwen2"
    projections = {
        "self_attn.q_proj": (queries, hidden, qkv_bias),
        "self_attn.k_proj": (keys, hidden, qkv_bias),
        "self_attn.v_proj": (keys, hidden, qkv_bias),
        "self_attn.o_proj": (hidden, queries, output_bias),
        "mlp.gate_proj": (inner, hidden, mlp_bias),
        "mlp.up_proj": (inner, hidden, mlp_bias),
        "mlp.down_proj": (hidden, inner, mlp_bias),
    }
    shapes = {
        "model.embed_tokens.weight": (config["vocab_size"], hidden),
        "model.norm.weight": (hidden,),
    }
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        shapes[f"{prefix}.input_layernorm.weight"] = (hidden,)
        shapes[f"{prefix}.post_attention_layernorm.weight"] = (hidden,)
        for name, (outputs, inputs, has_bias) in projections.items():
            shapes[f"{prefix}.{name}.weight"] = (outputs, inputs)
            if has_bias:
                shapes[f"{prefix}.{name}.bias"] = (outputs,)
    return shapes


def _save(folder: Path, tensors: dict[str, torch.Tensor], num_shards: int) -> None:
    if num_shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    weight_map = {}
    for shard in range(num_shards):
        file_name = f"model-{shard + 1:05}-of-{num_shards:05}.safetensors"
        names = list(tensors)[shard::num_shards]
        save_file({name: tensors[name] for name in names}, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
