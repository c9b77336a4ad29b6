"""`--kv-cache-dtype fp8` on the cpu and portable backends."""

import codecs
import this as zen
from dataclasses import replace
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer

from stanchion_worker.backends import kv_format
from stanchion_worker.backends.self_check import find_faults
from stanchion_worker.operations import AttentionSpec, Indexer
from stanchion_worker.plan import BlockCopy, Chunk, StepPlan, Window
from tests.architectures import reference_logprobs
from tests.checkpoints import smollm2_folder, write_qwen2
from tests.worker.backends.cpu.sequences import (
    NUM_TOKENS,
    assert_right_and_invariant,
    geometry_of,
    native,
    portable,
    prepare,
    relative_error,
    run_sequences,
)
from tests.worker.backends.cpu.test_attention import FREQUENCIES, OTHER, PLAIN, attend_with
from tests.worker.backends.stepping import load, logits_of
from tests.worker.models import proof
from tests.worker.models.families import tiny_dense
from tests.worker.models.families.tiny_experts import write_variant
from tests.worker.models.families.tiny_hybrids import write_hybrid
from tests.worker.ranks.threaded_group import ThreadedGroup

# Two whole groups of channels, and a part of one.
LATENT = AttentionSpec(
    num_heads=3, num_kv_heads=1, head_size=144, rope_frequencies=FREQUENCIES[:8], latent_size=128
)
INDEXED = replace(LATENT, indexer=Indexer(2, 80, 30))
SPECS = {
    "runs of 16": replace(PLAIN, window=Window(21)),
    "runs of 32": replace(PLAIN, head_size=96, score_cap=3.0),
    "runs of 64": replace(PLAIN, head_size=128, window=Window(200, is_fixed=True)),
    "latent": replace(LATENT, window=Window(270)),
}
TOLERANCE = kv_format.attention_tolerance("fp8")
BACKENDS = {"cpu": partial(native, instruction_set="generic"), "portable": portable}


def results(make_backend, spec, build, inputs, cache_type="fp8"):
    geometry = geometry_of(layers=(spec,) * 3, cache_type=cache_type)
    return run_sequences(prepare(make_backend(geometry), build, inputs), geometry)


def mean_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", SPECS)
def test_it_rounds_as_the_portable_one_does_and_ignores_its_batch(instruction_set, name):
    spec = SPECS[name]
    geometry = geometry_of(layers=(OTHER, spec, spec), cache_type="fp8")
    build, inputs = attend_with(spec)
    assert_right_and_invariant(geometry, instruction_set, build, inputs, TOLERANCE)
    actual = results(partial(native, instruction_set=instruction_set), spec, build, inputs)
    # Far less than the rounding itself, so the two hold the same codes.
    assert mean_error(actual, results(portable, spec, build, inputs)) < 0.001
    assert 0.003 < mean_error(actual, results(portable, spec, build, inputs, "float32")) < 0.02


def test_an_indexer_picks_what_it_does_from_floats(instruction_set):
    build, inputs = attend_with(INDEXED)
    # Merits are equal or far apart. They come from a channel that is spread, and one that is not.
    inputs[2:] = [x.abs().ceil() for x in inputs[2:]]
    inputs[3][:] = 0
    inputs[3][:, 63] = torch.arange(NUM_TOKENS) % 3
    inputs[3][:, 79] = torch.arange(NUM_TOKENS) % 2 * 40
    geometry = geometry_of(layers=(OTHER, INDEXED, INDEXED), cache_type="fp8")
    assert_right_and_invariant(geometry, instruction_set, build, inputs, TOLERANCE)
    exact = results(portable, INDEXED, build, inputs, "float32")
    assert mean_error(results(portable, INDEXED, build, inputs), exact) < 0.02


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_large_channel_does_not_drown_a_keys_others(backend):
    spec = replace(PLAIN, head_size=64)
    build, (qkv,) = attend_with(spec)
    qkv.view(NUM_TOKENS, 8, 64)[:, 4:6, -1] += 100
    exact = results(portable, spec, build, [qkv], "float32")
    # Without the transform it is 0.18.
    assert mean_error(results(BACKENDS[backend], spec, build, [qkv]), exact) < 0.05


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_large_rotated_part_does_not_drown_its_latent(backend):
    build, (queries, latents) = attend_with(LATENT)
    latents[:, 128:] *= 100
    queries.view(NUM_TOKENS, 3, -1)[..., 12:] /= 100
    exact = results(portable, LATENT, build, [queries, latents], "float32")
    assert mean_error(results(BACKENDS[backend], LATENT, build, [queries, latents]), exact) < 0.02


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [0, 1e-12, 1e12])
def test_keys_and_values_of_any_size_are_as_exact(backend, size):
    build, (qkv,) = attend_with(PLAIN)
    expected = results(BACKENDS[backend], PLAIN, build, [qkv]) * size
    qkv[:, : 4 * 48] /= size or 1
    qkv[:, 4 * 48 :] *= size
    actual = results(BACKENDS[backend], PLAIN, build, [qkv])
    assert (actual - expected).abs().max() <= TOLERANCE * expected.abs().max()


