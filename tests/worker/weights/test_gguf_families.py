"""Files of llama.cpp's converter, against the models that they were converted from."""

import logging

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf.config import config_of
from stanchion_worker.checkpoint.gguf.header import Header, read_header
from stanchion_worker.weights.gguf.reader import open_gguf
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.stepping import load, logits_of
from tests.worker.ranks.threaded_group import ThreadedGroup
from tests.worker.weights.gguf_fixtures.archives import (
    GgufFile,
    converted,
    derive,
    family_names,
    original_logprobs,
)
from tests.worker.weights.gguf_fixtures.sample import POSITIONS, TOKENS

_EXACT = {"dtype": "float32", "kv_cache_dtype": "float32", "kv_cache_bytes": 2**24}
_TOLERANCE = 0.001
# Between them, they reorder rows and columns, split, join and transpose quantised tensors.
_REARRANGED = (
    "llama-biases-fused",
    "qwen3.5-moe-fused",
    "granite-hybrid",
    "deepseek-v3",
    "gpt-oss",
)
_Q = "model.layers.0.self_attn.q_proj"


def logprobs(folder, backend="portable", num_ranks=1):
    if num_ranks > 1:
        return logits_of(ThreadedGroup(backend, folder, num_ranks, **_EXACT), TOKENS).log_softmax(1)
    return logits_of(load(backend, folder, **_EXACT), TOKENS).log_softmax(1)


def assert_is_the_original(folder, name):
    assert (logprobs(folder)[POSITIONS] - original_logprobs(name)).abs().max() < _TOLERANCE


@pytest.fixture
def file_of(tmp_path_factory):
    return lambda name: GgufFile.read(converted(name, tmp_path_factory.mktemp("converted")))


@pytest.mark.parametrize("name", family_names())
def test_a_converted_model_gives_the_logprobs_of_its_original(name, tmp_path):
    assert_is_the_original(derive(converted(name, tmp_path)), name)


@pytest.mark.parametrize(
    "name",
    [x if x in _REARRANGED else pytest.param(x, marks=pytest.mark.slow) for x in family_names()],
)
def test_a_quantised_file_equals_its_dequantised_copy_on_one_rank_and_two(name, file_of, tmp_path):
    file = file_of(name).quantised(Type.Q8_0, Type.Q4_0, Type.Q5_1, Type.MXFP4, Type.Q8_0)
    expected = logprobs(file.dequantised().folder(tmp_path / "floats"))
    folder = file.folder(tmp_path / "codes")
    for backend, num_ranks in ("portable", 1), ("cpu", 1), ("cpu", 2):
        error = (logprobs(folder, backend, num_ranks) - expected).abs().max()
        assert error < _TOLERANCE, (backend, num_ranks)


@pytest.mark.parametrize(
    "name", [x if x == "gpt-oss" else pytest.param(x, marks=pytest.mark.slow) for x in _REARRANGED]
)
def test_a_quantised_file_is_split_into_stages_and_whole_experts(name, file_of, tmp_path):
    folder = file_of(name).quantised(Type.Q8_0, Type.Q4_0, Type.MXFP4).folder(tmp_path)
    group = ThreadedGroup("cpu", folder, 4, num_stages=2, has_whole_experts=True, **_EXACT)
    assert (logits_of(group, TOKENS).log_softmax(1) - logprobs(folder)).abs().max() < _TOLERANCE


def test_early_mixtral_has_a_tensor_for_each_expert(file_of, tmp_path):
    file = file_of("mixtral")
    for name in [name for name in file.tensors if "_exps" in name]:
        for index, values in enumerate(file.take(name)):
            file.put(name.replace("_exps", f".{index}"), values)
    assert_is_the_original(file.folder(tmp_path), "mixtral")


def test_early_llama_states_less_and_by_other_keys(file_of, tmp_path):
    file = file_of("llama-biases-fused").set("rope.scale_linear", 4.0)
    for key in "rope.scaling.type", "rope.scaling.factor", "rope.freq_base", "vocab_size":
        file.set(key, None)
    assert_is_the_original(file.folder(tmp_path), "llama-biases-fused")


