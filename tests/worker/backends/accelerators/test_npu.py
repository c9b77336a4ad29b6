"""The npu backend, on a stand-in that asserts torch-npu's documented limits."""

import json
import random

import pytest
import torch

from stanchion_shared.vocabulary.token_bytes import read_vocabulary
from stanchion_shared.wire.sequences import GrammarSpec, Sampling
from stanchion_worker.backends.accelerator import checked_backend
from stanchion_worker.backends.builtin import choose_npu
from stanchion_worker.checkpoint.assets import read_assets
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.runner import RunnerOptions
from tests.checkpoints import write_llama
from tests.worker.backends.accelerators import scenarios, torch_npu_stand_in
from tests.worker.backends.stepping import load, logits_of, random_tokens
from tests.worker.weights.random_scheme import with_random_codes

SHAPE = {"head_dim": 128, "num_attention_heads": 4, "hidden_size": 64, "intermediate_size": 64}
BLOCK_BYTES = 128 * 2 * 2 * 2 * 128 * 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("npu"), dtype=torch.float16, **SHAPE)


@pytest.fixture
def load_fused(npu):
    """Fails the test if any operation is left to the portable backend."""

    def load_fused(folder, num_blocks, **options):
        pool = {"kv_cache_bytes": num_blocks * BLOCK_BYTES}
        options = {"enforce_eager": True} | options
        runner = scenarios.load_on(choose_npu, npu, folder, **pool, **options)
        assert (runner.traits.backend, runner.traits.block_size) == ("npu", 128)
        assert "by torch" not in runner.traits.arithmetic
        torch_npu_stand_in.calls.clear()
        return runner

    return load_fused


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 0.02),
        ({"dtype": "bfloat16"}, 0.15),
        ({"dtype": "bfloat16", "kv_cache_dtype": "float16"}, 0.15),
    ],
)
def test_ragged_steps_match_the_portable_backend(load_fused, folder, options, tolerance):
    runner = load_fused(folder, 40, max_step_tokens=600, **options)
    reference = load("portable", folder, block_size=128, max_step_tokens=600, kv_cache_bytes=2**25)
    for plan in scenarios.ragged_plans(random.Random(1), 128, 40, 7, 140):
        runner.forward(plan)
        reference.forward(plan)
        torch.testing.assert_close(runner.logits.cpu(), reference.logits, atol=tolerance, rtol=0)
    assert torch_npu_stand_in.calls == {
        "npu_rms_norm": 7 * 5,
        "npu_swiglu": 7 * 2,
        "npu_rotary_mul": 7 * 4,
        "npu_scatter_pa_kv_cache": 7 * 2,
        "npu_fused_infer_attention_score": 7 * 2,
    }


def test_every_turn_of_a_chat_hits_the_cache(load_fused, folder):
    rig = scenarios.rig_for(load_fused(folder, 8, enforce_eager=False), step_tokens=16)
    scenarios.check_against_portable(rig, folder, scenarios.chat_for_six_turns(rig), 0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.02), ("bfloat16", 0.15)])
def test_quantised_weights_feed_the_fused_operations(
    load_fused, tmp_path, monkeypatch, dtype, tolerance
):
    folder = with_random_codes(write_llama(tmp_path, **SHAPE), monkeypatch)
    rig = scenarios.rig_for(load_fused(folder, 8, dtype=dtype), step_tokens=16)
    scenarios.check_against_portable(rig, folder, scenarios.chat_for_six_turns(rig), tolerance)
    assert torch_npu_stand_in.calls["npu_swiglu"]


def test_bulk_answers_in_a_starved_pool_equal_those_without_a_cache(load_fused, folder):
    prompts = scenarios.bulk_prompts(8, 130)
    starved = scenarios.rig_for(load_fused(folder, 5, enforce_eager=False), speculates=False)
    asked = scenarios.ask_yes_or_no(starved, prompts, 150)
    assert starved.report.num_preemptions
    assert any(map(starved.cached, asked))
    scenarios.check_against_portable(starved, folder, asked, 0.02)
    uncached = scenarios.rig_for(load_fused(folder, 64), caches=False)
    first_answers = [
        uncached.tokens(each) for each in scenarios.ask_yes_or_no(uncached, prompts, 1)
    ]
    assert [starved.tokens(each)[:1] for each in asked] == first_answers


