"""Writes a model of real size with random weights, to measure speed without a download.

python -m benchmarks.random_model NAME FOLDER
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file

from tests.checkpoints import smollm2_folder

MODELS: dict[str, dict[str, Any]] = {
    "qwen3.5-2b": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": {
            "vocab_size": 248_320,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "max_position_embeddings": 262_144,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10_000_000.0,
                "partial_rotary_factor": 0.25,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
        },
        "vision_config": {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "out_hidden_size": 2048,
        },
    },
    "gemma3-1b": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
        "max_position_embeddings": 32_768,
    },
    "gpt-oss-20b-4-layers": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 4,
        "num_local_experts": 32,
    },
}
_SHARD_BYTES = 2**29  # a larger tensor is a shard of its own
_SPREAD = 0.02  # so that a product of some thousand inputs keeps their size
# Drawing billions of numbers would take minutes. With a prime period no two rows are equal.
_PERIOD = 4_194_301


def write_random_model(fields: dict[str, Any], folder: Path) -> None:
    """`fields` are those of config.json that differ from transformers' defaults."""
    config = transformers.AutoConfig.for_model(**fields, dtype="bfloat16")
    text_config = config.get_text_config()
    text_config.update({"bos_token_id": 1, "eos_token_id": 2})  # the tokenizer's
    config.save_pretrained(folder)
    _write_tokenizer(folder, text_config.vocab_size)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config).bfloat16()
    _write_weights(folder, dict(model.named_parameters()))


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """SmolLM2's, with made-up words for the further ids, so that every token has a text."""
    source = smollm2_folder()
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    ids |= {f"Ġword{index}": index for index in range(len(ids), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def _write_weights(folder: Path, shapes: dict[str, torch.Tensor]) -> None:
    generator = torch.Generator().manual_seed(0)
    noise = (_SPREAD * torch.randn(_PERIOD, generator=generator)).bfloat16()

    def draw(name: str) -> torch.Tensor:
        like = shapes[name]
        start = int(torch.randint(_PERIOD, (), generator=generator))
        values = noise.roll(start).repeat(like.numel() // _PERIOD + 1)[: like.numel()]
        if like.numel() < _PERIOD:
            values = values + name.endswith("norm.weight")
        return values.view(like.shape)

    split = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    for file_name, names in split.filename_to_tensors.items():
        save_file({name: draw(name) for name in names}, folder / file_name, {"format": "pt"})
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_random_model(MODELS[arguments.name], arguments.folder)