@pytest.mark.parametrize("keeps_halves", [False, True])
def test_early_deepseek_has_its_latent_matrix_whole(keeps_halves, file_of, tmp_path):
    file = file_of("deepseek-v2")
    for layer in range(3):
        names = [f"blk.{layer}.attn_{part}_b.weight" for part in "kv"]
        keys, values = (file.tensors[x][0] if keeps_halves else file.take(x) for x in names)
        whole = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
        file.put(f"blk.{layer}.attn_kv_b.weight", whole.reshape(-1, whole.shape[2]))
    for part in "key", "value":
        file.set(
            f"attention.{part}_length", file.metadata[f"deepseek2.attention.{part}_length_mla"]
        )
        file.set(f"attention.{part}_length_mla", None)
    assert_is_the_original(file.set("attention.head_count_kv", 4).folder(tmp_path), "deepseek-v2")


def test_early_qwen3_next_has_one_matrix_ordered_by_group(file_of, tmp_path):
    file = file_of("qwen3-next")
    for layer in 0, 2:
        parts = np.split(file.take(f"blk.{layer}.attn_qkv.weight"), [32, 64])
        parts.append(file.take(f"blk.{layer}.attn_gate.weight"))
        by_group = np.concatenate([part.reshape(2, -1, 64) for part in parts], axis=1)
        file.put(f"blk.{layer}.ssm_in.weight", by_group.reshape(-1, 64))
    assert_is_the_original(file.folder(tmp_path), "qwen3-next")


def test_early_qwen35_has_four_matrices_into_its_delta_net(file_of, tmp_path):
    file = file_of("qwen3.5")
    for layer in 0, 2:
        for first, second, start in ("attn_qkv", "gate", 160), ("ssm_beta", "alpha", 6):
            values, module = file.take(f"blk.{layer}.{first}_{second}.weight"), first.split("_")[0]
            file.put(f"blk.{layer}.{first}.weight", values[:start])
            file.put(f"blk.{layer}.{module}_{second}.weight", values[start:])
    assert_is_the_original(file.folder(tmp_path), "qwen3.5")


def test_early_gpt_oss_does_not_say_that_its_yarn_is_not_truncated(file_of, tmp_path):
    folder = file_of("gpt-oss").set("rope.scaling.yarn_truncate", None).folder(tmp_path)
    assert_is_the_original(folder, "gpt-oss")


def test_layers_that_predict_further_tokens_are_left_out(file_of, tmp_path):
    file = file_of("glm").set("block_count", 4).set("nextn_predict_layers", 1)
    file.put("blk.3.nextn.enorm.weight", np.ones(64)).put("blk.3.attn_q.weight", np.ones((8, 64)))
    assert_is_the_original(file.folder(tmp_path), "glm")


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("gemma2", {"block_count": 46}, {"query_pre_attn_scalar": 16}),
        ("gemma3", {"block_count": 62}, {"query_pre_attn_scalar": 16}),
        ("llama4", {"expert_count": 128}, {"use_qk_norm": False}),
        ("deepseek-v3", {"block_count": 61, "expert_count": 256}, {"n_group": 8, "topk_group": 4}),
        ("deepseek-v2", {"block_count": 60, "expert_count": 160}, {"n_group": 8, "topk_group": 3}),
        ("deepseek-v3", {"block_count": 61, "expert_count": 384}, {"n_group": 1, "topk_group": 1}),
    ],
)
def test_what_a_file_does_not_state_follows_from_its_size(name, changes, expected, tmp_path):
    header = read_header(converted(name, tmp_path))
    metadata = {key: x for key, x in header.metadata.items() if "expert_group" not in key}
    metadata |= {f"{metadata['general.architecture']}.{key}": x for key, x in changes.items()}
    table = header.tensors["token_embd.weight"]
    tensors = header.tensors | {f"blk.{index}.attn_norm.weight": table for index in range(62)}
    assert config_of(Header(header.path, metadata, tensors)).items() >= expected.items()


