"""Each variant of native attention against the portable one, and for invariance."""

from dataclasses import replace

import pytest
import torch

from stanchion_worker.operations import AttentionSpec, BidirectionalSpec, Indexer, Sharpening
from stanchion_worker.plan import BlockCopy, Chunk, StepPlan, Window
from tests.worker.backends.cpu.sequences import (
    LENGTHS,
    NUM_TOKENS,
    assert_right_and_invariant,
    geometry_of,
    native,
    portable,
    prepare,
    relative_error,
    run_sequences,
)

FREQUENCIES = tuple(0.6**i for i in range(24))
PLAIN = AttentionSpec(num_heads=4, num_kv_heads=2, head_size=48, rope_frequencies=FREQUENCIES)
LATENT = AttentionSpec(
    num_heads=10, num_kv_heads=1, head_size=48, rope_frequencies=FREQUENCIES[:4], latent_size=40
)
# It comes first, so that the group under test shares the pool and has a further table.
OTHER = AttentionSpec(num_heads=1, num_kv_heads=1, head_size=256, rope_frequencies=())
VARIANTS = {
    "window of one": {"window": Window(1)},
    "short window": {"window": Window(21)},
    "long window": {"window": Window(270)},
    "short fixed window": {"window": Window(5, is_fixed=True)},
    "long fixed window": {"window": Window(200, is_fixed=True)},
    "cap": {"score_cap": 3.0, "custom_scale": 0.5, "window": Window(100)},
    "sharpening": {"sharpening": Sharpening(0.3, 50, lead=1), "rope_gain": 1.4},
}


def attend_with(spec):
    """The operation of the third layer, and random inputs for it."""
    if not spec.latent_size:
        return lambda ops: ops.attention(2), [torch.randn(NUM_TOKENS, 8 * spec.head_size)]
    key_up, value_up = torch.randn(2, spec.num_heads, 12, spec.latent_size) / 6
    widths = [spec.num_heads * (12 + spec.head_size - spec.latent_size), spec.head_size]
    if index := spec.indexer:
        widths += [index.num_heads * index.head_size, index.head_size, index.num_heads]
    inputs = [torch.randn(NUM_TOKENS, width) for width in widths]
    return lambda ops: ops.latent_attention(2, key_up, value_up), inputs


def check(spec, instruction_set, cache_type="float32"):
    geometry = geometry_of(layers=(OTHER, spec, spec), cache_type=cache_type)
    tolerance = 5e-5 if cache_type == "float32" else 2e-3
    assert_right_and_invariant(geometry, instruction_set, *attend_with(spec), tolerance)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("spec", [PLAIN, LATENT], ids=["heads", "latent"])
def test_windows_caps_and_sharpening(instruction_set, spec, variant):
    check(replace(spec, **VARIANTS[variant]), instruction_set)


@pytest.mark.parametrize("cache_type", ["auto", "float16"])
@pytest.mark.parametrize("spec", [PLAIN, LATENT], ids=["heads", "latent"])
def test_a_window_in_a_16_bit_cache(instruction_set, spec, cache_type):
    check(replace(spec, **VARIANTS["cap"]), instruction_set, cache_type)


@pytest.mark.parametrize(
    "spec",
    [
        replace(PLAIN, head_size=80),
        replace(PLAIN, head_size=64, **VARIANTS["cap"]),
        replace(PLAIN, **VARIANTS["short fixed window"]),
        replace(LATENT, **VARIANTS["long window"]),
    ],
    ids=["heads", "cap", "fixed window", "latent"],
)
def test_a_16_bit_model_may_weigh_values_in_integers(instruction_set, spec):
    """To within one step of bfloat16, in which transformers holds the result."""
    geometry = geometry_of(layers=(OTHER, spec, spec), cache_type="auto", weight_dtype=torch.half)
    build, inputs = attend_with(spec)
    inputs = [x.half().float() for x in inputs]
    assert_right_and_invariant(geometry, instruction_set, build, inputs, 2**-8)


@pytest.mark.parametrize("size", [1e-15, 1.0, 1e15])
@pytest.mark.parametrize("cache_type", ["auto", "fp8"])
def test_integer_weighing_does_not_overflow_on_equal_values(instruction_set, cache_type, size):
    geometry = geometry_of(layers=(PLAIN,) * 3, cache_type=cache_type, weight_dtype=torch.bfloat16)
    build, (qkv,) = attend_with(PLAIN)
    value = torch.tensor([size, -size]).bfloat16().float().repeat(PLAIN.head_size)
    qkv[:, -len(value) :] = value
    qkv[::2, : 4 * PLAIN.head_size] = 0  # these queries weigh every token alike
    actual = run_sequences(prepare(native(geometry, instruction_set), build, [qkv]), geometry)
    assert relative_error(actual, value.repeat(NUM_TOKENS, 2)) < 2**-8


@pytest.mark.parametrize("num_pairs", [0, 5])
def test_rope_turns_part_of_a_head_or_none(instruction_set, num_pairs):
    check(replace(PLAIN, rope_frequencies=FREQUENCIES[:num_pairs], rope_gain=0.7), instruction_set)


def test_a_latent_needs_no_rotated_part(instruction_set):
    check(replace(LATENT, rope_frequencies=(), latent_size=48), instruction_set)