@scenarios.on_the_npu_stand_in  # a card's machine may have neither xgrammar nor the tokenizer
def test_a_strict_schema_is_served_beside_a_stream(load_fused, tmp_path):
    import jsonschema
    import xgrammar

    from stanchion_shared.vocabulary.compiled_grammars import pack_grammar, tokenizer_info
    from tests.e2e.test_reported_failures import MATH_SCHEMA

    folder = write_llama(tmp_path, with_tokenizer=True, dtype=torch.float16, **SHAPE)
    assets = read_assets(folder, 49152, None)
    grammar = GrammarSpec("json_schema", json.dumps(MATH_SCHEMA))
    compiler = xgrammar.GrammarCompiler(tokenizer_info(assets), max_threads=1)
    blob = pack_grammar(compiler.compile_json_schema(grammar.source, any_whitespace=False))
    runner = load_fused(folder, 8, max_step_tokens=32)
    rig = scenarios.rig_for(runner, assets=assets, grammar_blobs={grammar: blob}, step_tokens=32)
    pieces = read_vocabulary(assets).token_bytes
    # Random weights would never close a string.
    closing = Sampling(logit_bias={pieces.index(b'"'): 30.0, pieces.index(b"]"): 30.0})
    stream = rig.add(random_tokens(20), 30)
    answer = rig.run(random_tokens(40), 200, grammar=grammar, sampling=closing)
    assert (rig.finish_reason(answer), len(rig.tokens(stream))) == ("stop", 30)
    text = b"".join(pieces[token_id] for token_id in rig.tokens(answer)[:-1])
    jsonschema.validate(json.loads(text), MATH_SCHEMA)


def test_a_chat_hits_the_cache_in_blocks_too_small_for_the_fused_attention(npu, folder, caplog):
    runner = scenarios.load_on(choose_npu, npu, folder, kv_cache_bytes=2**22, block_size=16)
    (warning,) = caplog.messages
    assert "--block-size that is a multiple of 128, got 16" in warning
    torch_npu_stand_in.calls.clear()
    rig = scenarios.rig_for(runner)
    scenarios.check_against_portable(rig, folder, scenarios.chat_for_six_turns(rig), 0.02)
    assert set(torch_npu_stand_in.calls) == {"npu_rms_norm", "npu_swiglu"}


def test_a_plug_in_whose_cache_takes_no_pool_keeps_its_attention(npu, folder):
    from stanchion_worker.backends.npu.backend import NpuBackend

    class PlugIn(NpuBackend):
        def allocate_cache(self, num_blocks):
            super().allocate_cache(num_blocks)

    options = RunnerOptions(folder=folder, block_size=128, kv_cache_bytes=2**22)
    runner = ModelRunner(options, lambda geometry: checked_backend(PlugIn, geometry, npu))
    torch_npu_stand_in.calls.clear()
    logits_of(runner, random_tokens(5))
    assert torch_npu_stand_in.calls["npu_fused_infer_attention_score"] == 2


@scenarios.on_the_npu_stand_in
def test_an_operation_that_means_something_else_is_caught_at_start(
    npu, folder, monkeypatch, caplog
):
    swiglu = torch_npu_stand_in.npu_swiglu
    monkeypatch.setattr(torch_npu_stand_in, "npu_swiglu", lambda x: swiglu(x.flip(1)).flip(1))
    runner = scenarios.load_on(choose_npu, npu, folder, kv_cache_bytes=2**22)
    (warning,) = caplog.messages
    assert "swiglu failed its self-check" in warning
    expected = logits_of(load("portable", folder, kv_cache_bytes=2**22), random_tokens(20))
    torch.testing.assert_close(logits_of(runner, random_tokens(20)), expected, atol=0.02, rtol=0)
