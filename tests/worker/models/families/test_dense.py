"""Gemma, Mistral 3, Phi and Qwen3-VL compute what transformers does, however they are published."""

import json
import logging
import re
import shutil
from functools import cache, partial

import pytest
import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.text_part import is_of_tower
from stanchion_worker.models.loading import read_spec
from stanchion_worker.runner import RunnerOptions
from tests.architectures import UNSET, reference_logprobs, with_config, with_tensors
from tests.quantised import write_compressed_tensors
from tests.worker.backends.stepping import load, logits_of
from tests.worker.models import proof
from tests.worker.models.families.tiny_dense import GLOBAL, LOCAL, LONG_ROPE, MODELS, write

TOKENS = proof.TOKENS
TEXT_ONLY = [name for name, (_, sizes) in MODELS.items() if "wrapper" not in sizes]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return cache(lambda name: write(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: shutil.copytree(originals(name), tmp_path / name)


def spec_of(folder, **options):
    return read_spec(RunnerOptions(folder=folder, **options))


def logits(folder, tokens=TOKENS, **options):
    options = {"kv_cache_dtype": "float32", "kv_cache_bytes": 2**23} | options
    return logits_of(load("portable", folder, **options), tokens)


def error(folder, tokens=TOKENS, **options):
    actual = logits(folder, tokens, **options).log_softmax(1)
    return (actual - reference_logprobs(folder, tokens)).abs().max()


def with_text_config(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())["text_config"] | changes
    return with_config(folder, text_config={key: x for key, x in fields.items() if x is not UNSET})


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_transformers_cold_cached_batched_and_on_two_ranks(originals, name):
    proof.assert_matches_transformers(originals(name))


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_on_cpu_no_batching_changes_a_bit(originals, name):
    proof.assert_same_bits_on_cpu(originals(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXT_ONLY)
def test_it_runs_on_four_ranks_on_an_npu_and_quantised(originals, name):
    proof.assert_matches_transformers(originals(name), ("cpu",), num_ranks=4)
    proof.assert_close_on("npu", originals(name))
    proof.assert_same_bits_on_cpu(originals(name), quantization="int8")


@pytest.mark.parametrize("name", ["gemma4-small", "phi4-long-rope"])
def test_a_w8a8_checkpoint_is_near_its_float_twin(originals, name, tmp_path):
    folder = write_compressed_tensors(originals(name), tmp_path / "int8", tmp_path / "twin")
    assert "int8_linear" in spec_of(folder).operations
    errors = logits(folder).log_softmax(1) - reference_logprobs(tmp_path / "twin", TOKENS)
    assert errors.abs().mean(1).median() < 0.1


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", ""])
def test_the_text_part_is_found_under_any_prefix_and_the_tower_is_not_read(copy_of, prefix):
    def change(tensors):
        """A tower in float32 would widen the whole model, if it counted."""
        text = r"^(model\.)?language_model\.(model\.)?"
        assert any(map(is_of_tower, tensors))
        return {
            re.sub(text, prefix, name): x.float() * torch.nan if is_of_tower(name) else x
            for name, x in tensors.items()
        }

    expected = logits(folder := copy_of("gemma3-tower"))
    assert torch.equal(logits(with_tensors(folder, change)), expected)
    assert spec_of(folder).weight_dtype == torch.bfloat16


def test_the_outer_config_says_whether_the_table_is_tied_and_how_it_is_quantised(copy_of):
    expected = logits(folder := copy_of("ministral3-tower"))
    assert torch.equal(logits(with_text_config(folder, tie_word_embeddings=UNSET)), expected)
    with pytest.raises(StartupError, match="quantised with hqq"):
        spec_of(with_config(folder, quantization_config={"quant_method": "hqq"}))


def test_an_output_layer_of_its_own_is_used_although_the_config_says_tied(copy_of):
    assert error(with_config(copy_of("mistral-small-tower"), tie_word_embeddings=True)) < 0.001


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_an_output_layer_of_its_own_is_used_although_the_table_has_another_type(copy_of, module):
    def change(tensors):
        return {name: x.float() if module in name else x for name, x in tensors.items()}

    folder = with_config(copy_of("mistral-small-tower"), tie_word_embeddings=True)
    assert error(with_tensors(folder, change)) < 0.001


def test_mistral_3_as_written_for_transformers_4_keeps_its_theta(copy_of):
    folder, scaling = copy_of("ministral3"), MODELS["ministral3"][1]["rope_parameters"]
    with_config(folder, rope_parameters=UNSET, rope_scaling=scaling, rope_theta=1e8)
    assert error(folder) < 0.001


def test_mistral_3_has_its_own_rope_by_default(copy_of):
    assert error(with_config(copy_of("ministral3"), rope_parameters=UNSET)) < 0.001


@pytest.mark.parametrize("is_empty", [True, False])
def test_a_rope_scaling_that_adds_nothing_leaves_the_rope_as_it_is(copy_of, is_empty):
    scaling = {} if is_empty else MODELS["gemma3"][1]["rope_parameters"]
    assert error(with_config(copy_of("gemma3"), rope_scaling=scaling)) < 0.001


def test_gemma_3_as_written_for_transformers_4(copy_of):
    folder = with_text_config(
        copy_of("gemma3-tower"),
        **dict.fromkeys(["layer_types", "rope_parameters", "hidden_activation"], UNSET),
        _sliding_window_pattern=UNSET,
        sliding_window_pattern=3,
        rope_local_base_freq=200.0,
        rope_scaling={"rope_type": "linear", "factor": 4.0},
    )
    assert [bool(x.window) for x in spec_of(folder).layers] == [True, True, False]
    assert error(folder) < 0.001


def test_gemma_2_as_written_for_transformers_4(copy_of):
    old = {
        "layer_types": UNSET,
        "rope_parameters": UNSET,
        "rope_theta": 500.0,
        "hidden_act": "gelu",
    }
    assert error(with_config(copy_of("gemma2"), **old)) < 0.001


def test_gemma_4_as_first_published_names_its_global_heads(copy_of):
    expected = logits(folder := copy_of("gemma4-keys-as-values-tower"))
    old = {"global_head_dim": 64, "num_global_key_value_heads": 1, "per_layer_config": UNSET}
    assert torch.equal(logits(with_text_config(folder, **old)), expected)


def test_a_layer_that_shares_a_cache_has_none_of_its_own(originals):
    assert [x.head_size for x in spec_of(originals("gemma4-small")).layers] == [32, 64, 32, 64]


def test_qwen3_vl_as_published_has_its_experts_transposed(copy_of):
    def stacked(tensors, is_transposed):
        def turned(name, x):
            size = 40 if name.endswith("down_proj") else 96  # of the inputs
            return x.mT if x.ndim == 3 and (x.shape[1] == size) != is_transposed else x

        return {name: turned(name, x) for name, x in tensors.items()}

    folder = copy_of("qwen3-vl-moe")
    for is_transposed in (True, False):
        assert error(with_tensors(folder, partial(stacked, is_transposed=is_transposed))) < 0.001


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_phi_as_written_for_transformers_4(copy_of, kind):
    expected = logits(folder := copy_of("phi4-long-rope"))
    factors = {name: LONG_ROPE[name] for name in ("short_factor", "long_factor")}
    old = {"rope_parameters": UNSET, "partial_rotary_factor": 0.75, "rope_theta": 10_000.0}
    with_config(folder, **old, rope_scaling={"type": kind} | factors)
    assert torch.equal(logits(folder), expected)


def test_long_rope_takes_its_factors_from_the_served_context_and_says_so(originals, caplog):
    folder, head = originals("phi4-long-rope"), TOKENS[:64]
    caplog.set_level(logging.INFO)
    assert error(folder, head, max_model_len=64) < 0.001
    assert "short factors" in caplog.text
    # A short prompt is computed as the start of a long one, so it may become one.
    as_start = reference_logprobs(folder, TOKENS)[:64]
    assert (logits(folder, head, max_model_len=65).log_softmax(1) - as_start).abs().max() < 0.001
    assert "long factors" in caplog.text
    traits = [load("portable", folder, max_model_len=n).traits for n in (63, 64, 65, None)]
    assert [x.arithmetic == traits[0].arithmetic for x in traits] == [True, True, False, False]
    assert traits[2].arithmetic == traits[3].arithmetic


@pytest.mark.parametrize(
    ("name", "changes", "complaint"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"layer_types": [LOCAL, "chunked_attention", GLOBAL]}, "'chunked_attention'"),
        ("gemma4-small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-small", {"num_kv_shared_layers": 5}, "no earlier one of its kind"),
        ("gemma4-small", {"vocab_size_per_layer_input": 500}, "vocab_size_per_layer_input"),
        ("gemma4-small", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
        ("gemma4-experts", {"top_k_experts": None}, "needs num_experts"),
        ("ministral3", {"model_type": "mistral4"}, "text part of type 'mistral4'"),
        ("phi4-long-rope", {"rope_parameters": LONG_ROPE | {"long_factor": [1]}}, "long_factor"),
        ("phi3-window", {"rope_parameters": {"partial_rotary_factor": 0.1}}, "rotate 3 of"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(copy_of, name, changes, complaint):
    with pytest.raises(StartupError, match=complaint):
        spec_of(with_config(copy_of(name), **changes))
