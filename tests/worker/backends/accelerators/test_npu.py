"""The npu backend, on a stand-in that asserts torch-npu's documented limits."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest
import torch
import xgrammar

from stanchion_shared.vocabulary.compiled_grammars import pack_grammar, tokenizer_info
from stanchion_shared.vocabulary.token_bytes import read_vocabulary
from stanchion_shared.wire.sequences import GrammarSpec, Sampling
from stanchion_worker.backends.accelerator import checked_backend
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.builtin import choose_npu
from stanchion_worker.checkpoint.assets import read_assets
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.operations import AttentionSpec, Sharpening
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.weight import Floats
from tests.checkpoints import write_llama
from tests.e2e.test_reported_failures import MATH_SCHEMA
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
        torch.testing.assert_close(runner.logits, reference.logits, atol=tolerance, rtol=0)
    assert torch_npu_stand_in.calls == {
        "npu_rms_norm": 7 * 5,
        "npu_swiglu": 7 * 2,
        "npu_rotary_mul": 7 * 4,
        "npu_scatter_pa_kv_cache": 7 * 2,
        "npu_fused_infer_attention_score": 7 * 2,
    }


def test_tables_that_list_more_blocks_than_the_pool_has_are_attended_in_parts(load_fused, folder):
    runners = load_fused(folder, 5), load("portable", folder, block_size=128, kv_cache_bytes=2**23)
    plan = StepPlan([5, 6, 7], [Chunk(256, 1, [0, 1, own]) for own in (2, 3, 4)], [], [0, 1, 2])
    for runner in runners:
        runner.forward(StepPlan(random_tokens(256), [Chunk(0, 256, [0, 1])], [], []))
        runner.forward(plan)
    torch.testing.assert_close(runners[0].logits, runners[1].logits, atol=0.02, rtol=0)
    assert torch_npu_stand_in.calls["npu_fused_infer_attention_score"] == 2 + 3 * 2


def test_every_turn_of_a_chat_hits_the_cache(load_fused, folder):
    rig = scenarios.rig_for(load_fused(folder, 8), step_tokens=16)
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
    starved = scenarios.rig_for(load_fused(folder, 5), speculates=False)
    asked = scenarios.ask_yes_or_no(starved, prompts, 150)
    assert starved.report.num_preemptions
    assert any(map(starved.cached, asked))
    scenarios.check_against_portable(starved, folder, asked, 0.02)
    uncached = scenarios.rig_for(load_fused(folder, 64), caches=False)
    first_answers = [
        uncached.tokens(each) for each in scenarios.ask_yes_or_no(uncached, prompts, 1)
    ]
    assert [starved.tokens(each)[:1] for each in asked] == first_answers


def test_a_strict_schema_is_served_beside_a_stream(load_fused, tmp_path):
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


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"head_dim": 64}, {}, "a head size of 128 or 192, got 64"),
        ({}, {"block_size": 16}, "--block-size 128, got 16"),
        ({}, {"dtype": "float32"}, "16-bit floats"),
    ],
)
def test_shapes_outside_the_limits_use_portable_attention(
    npu, tmp_path, caplog, shape, options, reason
):
    folder = write_llama(tmp_path, dtype=torch.float16, **SHAPE | shape)
    runner = scenarios.load_on(choose_npu, npu, folder, kv_cache_bytes=2**22, **options)
    (warning,) = caplog.messages
    assert reason in warning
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


@pytest.mark.parametrize(
    ("change", "build"),
    [
        ({"score_cap": 30.0}, lambda ops: ops.attention(0)),
        ({"rope_gain": 1.2}, lambda ops: ops.attention(0)),
        ({"rope_frequencies": (1.0,) * 32}, lambda ops: ops.attention(0)),
        ({"sharpening": Sharpening(0.1, 2)}, lambda ops: ops.attention(0)),
        ({}, lambda ops: ops.attention(0, torch.zeros(1))),
        ({}, lambda ops: [ops.attention(0), ops.shared_attention(0)][0]),
    ],
)
def test_what_its_storage_cannot_know_of_is_left_to_portable_attention(npu, change, build):
    from stanchion_worker.backends.npu.backend import NpuBackend

    plain = AttentionSpec(num_heads=1, num_kv_heads=1, head_size=128, rope_frequencies=(1.0,) * 64)
    sizes = {"block_size": 128, "context_length": 8, "max_step_tokens": 8}
    geometry = Geometry(layers=(replace(plain, **change),), weight_dtype=torch.float16, **sizes)
    backend = NpuBackend(geometry, npu, set())
    embed, attend = backend.embedding(Floats(torch.ones(1, 3 * 128))), build(backend)
    torch_npu_stand_in.calls.clear()
    backend.prepare(lambda: attend(embed()), 1)(StepPlan([0, 0], [Chunk(0, 2, [0])], [], []))
    assert not torch_npu_stand_in.calls
    assert backend.arithmetic.count("attention by torch") == 1