@pytest.mark.parametrize(
    ("cache_type", "dtype"),
    [("auto", torch.bfloat16), *((x, torch.float32) for x in ("auto", "float16", "float32"))],
)
@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("spec", [PLAIN, LATENT], ids=["heads", "latent"])
def test_nan_behind_a_window_reaches_no_result(instruction_set, spec, is_fixed, cache_type, dtype):
    spec = replace(spec, window=Window(21, is_fixed))
    geometry = geometry_of(layers=(spec,) * 3, cache_type=cache_type, weight_dtype=dtype)
    build, inputs = attend_with(spec)
    clean = run_sequences(prepare(native(geometry, instruction_set), build, inputs), geometry)
    inputs[-1][250] = torch.nan
    run = prepare(native(geometry, instruction_set), build, inputs)
    actual, end = run_sequences(run, geometry), 252 if is_fixed else 271
    assert actual[250:end].isnan().all()
    assert torch.equal(actual[:250], clean[:250])
    assert torch.equal(actual[end:], clean[end:])


def test_sinks_take_their_share_however_large(instruction_set):
    spec, sinks = replace(PLAIN, window=Window(300)), torch.tensor([-200.0, 0.5, 4.0, 200.0])
    geometry, (_, inputs) = geometry_of(layers=(spec,)), attend_with(spec)
    assert_right_and_invariant(
        geometry, instruction_set, lambda ops: ops.attention(0, sinks), inputs
    )


def test_shared_attention_reads_what_an_earlier_layer_cached(instruction_set):
    def build(ops):
        attend, again = ops.attention(2), ops.shared_attention(2)
        return lambda qkv: again(attend(qkv))

    spec = replace(PLAIN, window=Window(40))
    geometry = geometry_of(layers=(OTHER, spec, spec))
    assert_right_and_invariant(geometry, instruction_set, build, attend_with(spec)[1])


@pytest.mark.parametrize("num_picked", [1, 30, 300])
def test_an_indexer_picks_what_the_portable_one_does(instruction_set, num_picked):
    check(replace(LATENT, indexer=Indexer(7, 32, num_picked), rope_gain=1.3), instruction_set)


@pytest.mark.parametrize("cache_type", ["auto", "float16"])
def test_of_equal_merits_the_earlier_token_wins(instruction_set, cache_type):
    spec = replace(LATENT, indexer=Indexer(7, 32, 30))
    build, inputs = attend_with(spec)
    # Three keys with no part to rotate, and whole numbers, so that torch's ties are exact too.
    inputs[2:] = [x.abs().ceil() for x in inputs[2:]]
    inputs[3][:] = 0
    inputs[3][:, -1] = torch.arange(NUM_TOKENS) % 3
    geometry = geometry_of(layers=(spec,) * 3, cache_type=cache_type)
    assert_right_and_invariant(geometry, instruction_set, build, inputs, 2e-3)


def test_a_step_with_too_many_merits_to_hold_at_once_picks_the_same():
    spec = replace(LATENT, indexer=Indexer(2, 16, 30))
    run = prepare(native(geometry_of(layers=(spec,) * 3), "generic", 2), *attend_with(spec))
    table = [*range(32)] * 18 + [*range(32, 64)]  # a long context, of few blocks

    def step(start, tokens):
        return run(StepPlan(list(tokens), [Chunk(start + tokens[0], len(tokens), table)], [], []))

    step(0, range(512))
    whole = step(18 * 512, range(512))
    assert torch.equal(step(18 * 512, range(400, 512)), whole[400:])


@pytest.mark.parametrize("fallbacks", [set(), {"attention"}, {"add"}])
@pytest.mark.parametrize("first", [OTHER, None], ids=["shared pool", "own pool"])
@pytest.mark.parametrize(
    "spec", [PLAIN, replace(LATENT, indexer=Indexer(2, 16, 4))], ids=["heads", "indexer"]
)
def test_copies_are_made_once_and_in_order(spec, first, fallbacks):
    geometry = geometry_of(layers=(first or spec, spec, spec))
    run = prepare(native(geometry, "generic", 2, fallbacks=fallbacks), *attend_with(spec))

    def chunk(start, num_tokens, block):
        return (
            Chunk(start, num_tokens, [9], ([block],))
            if first
            else Chunk(start, num_tokens, [block])
        )

    expected = run(StepPlan(list(range(20)), [chunk(0, 10, 1), chunk(0, 10, 2)], [], []))
    copies = [BlockCopy(2, 3, 9), BlockCopy(1, 2, 9)]
    actual = run(StepPlan([9, 19], [chunk(9, 1, 2), chunk(9, 1, 3)], copies, []))
    assert relative_error(actual, expected[[9, 19]]) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"reach": 0},
        {"reach": 37, "rope_frequencies": FREQUENCIES[:20]},
        {"reach": 2**31 - 1, "rope_frequencies": FREQUENCIES[:3]},
        {"distance_bias": torch.arange(3 * 41).view(3, 41).sin()},
        {"distance_bias": torch.arange(3 * 9).view(3, 9).sin(), "reach": 6},
    ],
)
def test_bidirectional_attention_is_right_and_ignores_its_batch(instruction_set, settings):
    def build(ops):
        return ops.bidirectional_attention(BidirectionalSpec(num_heads=3, **settings))

    geometry, inputs = geometry_of(), [torch.randn(NUM_TOKENS, 3 * 3 * 40)]
    run = prepare(native(geometry, instruction_set, 3), build, inputs)
    second = range(LENGTHS[0], LENGTHS[0] + LENGTHS[1])
    alone = run(StepPlan(list(second), [Chunk(0, len(second), [])], [], []))
    actual = run_sequences(run, geometry)
    expected = run_sequences(prepare(portable(geometry), build, inputs), geometry)
    assert relative_error(actual, expected) < 2e-5
    assert torch.equal(actual[second], alone)