@pytest.mark.parametrize(
    ("num_experts", "stated", "expected"), [(256, None, 32), (384, None, 1), (384, 32.0, 32)]
)
def test_early_kimi_k2_does_not_state_its_yarns_beta(num_experts, stated, expected, tmp_path):
    header = read_header(converted("deepseek-v3", tmp_path))
    changes = {"expert_count": num_experts, "rope.scaling.yarn_beta_fast": stated}
    given = header.metadata | {f"deepseek2.{key}": x for key, x in changes.items()}
    metadata = {key: x for key, x in given.items() if x is not None}
    config = config_of(Header(header.path, metadata, header.tensors))
    assert config["rope_parameters"]["beta_fast"] == expected


def test_nvfp4_is_multiplied_by_the_scale_of_each_matrix(file_of, tmp_path):
    file, blocks = file_of("mixtral"), np.random.default_rng(0).integers(0, 127, (6, 32, 36), "u1")
    file.tensors["blk.0.ffn_up_exps.weight"] = blocks, Type.NVFP4
    file.put("blk.0.ffn_up_exps.scale", 0.5 ** np.arange(6))
    file.put("blk.0.ffn_up_exps.input_scale", np.ones(6))
    weight = open_gguf(file.folder(tmp_path)).weight("model.layers.0.mlp.experts.3.w3", (32, 64))
    expected = torch.from_numpy(gguf.dequantize(blocks[3], Type.NVFP4)) / 8
    for rows in slice(4, 20), torch.tensor([31, 0]):
        assert weight.part(rows).dequantised(torch.float32).equal(expected[rows])


@pytest.mark.parametrize(
    ("name", "kind", "dtype"),
    [
        ("qwen3", Type.F32, torch.float32),
        ("qwen3-next", Type.F16, torch.float16),
        ("qwen3", Type.BF16, torch.bfloat16),
        ("gemma2", Type.F16, torch.bfloat16),
        ("gpt-oss", Type.F16, torch.bfloat16),
        ("qwen3", Type.Q8_0, torch.bfloat16),
    ],
)
def test_the_float_type_follows_the_large_matrices(name, kind, dtype, file_of, tmp_path):
    file = file_of(name).quantised(kind)
    reader = open_gguf(file.folder(tmp_path))
    table = reader.weight("model.embed_tokens", (96, 64))
    assert reader.dtype == dtype
    assert isinstance(table, Quantised if kind == Type.Q8_0 else Floats)
    assert table.dequantised(torch.float32).equal(torch.from_numpy(file.take("token_embd.weight")))


def test_a_float32_matrix_is_rounded_only_to_a_chosen_type(file_of, tmp_path):
    values = torch.randn(128, 64)
    folder = (
        file_of("qwen3").quantised(Type.Q8_0).put("blk.0.attn_q.weight", values).folder(tmp_path)
    )
    for dtype, expected in ("auto", values), ("float16", values.half().float()):
        weight = open_gguf(folder, dtype).weight(_Q, (128, 64))
        assert weight.dequantised(torch.float32).equal(expected)


def test_a_chosen_type_shows_in_the_arithmetic(file_of, tmp_path):
    folder = file_of("qwen3").quantised(Type.Q8_0).folder(tmp_path)
    auto, chosen = (load("cpu", folder, dtype=x).traits.arithmetic for x in ("auto", "bfloat16"))
    assert auto != chosen


