"""Writes families.tar.xz: a tiny model of each architecture, as llama.cpp's converter stores it.

    python -m tests.worker.weights.gguf_fixtures.convert_families PATH/TO/llama.cpp

Beside each float32 file are transformers' logprobs for the model that it was converted from.
The committed archive is of llama.cpp as in llama-cpp-python 0.3.38, and of transformers 5.27.1.
"""

import io
import json
import lzma
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import torch

from tests.architectures import (
    UNSET,
    YARN,
    reference_logprobs,
    tiny_model,
    with_config,
    with_tensors,
)
from tests.worker.models.families import tiny_dense, tiny_experts, tiny_hybrids
from tests.worker.weights.gguf_fixtures.sample import FAMILIES, POSITIONS, TOKENS, VOCAB_SIZE

_KNOWN = tiny_dense.MODELS | tiny_experts.VARIANTS | tiny_hybrids.FAMILIES | tiny_hybrids.VARIANTS
_KNOWN["granite-hybrid"] = _KNOWN.pop("granite")  # which is a model type too
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 64}
_LLAMA4 = {"no_rope_layer_interval": 4, "attention_chunk_size": 8192, "floor_scale": 8192}
_DELTA_NET = {"linear_value_head_dim": 16}
_QUERIES = {"query_pre_attn_scalar": 32}
_NARROW = {"num_attention_heads": 4}
_FUSED = {"fuse_qkv": True, "fuse_gate_up_exps": True}

# By the file's name: a tiny model of the other tests or a model type, what must differ since GGUF
# cannot state it, and the converter's options.
CASES = {
    "llama": ("llama", {"rope_parameters": _LLAMA3}),
    "llama-biases-fused": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
        | {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
        _FUSED,
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {}),
    "ministral3": ("ministral3-tower", {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {}),
    "qwen3-moe": ("qwen3_moe", {"mlp_only_layers": []}),
    "qwen3-vl": ("qwen3-vl", {}),
    "qwen3-vl-moe": ("qwen3-vl-moe", {}),
    "qwen3.5": ("qwen3.5-tower-tied", _DELTA_NET),
    "qwen3.5-moe-fused": ("qwen3.5-moe", _DELTA_NET, _FUSED),
    "qwen3-next": ("qwen3-next", _DELTA_NET),
    "gemma2": ("gemma2", _QUERIES),
    "gemma3": ("gemma3", _QUERIES | {"num_hidden_layers": 6, "layer_types": UNSET}),
    "gemma4-small": (
        "gemma4-small",
        {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 32},
    ),
    "gemma4-keys-as-values": ("gemma4-keys-as-values-tower", {}),
    "gemma4-experts": ("gemma4-experts", {}),
    "phi3": ("phi3-window", {}),
    "phi4-long-rope": ("phi4-long-rope", {"hidden_size": 128}),
    "granite-hybrid": ("granite-hybrid", _NARROW | {"mamba_n_groups": 2}),
    "granite-dense": ("granite-only-attention", _NARROW | {"num_experts_per_tok": 0}),
    "granite3": (
        "granite",
        {"head_dim": UNSET, "embedding_multiplier": 12.0, "attention_multiplier": 0.3}
        | {"residual_multiplier": 0.6, "logits_scaling": 1.5},
    ),
    "glm": ("glm", {}),
    "glm-groups": ("glm-groups-yarn", {}),
    "deepseek-v2": ("deepseek-v2", {}),
    "deepseek-v2-lite": ("deepseek-v2-lite", {"n_group": 1, "topk_group": 1}),
    "deepseek-v3": ("deepseek_v3", {"num_attention_heads": 4, "num_key_value_heads": 4}),
    "deepseek-v3.2": ("deepseek-v3.2", {}),
    "gpt-oss": ("gpt-oss", {"swiglu_limit": 7.0}),
    "llama4": ("llama4-scout", _LLAMA4 | {"interleave_moe_layer_step": 2}),
    "lfm2": ("lfm2", _NARROW | {"block_multiple_of": 32}),
    "lfm2-moe": ("lfm2-moe", _NARROW | {"routed_scaling_factor": 1.0}),
    "minimax": ("minimax", {}),
    "nemotron": ("nemotron", {"mamba_head_dim": 16}),
    "nemotron-moe": ("nemotron-moe", {"mamba_head_dim": 16, "moe_latent_size": 32, "n_group": 2}),
}
# Whole blocks of 32, so that the tests can quantise them.
_SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96}
_SMALL_SIZES = (
    *("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"),
    *("moe_shared_expert_intermediate_size", "q_lora_rank", "kv_lora_rank", "v_head_dim"),
)
_NOISE = torch.randn(2**14, generator=torch.Generator().manual_seed(0))