def test_a_latents_score_cannot_overflow(instruction_set):
    """Query and key are parallel, and rounding lengthens the key as much as it can."""
    spec = replace(LATENT, num_heads=1, head_size=64, latent_size=64, rope_frequencies=())
    long = kv_format.spread(torch.tensor([127.0] + [16.505] * 63), 64)
    latents = torch.stack([long, long * 0] * (NUM_TOKENS // 2) + [long])
    identity = torch.eye(64)[None]
    inputs = [long.repeat(NUM_TOKENS, 1), latents]

    def build(ops):
        return ops.latent_attention(2, identity, identity)

    actual = results(partial(native, instruction_set=instruction_set), spec, build, inputs)
    assert mean_error(actual[:70], inputs[0][:70]) < 0.03


@pytest.mark.parametrize("spec", [PLAIN, LATENT], ids=["heads", "latent"])
def test_nan_spoils_just_the_tokens_that_see_it(instruction_set, spec):
    spec = replace(spec, window=Window(21))
    attend = partial(results, partial(native, instruction_set=instruction_set), spec)
    build, inputs = attend_with(spec)
    clean = attend(build, inputs)
    inputs[-1][250] = torch.nan
    actual = attend(build, inputs)
    assert actual[250:271].isnan().all()
    assert torch.equal(actual[:250], clean[:250])
    assert torch.equal(actual[271:], clean[271:])


@pytest.mark.parametrize("fallbacks", [set(), {"attention"}])
@pytest.mark.parametrize("first", [OTHER, None], ids=["shared pool", "own pool"])
@pytest.mark.parametrize("spec", [PLAIN, INDEXED], ids=["heads", "indexer"])
def test_a_copy_takes_the_scales_along(spec, first, fallbacks):
    geometry = geometry_of(layers=(first or spec, spec, spec), cache_type="fp8")
    run = prepare(native(geometry, "generic", fallbacks=fallbacks), *attend_with(spec))

    def chunk(start, count, block):
        return Chunk(start, count, [9], ([block],)) if first else Chunk(start, count, [block])

    expected = run(StepPlan(list(range(20)), [chunk(0, 10, 1), chunk(0, 10, 2)], [], []))
    actual = run(StepPlan([9], [chunk(9, 1, 2)], [BlockCopy(1, 2, 9)], []))
    assert relative_error(actual, expected[[9]]) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "spec",
    [
        replace(PLAIN, head_size=64),
        replace(LATENT, head_size=576, latent_size=560, indexer=Indexer(2, 128, 9)),
    ],
    ids=["heads", "indexer"],
)
def test_a_block_takes_about_half_the_memory(backend, spec):
    narrow, wide = (
        BACKENDS[backend](geometry_of(layers=(spec,), cache_type=each)).block_bytes
        for each in ("fp8", "float16")
    )
    assert 0.5 < narrow / wide < 0.54


def faults_of(make_backend):
    specs = (
        replace(PLAIN, head_size=128, window=Window(4096), score_cap=50.0),
        replace(LATENT, indexer=Indexer(2, 128, 2048)),
    )
    geometry = geometry_of(layers=specs, cache_type="fp8", operations={"attention"})
    return find_faults(lambda sizes, _: make_backend(sizes), geometry, 0.002)


def test_the_self_check_passes(instruction_set):
    assert faults_of(partial(native, instruction_set=instruction_set)) == {}


@pytest.mark.parametrize(
    ("layer", "change"),
    [(0, {"window": Window(101)}), (0, {"score_cap": 2.5}), (1, {"indexer": Indexer(2, 128, 62)})],
)
def test_the_self_check_still_notices_a_small_mistake(layer, change):
    def mistaken(geometry):
        specs = list(geometry.layers[:2])
        specs[layer] = replace(specs[layer], **change)
        return native(replace(geometry, layers=(*specs, *specs)), "generic")

    assert "differs" in faults_of(mistaken)["attention"]


POOL = {"kv_cache_bytes": 2**24}
FAMILIES = {
    "qwen2": write_qwen2,
    "shared layers": partial(tiny_dense.write, name="gemma4-small"),
    "states": partial(write_hybrid, name="qwen3.5"),
    "sinks": partial(write_variant, name="gpt-oss"),
    "indexer": partial(write_variant, name="deepseek-v3.2"),
}


@pytest.mark.parametrize(
    "family",
    ["states", *(pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES if x != "states")],
)
def test_a_model_gives_the_same_bits_and_is_near_its_float_cache(tmp_path, caplog, family):
    folder = FAMILIES[family](tmp_path)
    proof.assert_same_bits_on_cpu(folder, kv_cache_dtype="fp8")
    runners = [
        *(load("portable", folder, kv_cache_dtype=x, **POOL) for x in ("auto", "float16", "fp8")),
        ThreadedGroup("cpu", folder, 2, kv_cache_dtype="fp8", **POOL),
    ]
    # Too few tokens for the indexer to leave one out, which a rounding could tip.
    exact, *others = (logits_of(runner, proof.TOKENS[:37]) for runner in runners)
    half, *rounded = ((x - exact).norm(dim=1).median() for x in others)
    # Models differ in how much they magnify a rounding. That of int8 is 30 times float16's.
    assert all(half < error < 45 * half for error in rounded)
    assert "self-check" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_smollm2_keeps_its_distribution(backend):
    folder = smollm2_folder()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = tokenizer.encode(codecs.decode(zen.s, "rot13")).ids
    expected = reference_logprobs(folder, tokens)
    actual = logits_of(load(backend, folder, kv_cache_dtype="fp8"), tokens).log_softmax(1)
    # Without the transform it is 0.009, and with E4M3 0.04.
    assert (expected.exp() * (expected - actual)).sum(1).mean() < 0.004