def test_the_log_says_once_what_is_widened(file_of, tmp_path, caplog):
    file = file_of("qwen3")
    file.tensors["blk.0.ffn_up.weight"] = np.zeros((4096, 66), np.uint8), Type.IQ2_XXS
    folder = file.folder(tmp_path)
    with caplog.at_level(logging.INFO, "stanchion_worker"):
        open_gguf(folder)
        open_gguf(folder)
    (message,) = caplog.messages
    assert "The IQ2_XXS tensors" in message
    assert "1.2 MB in place of 0.3 MB" in message


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("qwen3", "pooling_type", 3, "is a model for embeddings or scores"),
        ("gemma3", "attention.causal", False, "is a model for embeddings or scores"),
        ("llama", "attention.max_alibi_bias", 8.0, "sets llama.attention.max_alibi_bias"),
        ("deepseek-v3", "attention.temperature_scale", 0.1, "sets deepseek2.attention.temp"),
        ("qwen3", "rope.scaling.type", "dynamic", "has the rope scaling 'dynamic'"),
        ("llama", "rope.scaling.factor", 2.0, "rope factors beside another scaling"),
        ("glm", "expert_gating_func", 1, "an expert_gating_func other than sigmoid"),
        ("llama", "attention.head_count", [4, 2, 4], "different values of llama.attention.head_c"),
        ("llama", "embedding_length", None, r"model\.gguf lacks llama\.embedding_length"),
        ("llama", "attention.head_count", 0, "gives llama.attention.head_count as 0"),
        ("llama", "context_length", "long", "gives llama.context_length as 'long'"),
        ("llama", "block_count", 2**30, "gives llama.block_count as"),
        ("llama", "block_count", 2, r"has the tensor blk\.2\..*counts 2 layers"),
        ("llama", "block_count", 4, r"model\.gguf lacks the tensor blk\.3\.attn_norm\.weight"),
        (
            "llama",
            "attention.head_count_kv",
            4,
            r"blk\.0\.attn_k\.weight .*\[64, 64\].*\[128, 64\]",
        ),
        ("qwen3", "feed_forward_length", 64, r"blk\.0\.ffn_gate\.weight .*\[96, 64\].*\[64, 64\]"),
        ("mixtral", "expert_count", 8, r"blk\.0\.ffn_\w+_exps\.weight of .* has shape \[6, "),
        ("llama", "rope.dimension_count", 16, r"rope_freqs\.weight .* implies 8 floats"),
    ],
)
def test_metadata_that_cannot_be_served_is_named(name, key, value, message, file_of, tmp_path):
    with pytest.raises(StartupError, match=message):
        logprobs(file_of(name).set(key, value).folder(tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "blk.1.attn_q_norm.weight"),
        ("qwen2", "output.bias"),
        ("phi3", "blk.0.attn_qkv.bias"),
        ("qwen3", "blk.0.ffn_up.scale"),
    ],
)
def test_a_tensor_that_nothing_would_read_is_refused(name, tensor, file_of, tmp_path):
    with pytest.raises(StartupError, match=f"has the tensor {tensor}, which is not supported"):
        open_gguf(file_of(name).put(tensor, np.ones(32)).folder(tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen3-moe", "blk.1.ffn_up_exps.weight"),
        ("qwen3", "token_embd.weight"),
        ("qwen3", "output_norm.weight"),
        ("gemma4-small", "rope_freqs.weight"),
        ("phi4-long-rope", "rope_factors_long.weight"),
        ("granite-hybrid", "blk.0.ffn_gate_shexp.weight"),
        ("granite3", "blk.0.ffn_up.weight"),
        ("deepseek-v3", "blk.0.attn_k_b.weight"),
        ("deepseek-v3", "blk.0.attn_v_b.weight"),
    ],
)
def test_a_missing_tensor_is_named_as_in_the_file(name, tensor, file_of, tmp_path):
    (file := file_of(name)).take(tensor)
    with pytest.raises(StartupError, match=f"lacks the tensor {tensor}"):
        logprobs(file.folder(tmp_path))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "bert"}, "has the architecture 'bert'.* qwen3"),
        ({"prism.hadamard.version": 1}, "has rotated weights"),
        ({"tokenizer.ggml.tokens": ["a"] * 97}, r"token_embd\.weight .* has 97 tokens"),
    ],
)
def test_a_model_of_another_kind_is_refused(metadata, message, tmp_path):
    header = read_header(converted("llama", tmp_path))
    with pytest.raises(StartupError, match=message):
        config_of(Header(header.path, header.metadata | metadata, header.tensors))
