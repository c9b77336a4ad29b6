"""Each way of routing and each kind of expert against the portable one, and for invariance."""

from typing import get_args

import pytest
import torch

from stanchion_worker.operations import Activation, ClampedSwiglu, FeedForward, Projection, Router
from stanchion_worker.weights.weight import Floats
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

NUM_EXPERTS, WIDTH, INNER = 12, 50, 29
SPREAD = torch.arange(NUM_EXPERTS).sin()


def projection(num_outputs, num_inputs):
    return Projection(Floats(torch.randn(num_outputs, num_inputs) / 6), torch.randn(num_outputs))


def make_experts(has_gate=True):
    return [
        FeedForward(
            projection(INNER, WIDTH) if has_gate else None,
            projection(INNER, WIDTH),
            projection(WIDTH, INNER),
        )
        for _ in range(NUM_EXPERTS)
    ]


def make_router(width=WIDTH, **settings):
    return Router(weight=torch.randn(NUM_EXPERTS, width) / 6, num_chosen=3, **settings)


def check(instruction_set, *arguments):
    inputs = torch.randn(2, NUM_TOKENS, WIDTH).unbind()
    assert_right_and_invariant(
        geometry_of(), instruction_set, lambda ops: ops.experts(*arguments), inputs
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"bias": SPREAD, "normalises": True, "expert_gains": SPREAD + 2, "gain": 1.5},
        {"num_groups": 4, "num_chosen_groups": 2, "num_best_in_group": 1},
        {"num_groups": 4, "num_chosen_groups": 2, "is_sigmoid": True, "choice_bias": SPREAD / 9},
        {"is_sigmoid": True, "weighs_inputs": True},
    ],
)
def test_routing(instruction_set, settings):
    check(instruction_set, make_router(**settings), make_experts())


@pytest.mark.parametrize("held", [range(5), range(5, 6), range(7, 12)], ids=str)
def test_experts_that_are_not_held_yield_zeros(instruction_set, held):
    check(instruction_set, make_router(held=held), make_experts()[held.start : held.stop])


@pytest.mark.parametrize("held", [range(3), range(10, 14)], ids=str)
def test_other_experts_than_those_held_are_refused(held):
    with pytest.raises(ValueError, match="those that are held"):
        native(geometry_of(), "generic").experts(make_router(held=held), make_experts()[:4])


@pytest.mark.parametrize("activation", [*get_args(Activation), ClampedSwiglu(1.0, 1.702)])
def test_gated_experts(instruction_set, activation):
    check(instruction_set, make_router(), make_experts(), activation)


def test_experts_without_a_gate(instruction_set):
    check(instruction_set, make_router(), make_experts(has_gate=False), "relu2")


@pytest.mark.parametrize("fallbacks", [set(), {"experts"}])
@pytest.mark.parametrize("has_residual", [False, True])
def test_the_router_scores_rows_of_another_width(has_residual, fallbacks):
    router, experts, geometry = make_router(width=70), make_experts(), geometry_of()

    def build(ops):
        mix = ops.experts(router, experts)
        return lambda x, other: mix(x, x if has_residual else None, routed_on=other)

    inputs = [torch.randn(NUM_TOKENS, width) for width in (WIDTH, 70)]
    actual, expected = (
        run_sequences(prepare(backend, build, inputs), geometry)
        for backend in (native(geometry, "generic", fallbacks=fallbacks), portable(geometry))
    )
    assert relative_error(actual, expected) < 2e-5


def test_a_clamped_swiglu_without_a_gate_is_refused():
    with pytest.raises(ValueError, match="have a gate"):
        native(geometry_of(), "generic").experts(
            make_router(), make_experts(has_gate=False), ClampedSwiglu(1.0, 1.0)
        )