def write_original(folder, base, changes):
    """Each row of a matrix is a window of one run of noise, so the archive is small."""
    model_type, fields = _KNOWN.get(base, (base, {}))
    sizes = _SIZES | {key: 32 for key in _SMALL_SIZES if fields.get(key)}
    if model_type in ("qwen3_moe", "deepseek_v3"):
        sizes["moe_intermediate_size"] = 32
    if fields.get("intermediate_size") in (40, 96):  # of an expert
        sizes["intermediate_size"] = 32
    if fields.get("intermediate_size") is UNSET:
        del sizes["intermediate_size"]
    model = tiny_model(model_type, **fields | sizes | changes)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1 and tensor.is_floating_point():
            strides = [37] * (tensor.ndim - 2) + [1, 1]
            noise = _NOISE.as_strided(tensor.shape, strides, zlib.crc32(name.encode()) % 512)
            tensor.copy_((noise / 8).bfloat16())
    model.save_pretrained(folder)
    return folder


def as_published(folder):
    """The converter knows the publishers' files, and not always those that transformers saves."""
    config = json.loads((folder / "config.json").read_text())
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": [""] * VOCAB_SIZE}, "added_tokens": []})
    )
    match config["model_type"]:
        case "granitemoehybrid":
            kinds = {"linear_attention": "mamba", "full_attention": "attention"}
            with_config(folder, layer_types=[kinds.get(x, x) for x in config["layer_types"]])
        case "nemotron_h" if "mlp" in config["layers_block_type"]:
            letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-"}
            pattern = "".join(letters[each] for each in config["layers_block_type"])
            # With a model type, transformers would give it the default numbers of experts.
            unset = dict.fromkeys(("layers_block_type", "num_experts_per_tok", "model_type"), UNSET)
            with_config(
                folder, hybrid_override_pattern=pattern, num_hidden_layers=len(pattern), **unset
            )
        case "minimax_m2" | "deepseek_v32":
            with_config(folder, scoring_func="sigmoid")
        case "qwen3_vl_moe":
            with_tensors(
                folder, lambda all_: {k: x.mT if x.ndim == 3 else x for k, x in all_.items()}
            )


def convert(folder, path, options):
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    name = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
    kind = get_model_class(name)
    kind.no_mtp = kind.supports_mtp_export
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, path, model_name="tiny", **options)
    inner = getattr(converter, "impl", converter)
    inner.set_vocab = inner._set_vocab_none
    converter.write()


def main(llama_cpp):
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    files = {}
    for name, (base, changes, *options) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            folder = write_original(Path(scratch) / "tiny", base, changes)
            expected = reference_logprobs(folder, TOKENS)[POSITIONS]
            as_published(folder)
            convert(folder, path := folder / "tiny.gguf", dict(*options))
            files[f"{name}.gguf"] = path.read_bytes()
            files[f"{name}.logprobs"] = expected.numpy().tobytes()
    with tarfile.open(FAMILIES, "w:xz", preset=7 | lzma.PRESET_EXTREME) as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    main(sys.argv[1])
