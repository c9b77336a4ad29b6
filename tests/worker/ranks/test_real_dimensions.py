"""Large models on the meta device: transformers names the tensors, and the loader shards them.

Run with `-s`, this prints the rows of the table in docs/performance.md.
"""

import json
import re

import pytest
import torch

from stanchion_worker.shard import Shard
from tests.worker.ranks.meta_checkpoint import load_on_meta, meta_model

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8}
MODELS = {
    "Llama-3.1-8B": _LLAMA
    | {
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    "Llama-70B": _LLAMA
    | {
        "hidden_size": 8192,
        "intermediate_size": 28_672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
    "DeepSeek-V3.1": {"model_type": "deepseek_v3"},  # transformers' defaults are its dimensions
}
BILLIONS_OF_WEIGHTS = {"Llama-3.1-8B": 8.03, "Llama-70B": 70.55, "DeepSeek-V3.1": 671.03}
ON_EVERY_RANK = re.compile(r"norm\.|\.mlp\.gate\.|_a_proj|(o|down)_proj\.weight_scale")


def published_shapes(model):
    """Checkpoints have a matrix for each expert, which transformers fuses as it loads them."""
    for name, tensor in model.state_dict().items():
        module, _, fused = name.rpartition(".experts.")
        if not module:
            yield name, tuple(tensor.shape)
            continue
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        count, outputs, inputs = tensor.shape
        for index in range(count):
            for part in parts:
                yield f"{module}.experts.{index}.{part}.weight", (outputs // len(parts), inputs)


def describe(name, folder):
    """Writes all but the weights, and returns each tensor's shape and type. DeepSeek is W8A8."""
    model = meta_model(folder, MODELS[name])
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    tensors = {key: (shape, torch.bfloat16) for key, shape in published_shapes(model)}
    assert round(model.num_parameters() / 1e9, 2) == BILLIONS_OF_WEIGHTS[name]
    if name.startswith("DeepSeek"):
        labels = {key: "W8A8_DYNAMIC" for key in tensors if "_proj" in key and "kv_b" not in key}
        (folder / "quant_model_description.json").write_text(json.dumps(labels))
        for key in labels:
            shape = tensors[key][0]
            tensors[key] = shape, torch.int8
            tensors[f"{key}_scale"] = (shape[0], 1), torch.float32
    return tensors


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("Llama-3.1-8B", [1, 2]), ("Llama-70B", [2, 4, 8, 16]), ("DeepSeek-V3.1", [16])],
)
@pytest.mark.slow
def test_every_tensor_is_read_and_a_rank_holds_its_share(tmp_path, name, sizes):
    tensors = describe(name, tmp_path)
    for num_ranks in sizes:
        rank = load_on_meta(tmp_path, tensors, Shard(num_ranks - 1, num_ranks))
        share = 0
        for key, (shape, _) in tensors.items():
            num_parts = min(num_ranks, 8) if re.search(r"\.[kv]_proj", key) else num_ranks
            share += torch.Size(shape).numel() // (1 if ON_EVERY_RANK.search(key) else num_parts)
        assert (rank.unread, rank.num_values) == (set(), share)
        cache_kib = 2 * sum(x.cached_values_per_token for x in rank.spec.layers) / 2**10
        print(f"\n| {name} | {num_ranks} | {rank.num_bytes / 2**30:.1f} | {cache_kib:.0f} |")
