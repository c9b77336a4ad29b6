"""Tiny random models of each architecture, built and saved by transformers itself."""

import copy
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from tests.checkpoints import smollm2_folder

_COMMON = {
    "vocab_size": 515,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
# A short original context, so that a short prompt feels the scaling.
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
_SIZES: dict[str, dict[str, Any]] = {
    "mistral": _GROUPED | {"sliding_window": 70},
    "qwen3_moe": _GROUPED
    | {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "q_lora_rank": 40,
        "kv_lora_rank": 48,
        "qk_nope_head_dim": 24,
        "qk_rope_head_dim": 16,
        "v_head_dim": 20,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 40,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 200},
}


UNSET: Any = object()  # in place of a size, leaves it out
# A vector's mean and spread, by the end of its name. Slow decays give states a long memory.
_VECTORS = {
    ".weight": (1, 0.1),
    "A_log": (-3, 1),
    "dt_bias": (0, 1),
    "sinks": (1, 1),
    (".D", "scale", "scalar"): (1, 0.2),
    "": (0, 0.1),
}


def tiny_model(
    model_type: str, seed: int = 0, *, wrapper: dict[str, Any] | None = None, **overrides: Any
) -> PreTrainedModel:
    """In float32, with weights that bfloat16 holds exactly. `overrides` go into its config.

    With a `wrapper` it is the text part of a model with that config, which lacks only this part.
    """
    fields = _COMMON | _SIZES.get(model_type, _GROUPED) | overrides
    fields = copy.deepcopy({key: value for key, value in fields.items() if value is not UNSET})
    if "rope_parameters" in fields and "full_attention" not in fields["rope_parameters"]:
        fields["rope_parameters"] = {"rope_theta": 10_000.0} | fields["rope_parameters"]
    config = AutoConfig.for_model(model_type, **fields)
    if wrapper:
        outer = {"tie_word_embeddings": getattr(config, "tie_word_embeddings", False)}
        config = AutoConfig.for_model(
            **outer | copy.deepcopy(wrapper), text_config=config.to_dict()
        )
    model = model_class(vars(config)).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_((noise * tensor.shape[-1] ** -0.5).bfloat16())
        else:
            mean, spread = next(x for end, x in _VECTORS.items() if name.endswith(end))
            tensor.copy_((noise * spread + mean).bfloat16())
    return model.float().eval()


def model_class(fields: dict[str, Any]) -> Any:
    return AutoModelForImageTextToText if "text_config" in fields else AutoModelForCausalLM


def write_model(
    folder: Path, model_type: str, *, with_tokenizer: bool = False, **overrides: Any
) -> Path:
    """Takes the options of `tiny_model`. `with_tokenizer` adds SmolLM2's tokenizer and template."""
    if with_tokenizer:
        overrides["vocab_size"] = 49_152
    tiny_model(model_type, **overrides).bfloat16().save_pretrained(folder)
    if with_tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(smollm2_folder() / name, folder / name)
    return folder


def with_config(folder: Path, **changes: Any) -> Path:
    """Rewrites config.json, without the keys that are `UNSET`."""
    path = folder / "config.json"
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in fields.items() if x is not UNSET}))
    return folder


def with_tensors(
    folder: Path, change: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]
) -> Path:
    """Rewrites model.safetensors."""
    path = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, path, {"format": "pt"})
    return folder


def reference_logprobs(folder: Path, tokens: list[int], **options: Any) -> torch.Tensor:
    """With eager attention, since the others may drop a cap or sinks."""
    kind = model_class(json.loads((folder / "config.json").read_text()))
    options = {"attn_implementation": "eager"} | options
    model = kind.from_pretrained(folder, dtype=torch.float32, **options)
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].log_softmax(1)
