"""The recurrent hybrids compute what transformers does, from checkpoints as they are published."""

import functools
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stanchion_shared.errors import StartupError
from stanchion_worker.models.loading import read_spec
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.w8a8 import W8A8
from tests.architectures import UNSET, reference_logprobs, tiny_model, with_config, with_tensors
from tests.quantised import write_compressed_tensors
from tests.worker.backends.stepping import load, logits_of
from tests.worker.models import proof
from tests.worker.models.families.tiny_hybrids import FAMILIES, VARIANTS, write_hybrid
from tests.worker.ranks.threaded_group import ThreadedGroup

_OLD_ROPE = {"rope_parameters": UNSET, "rope_scaling": None}
# From what transformers saves today to what the publishers wrote.
PUBLISHED = {
    "qwen3-next": _OLD_ROPE
    | {"rope_theta": 10_000, "partial_rotary_factor": 0.25}
    | {"layer_types": UNSET, "full_attention_interval": 2},
    "qwen3.5": {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []},
    "granite": _OLD_ROPE
    | {"layer_types": ["mamba", "attention", "mamba"], "time_step_limit": UNSET}
    | {"normalization_function": "rmsnorm"},
    "nemotron": {"layers_block_type": UNSET, "hybrid_override_pattern": "M-*M-"}
    | {"num_hidden_layers": 5, "head_dim": UNSET, "attention_head_dim": 32}
    | {"time_step_limit": [0.0, math.inf], "time_step_min": 0.5},
    "nemotron-moe": {"layers_block_type": ["mamba", "moe", "attention", "moe", "mamba"]},
    "lfm2": _OLD_ROPE
    | {"rope_theta": 1e6, "layer_types": UNSET, "full_attn_idxs": [1]}
    | {"intermediate_size": UNSET, "block_ff_dim": 200, "tie_word_embeddings": UNSET},
    "lfm2-moe-biases": {"tie_word_embeddings": UNSET, "tie_embedding": False},
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: write_hybrid(tmp_path_factory.mktemp("hybrid"), name))


@pytest.fixture
def copy_of(folder_of, tmp_path):
    return lambda name: shutil.copytree(folder_of(name), tmp_path / name)


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_logprobs_match_transformers_cold_cached_batched_and_on_two_ranks(folder_of, name):
    proof.assert_matches_transformers(folder_of(name))


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_batching_drafts_and_the_cache_change_no_bit(folder_of, name):
    proof.assert_same_bits_on_cpu(folder_of(name))


