"""A Llama of one small layer, as the `gguf` package writes it."""

import json
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers.pre_tokenizers import ByteLevel

from tests.harness.servers import MODEL

WIDTH = 64
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_SETTINGS = {
    "llama.block_count": 1,
    "llama.context_length": 2048,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.attention.head_count": 2,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}


def tokenizer_keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def byte_vocabulary(added=None, **values):
    """`added` gives the types of further tokens, whose ids start at 257."""
    types = dict.fromkeys([*sorted(ByteLevel.alphabet()), "ab"], 1) | (added or {})
    usual = {"model": "gpt2", "pre": "gpt-2", "merges": ["a b"]}
    return tokenizer_keys(**usual | values, tokens=list(types), token_type=list(types.values()))


@cache
def smollm2_vocabulary():
    definition = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    ids, controls = definition["model"]["vocab"], {t["id"] for t in definition["added_tokens"]}
    return tokenizer_keys(
        model="gpt2",
        pre="smollm",
        tokens=sorted(ids, key=ids.get),
        token_type=[3 if token_id in controls else 1 for token_id in range(len(ids))],
        merges=definition["model"]["merges"],
        bos_token_id=1,
        eos_token_id=2,
    )


def write_gguf(path, metadata=None, seed=0, **options):
    """`options` go to the writer, as `split_max_tensors` does. Returns the files."""
    metadata = _SETTINGS | (metadata or {})
    if "tokenizer.ggml.tokens" not in metadata:
        metadata = byte_vocabulary() | metadata
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, _type_of(value))
    generator, kind = np.random.default_rng(seed), gguf.GGMLQuantizationType.Q8_0
    num_rows = {"token_embd": len(metadata["tokenizer.ggml.tokens"])}
    for name, rows in (num_rows | {f"blk.0.{name}": WIDTH for name in _MATRICES}).items():
        values = generator.standard_normal((rows, WIDTH), np.float32) * WIDTH**-0.5
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    for name in ("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def _type_of(value):
    is_count = type(value) is int and value >= 0
    return gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
