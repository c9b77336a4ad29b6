"""DeepSeek-V2 and V3.2, GLM-4 MoE, MiniMax-M2, Mixtral, gpt-oss and Llama 4."""

import functools
import json
import shutil

import pytest
import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.models.loading import read_spec
from stanchion_worker.runner import RunnerOptions
from tests.architectures import UNSET, YARN, reference_logprobs, with_config
from tests.quantised import write_msmodelslim
from tests.worker.backends.stepping import load, logits_of
from tests.worker.models import proof
from tests.worker.models.families.tiny_experts import NUM_PICKED, VARIANTS, write_variant

ONE_OF_EACH = [
    "deepseek-v2",
    "deepseek-v3.2",
    "glm",
    "minimax",
    "mixtral",
    "gpt-oss",
    "llama4-scout",
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: write_variant(tmp_path_factory.mktemp("model"), name))


@pytest.fixture
def changed(folder_of, tmp_path):
    """A copy of a variant, with other settings."""
    return lambda name, **changes: with_config(
        shutil.copytree(folder_of(name), tmp_path / "copy"), **changes
    )


def portable_logits(folder, **options):
    return logits_of(load("portable", folder, kv_cache_bytes=2**24, **options), proof.TOKENS)


@pytest.mark.parametrize("name", VARIANTS)
def test_logprobs_match_transformers(folder_of, name):
    proof.assert_matches_transformers(folder_of(name))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_batching_changes_no_bit_on_cpu(folder_of, name):
    proof.assert_same_bits_on_cpu(folder_of(name))


@pytest.mark.slow
@pytest.mark.parametrize("num_ranks", [3, 4])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_ranks_may_be_uneven_or_outnumber_the_kv_heads(folder_of, name, num_ranks):
    proof.assert_matches_transformers(folder_of(name), ("cpu",), num_ranks=num_ranks)


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_npu_is_close_to_portable(folder_of, name):
    proof.assert_close_on("npu", folder_of(name))


@pytest.mark.slow
@pytest.mark.parametrize("is_w8a8", [False, True], ids=["quantised-at-load", "w8a8"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_int8_weights_stay_close_and_batching_changes_no_bit(folder_of, tmp_path, name, is_w8a8):
    folder, options = folder_of(name), {} if is_w8a8 else {"quantization": "int8"}
    expected = reference_logprobs(folder, proof.TOKENS)
    if is_w8a8:
        folder = write_msmodelslim(folder, tmp_path / "w8a8")
    logprobs = logits_of(load("cpu", folder, **options), proof.TOKENS).log_softmax(1)
    # Any rounding tips a few tokens to other experts, and a random indexer to other picks for most.
    errors = (logprobs - expected).abs().mean(1)[: NUM_PICKED if name == "deepseek-v3.2" else None]
    assert 1e-4 < errors.median() < 0.08
    proof.assert_same_bits_on_cpu(folder, **options)


@pytest.mark.parametrize("name", ["gpt-oss", "mixtral", "deepseek-v2"])
def test_the_self_check_is_told_of_sinks_only_where_there_are_some(folder_of, name):
    operations = read_spec(RunnerOptions(folder=folder_of(name))).operations
    assert ("attention_sinks" in operations) == (name == "gpt-oss")


def test_an_indexer_that_picks_every_token_changes_the_result_only_after_its_limit(
    folder_of, changed
):
    sparse = portable_logits(folder_of("deepseek-v3.2"))
    full = portable_logits(changed("deepseek-v3.2", index_topk=2048))
    differences = (sparse - full).abs().amax(1)
    assert differences[:NUM_PICKED].max() < 1e-4
    assert differences[NUM_PICKED:].median() > 0.1


def as_before_transformers_5(folder):
    """The settings that say of rope what `rope_parameters` says."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("text_config", config)["rope_parameters"]
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    rope.pop("partial_rotary_factor", None)
    scaling = None if kind == "default" else rope | {"type": kind}
    return {"rope_parameters": UNSET, "rope_theta": theta, "rope_scaling": scaling}


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("deepseek-v2", {"scoring_func": "softmax", "moe_layer_freq": 1, "head_dim": UNSET}),
        (
            "deepseek-v3.2",
            {"layer_types": UNSET, "mlp_layer_types": UNSET, "topk_method": "noaux_tc"},
        ),
        ("glm", {"partial_rotary_factor": 0.5, "num_nextn_predict_layers": 1}),
        (
            "minimax",
            {"partial_rotary_factor": UNSET, "attn_type_list": [1, 1, 1], "sliding_window": None},
        ),
        ("mixtral", {"head_dim": 32}),
        ("gpt-oss", {"layer_types": UNSET, "swiglu_alpha": UNSET}),
        (
            "llama4-maverick",
            {"no_rope_layers": [], "attn_temperature_tuning": 4}
            | dict.fromkeys(("moe_layers", "layer_types"), UNSET),
        ),
    ],
)
def test_settings_as_they_were_published_give_the_same_logits(folder_of, changed, name, published):
    older = changed(name, **as_before_transformers_5(folder_of(name)) | published)
    assert torch.equal(portable_logits(older), portable_logits(folder_of(name)))


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek-v2", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek-v2", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v3.2", {"index_head_dim": 8}, "index_head_dim is 8"),
        ("deepseek-v3.2", {"layer_types": ["full_attention"] * 3}, "'full_attention'"),
        ("deepseek-v3.2", {"mlp_layer_types": ["dense"]}, "mlp_layer_types lacks layer 1"),
        ("minimax", {"attn_type_list": [1, 0, 1]}, "attn_type_list"),
        ("minimax", {"sliding_window": 64}, "sliding_window"),
        ("minimax", {"use_qk_norm": False}, "use_qk_norm"),
        ("minimax", {"use_routing_bias": False}, "use_routing_bias"),
        ("minimax", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("minimax", {"shared_intermediate_size": 40}, "shared_intermediate_size"),
        ("mixtral", {"num_experts_per_tok": 7}, "chooses 7 of 6 experts"),
        ("mixtral", {"rope_scaling": YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ("gpt-oss", {"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ("gpt-oss", {"intermediate_size": 64}, r"gate_up_proj\[0\] has shape \[96, 192\]"),
        ("llama4-maverick", {"no_rope_layers": [1]}, "no_rope_layers lacks layer 1"),
        ("llama4-maverick", {"num_experts_per_tok": 0}, "chooses 0 of 4 experts"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(changed, name, changes, complaint):
    with pytest.raises(StartupError, match=complaint):
        load("portable", changed(name, **changes))