@pytest.mark.parametrize("name", ["qwen3-next", "granite-dense-rope-biases", "nemotron"])
def test_three_ranks_share_two_groups_or_divide_four(folder_of, name):
    proof.assert_matches_transformers(folder_of(name), ("cpu",), num_ranks=3)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_npu_backend_runs_it(folder_of, name):
    proof.assert_close_on("npu", folder_of(name))


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "granite", "nemotron"])
def test_a_state_alone_carries_a_token_far_enough_for_a_wrong_one_to_show(copy_of, name):
    folder = with_tensors(
        copy_of(name), lambda tensors: {k: x * ("o_proj" not in k) for k, x in tensors.items()}
    )
    runner = load("cpu", folder, kv_cache_bytes=2**23)
    one, other = (logits_of(runner, [first, *proof.TOKENS]) for first in (3, 4))
    assert (one - other)[100:].abs().max() > proof.TOLERANCE


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_as_published_gives_the_same_model(folder_of, copy_of, name):
    published = with_config(copy_of(name), **PUBLISHED[name])
    actual, expected = (
        logits_of(load("cpu", folder, kv_cache_bytes=2**23), proof.TOKENS)
        for folder in (published, folder_of(name))
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "renames"),
    [
        (
            "qwen3.5-moe-tower",
            {"language_model.": "language_model." * 3, ".visual.": ".language_model.visual."},
        ),
        ("nemotron", {"backbone.embeddings.": "backbone.embedding."}),
    ],
)
def test_a_fine_tune_is_read_as_earlier_transformers_misnamed_it(folder_of, copy_of, name, renames):
    def change(tensors):
        for old, new in renames.items():
            assert any(old in key for key in tensors)
            tensors = {key.replace(old, new): x for key, x in tensors.items()}
        return tensors

    actual, expected = (
        logits_of(load("cpu", folder, kv_cache_bytes=2**23), proof.TOKENS)
        for folder in (with_tensors(copy_of(name), change), folder_of(name))
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", ["qwen3.5-moe-tower", "granite", "nemotron-moe"])
def test_experts_are_also_read_in_stacks_as_transformers_holds_them(folder_of, copy_of, name):
    """That is how Qwen3.5's are published."""
    model_type, fields = (FAMILIES | VARIANTS)[name]
    stacked, tensors = copy_of(name), tiny_model(model_type, **fields).state_dict()
    assert any(key.endswith(".experts.down_proj") for key in tensors)
    save_file(tensors, stacked / "model.safetensors")
    expected = reference_logprobs(folder_of(name), proof.TOKENS)
    proof.assert_matches_transformers(stacked, ("cpu",), expected=expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_int8_weights_stay_close_and_change_no_bit_with_the_batch(folder_of, tmp_path, name):
    w8a8 = write_compressed_tensors(folder_of(name), tmp_path / "w8a8", tmp_path / "twin")
    assert read_spec(RunnerOptions(folder=w8a8)).num_weights[W8A8]
    expected = reference_logprobs(folder_of(name), proof.TOKENS)
    for folder, options in ((w8a8, {}), (folder_of(name), {"quantization": "int8"})):
        actual = logits_of(ThreadedGroup("cpu", folder, 2, **options), proof.TOKENS).log_softmax(1)
        assert (actual - expected).abs().median() < 0.1 * expected.std()
        proof.assert_same_bits_on_cpu(folder, **options)


def test_a_w8a8_delta_net_may_keep_its_decays_in_floats(folder_of, tmp_path):
    w8a8 = write_compressed_tensors(folder_of("qwen3.5"), tmp_path / "w8a8", tmp_path / "twin")
    floats = load_file(folder_of("qwen3.5") / "model.safetensors")
    kept = {key: x for key, x in floats.items() if "in_proj_a" in key or "in_proj_b" in key}
    scales = {f"{key}_scale" for key in kept}
    with_tensors(w8a8, lambda tensors: {x: tensors[x] for x in tensors.keys() - scales} | kept)
    actual = logits_of(load("cpu", w8a8, kv_cache_bytes=2**23), proof.TOKENS).log_softmax(1)
    expected = reference_logprobs(folder_of("qwen3.5"), proof.TOKENS)
    assert kept
    assert (actual - expected).abs().median() < 0.1 * expected.std()


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "6 heads in 4 groups"),
        ("qwen3.5", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim"),
        ("qwen3.5", {"num_hidden_layers": 1}, "without attention"),
        ("granite", {"num_hidden_layers": 1}, "without attention"),
        ("granite", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("granite", {"normalization_function": "layernorm"}, "normalization_function"),
        ("nemotron", {"layers_block_type": ["mamba", "mlp"]}, "without attention"),
        ("nemotron", {"hybrid_override_pattern": "M-X"}, "hybrid_override_pattern"),
        ("nemotron", {"sliding_window": 64}, "sliding_window"),
        ("nemotron-moe", {"n_shared_experts": 2}, "n_shared_experts"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention"),
        ("lfm2", {"num_hidden_layers": 1}, "without attention"),
    ],
)
def test_what_cannot_be_computed_is_refused_with_the_reason(copy_of, name, changes, reason):
    with pytest.raises(StartupError, match=reason):
        read_spec(RunnerOptions(folder=with_config(copy_of(name), **changes)))
