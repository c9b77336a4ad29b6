"""The native operations that carry a state, against the portable ones and for invariance."""

import pytest
import torch

from stanchion_worker.operations import AttentionSpec, Convolution, DeltaRule, StateSpace
from stanchion_worker.plan import Chunk, StateWrite, StepPlan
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

KINDS = ["convolution", "delta_rule", "state_space"]


def convolution(channels=21, taps=4, width=30, **settings):
    return Convolution(weight=torch.randn(channels, taps), **settings), width


def delta_rule(key_size=12, value_size=20):
    heads = {"rates": -torch.logspace(-3, 1.5, 4), "step_bias": torch.randn(4)}
    spec = DeltaRule(num_key_heads=2, key_size=key_size, value_size=value_size, **heads)
    return spec, 4 * key_size + 4 * (value_size + 2)


def state_space(key_size=12, value_size=20, **settings):
    heads = {"rates": -torch.logspace(-3, 1.5, 4), "step_bias": torch.randn(4)}
    heads |= {"skips": torch.randn(4), **settings}
    spec = StateSpace(num_groups=2, key_size=key_size, value_size=value_size, **heads)
    return spec, 4 * key_size + 4 * (value_size + 1)


def case_of(kind, **settings):
    """Its state is the third of a slot with two blocks, and starts at no round address."""
    make = {"convolution": convolution, "delta_rule": delta_rule, "state_space": state_space}
    spec, width = make[kind](**settings)
    geometry = geometry_of(states=(spec.state_size + 3, 3, spec.state_size))
    assert geometry.state_place(2) == (1, 3)
    return geometry, lambda ops: getattr(ops, kind)(2, spec), [torch.randn(NUM_TOKENS, width)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("convolution", {"activation": "silu", "bias": torch.linspace(-1, 1, 21)}),
        ("convolution", {"channels": 1100, "width": 1100, "taps": 3}),
        ("convolution", {"channels": 515, "width": 600, "taps": 2, "activation": "silu"}),
        ("delta_rule", {"key_size": 7, "value_size": 3}),
        ("delta_rule", {"key_size": 40, "value_size": 115}),
        ("state_space", {"key_size": 16, "value_size": 64}),
        ("state_space", {"key_size": 9, "value_size": 50, "step_limits": (0.3, 1.0)}),
    ],
)
def test_it_is_right_and_invariant(instruction_set, kind, settings):
    geometry, build, inputs = case_of(kind, **settings)
    assert_right_and_invariant(geometry, instruction_set, build, inputs, 5e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_every_snapshot_resumes_to_the_bit_and_is_never_changed(instruction_set, kind):
    geometry, build, inputs = case_of(kind)
    run = prepare(native(geometry, instruction_set, 3), build, inputs)
    expected = run(StepPlan(list(range(90)), [Chunk(0, 90, [])], [], []))
    ends = [1, 2, 32, 33, 33, 70, 80]
    writes = [StateWrite(end, [2 * i + 1, 2 * i + 2]) for i, end in enumerate(ends)]
    run(StepPlan([0], [Chunk(0, 1, [], state_writes=(writes[0],))], [], []))
    rest = Chunk(1, 89, [], state=writes[0].slot, state_writes=tuple(writes[1:]))
    assert torch.equal(run(StepPlan(list(range(1, 90)), [rest], [], [])), expected[1:])

    # Each slot has two readers, in each of two steps.
    chunks = [Chunk(write.end, count, [], state=write.slot) for write in writes for count in (1, 6)]
    tokens = [chunk.start + i for chunk in chunks for i in range(chunk.num_tokens)]
    for _ in range(2):
        assert torch.equal(run(StepPlan(tokens, chunks, [], [])), expected[tokens])


@pytest.mark.parametrize("kind", KINDS)
def test_nan_spoils_only_later_tokens_of_its_own_sequence(instruction_set, kind):
    geometry, build, inputs = case_of(kind)
    clean = run_sequences(prepare(native(geometry, instruction_set), build, inputs), geometry)
    inputs[0][528] = torch.nan
    actual = run_sequences(prepare(native(geometry, instruction_set), build, inputs), geometry)
    assert actual[528:530, :21].isnan().all()
    assert torch.equal(actual[:528], clean[:528])
    assert torch.equal(actual[530:], clean[530:])


def test_a_state_that_only_decays_reaches_zero_and_the_caller_keeps_subnormals(instruction_set):
    """With a decay above a half it would otherwise stay at the least subnormal number for ever."""
    ones = torch.ones(1)
    spec = StateSpace(
        num_groups=1, key_size=1, value_size=1, rates=-0.3 * ones, step_bias=ones, skips=ones
    )
    geometry, x = geometry_of(states=(1,)), torch.tensor([[0.0, 1, 1, 0]]).repeat(NUM_TOKENS, 1)
    x[0, 0] = 1
    run = prepare(native(geometry, instruction_set), lambda ops: ops.state_space(0, spec), [x])
    results = run_sequences(run, geometry)
    assert results[100] > 0
    assert results[529] == 0
    assert torch.tensor(1e-40) * 2 > 0


@pytest.mark.parametrize("fallback", ["attention", *KINDS])
def test_the_portable_backend_stands_in_within_the_same_pool(fallback):
    (first, _), (second, _), (third, _) = convolution(), delta_rule(), state_space(8, 11)
    spec = AttentionSpec(num_heads=1, num_kv_heads=1, head_size=16, rope_frequencies=())
    geometry = geometry_of(
        layers=(spec,), states=tuple(x.state_size for x in (first, second, third))
    )

    def build(ops):
        chain = ops.convolution(0, first), ops.delta_rule(1, second), ops.state_space(2, third)
        attend, part = ops.attention(0), ops.columns(range(16))
        return lambda x, qkv: ops.add(part(chain[2](chain[1](chain[0](x)))), attend(qkv))

    inputs = [torch.randn(NUM_TOKENS, width) for width in (136, 48)]
    expected = run_sequences(prepare(portable(geometry), build, inputs), geometry)
    run = prepare(native(geometry, "generic", fallbacks={fallback}), build, inputs)
    assert relative_error(run_sequences(run, geometry, seed=1), expected) < 5e-5


@pytest.mark.parametrize(
    ("chunk", "complaint"),
    [
        (Chunk(1, 1, [], state=[1]), "too few blocks"),
        (Chunk(0, 1, [], state_writes=(StateWrite(1, [1]),)), "too few blocks"),
        (Chunk(0, 1, [], state_writes=(StateWrite(2, [1, 2]),)), "within their chunk"),
    ],
)
def test_a_slot_that_cannot_be_followed_is_refused(chunk, complaint):
    geometry, build, inputs = case_of("delta_rule")
    with pytest.raises(ValueError, match=complaint):
        prepare(native(geometry, "generic"), build, inputs)(StepPlan([0], [chunk], [], []))
