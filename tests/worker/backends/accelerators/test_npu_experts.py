"""Ascend's grouped experts against the portable ones: each router, activation and scheme."""

import logging
from dataclasses import replace
from itertools import count
from typing import get_args

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stanchion_worker.backends.accelerator import checked_backend
from stanchion_worker.operations import Activation, ClampedSwiglu, FeedForward, Projection, Router
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.accelerators import runtime_stand_in, scenarios
from tests.worker.backends.accelerators.npu_parts import (
    HALF_TYPES,
    fused_backend,
    geometry_of,
    noise,
    reference_backend,
    relative_error,
    watch,
)
from tests.worker.backends.accelerators.step_cost import StepCost
from tests.worker.weights.random_codes import random_quantised

NUM_EXPERTS, WIDTH, INNER = 12, 256, 64
SPREAD = torch.arange(NUM_EXPERTS).sin()
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.004, torch.bfloat16: 0.03}
INT8_TOLERANCE = 0.03  # an inner activation may round to the next integer
SCHEMES = ["floats", "W8A8", "int4-zeros-32"]


def weight_in(scheme, shape, seed):
    if scheme == "floats":
        return Floats(noise(*shape, seed=seed).bfloat16() / 16)
    if scheme == "W8A8":
        values = (noise(*shape, seed=seed) * 40).clamp(-127, 127).to(torch.int8)
        return W8A8(values, (noise(shape[0], seed=seed).abs() + 1) / 1000)
    return random_quantised(scheme, *shape, seed)


def make_experts(
    scheme="floats", down=None, *, number=NUM_EXPERTS, inner=INNER, has_gate=True, has_bias=False
):
    seeds = count(1)

    def projection(scheme, *shape):
        bias = noise(shape[0], seed=next(seeds)) / 4 if has_bias else None
        return Projection(weight_in(scheme, shape, next(seeds)), bias)

    return [
        FeedForward(
            projection(scheme, inner, WIDTH) if has_gate else None,
            projection(scheme, inner, WIDTH),
            projection(down or scheme, WIDTH, inner),
        )
        for _ in range(number)
    ]


def make_router(number=NUM_EXPERTS, width=WIDTH, **settings):
    return Router(weight=noise(number, width, seed=99) / 16, **{"num_chosen": 3} | settings)


def check(device, router, experts, activation="silu", dtype=torch.float16, is_grouped=True):
    backend = fused_backend(device, dtype)
    mix, reference = (
        each.experts(router, iter(experts), activation) for each in (backend, reference_backend())
    )
    assert backend._captures_graphs == is_grouped
    is_int8 = any(isinstance(x.weight, W8A8) for each in experts for x in (each.up, each.down))
    widths = WIDTH, WIDTH, router.weight.shape[1]
    for num_rows in (1, 23):
        inputs = [noise(num_rows, x, seed=seed).to(dtype) for seed, x in enumerate(widths)]
        x, residual, routed_on = (each.float() for each in inputs)
        expected = reference(x, residual / 16, routed_on=routed_on)
        x, residual, routed_on = (each.to(device) for each in inputs)
        actual = mix(x, residual / 16, routed_on=routed_on)
        assert actual.dtype == dtype
        assert relative_error(actual, expected) < max(TOLERANCES[dtype], is_int8 * INT8_TOLERANCE)
    assert mix(x[:0], routed_on=routed_on[:0]).shape == (0, WIDTH)
    return backend


@pytest.mark.parametrize(
    ("settings", "is_fused"),
    [
        ({}, True),
        ({"bias": SPREAD, "normalises": True, "expert_gains": SPREAD + 2, "gain": 1.5}, True),
        ({"num_groups": 4, "num_chosen_groups": 2, "num_best_in_group": 1, "gain": 16.0}, True),
        ({"num_groups": 4, "num_chosen_groups": 4, "choice_bias": SPREAD / 9}, True),
        (
            {"is_sigmoid": True, "normalises": True, "gain": 2.5, "choice_bias": SPREAD / 9}
            | {"num_groups": 3, "num_chosen_groups": 2},
            True,
        ),
        ({"width": 70, "weighs_inputs": True}, True),
        ({"num_groups": 6, "num_chosen_groups": 2}, False),
        ({"is_sigmoid": True, "weighs_inputs": True, "num_chosen": 1}, False),
    ],
)
def test_every_router_is_followed(npu, monkeypatch, settings, is_fused):
    seen = watch(monkeypatch, "npu_moe_gating_top_k")
    check(npu, make_router(**settings), make_experts())
    assert bool(seen) == is_fused


@pytest.mark.parametrize("scheme", ["floats", "W8A8"])
@pytest.mark.parametrize("activation", [*get_args(Activation), ClampedSwiglu(1.0, 1.702)])
def test_every_activation_takes_biased_gates(npu, scheme, activation):
    check(npu, make_router(4), make_experts(scheme, number=4, has_bias=True), activation)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_need_no_gate(npu, scheme):
    check(npu, make_router(4), make_experts(scheme, number=4, has_gate=False), "relu2")


def test_a_clamped_swiglu_without_a_gate_is_refused(npu):
    with pytest.raises(ValueError, match="have a gate"):
        fused_backend(npu).experts(make_router(), make_experts(has_gate=False), ClampedSwiglu(1, 1))


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    ("scheme", "down"),
    [
        ("floats", "W8A8"),
        ("W8A8", "floats"),
        ("W8A8", "W8A8"),
        ("int4-symmetric-128", "int4-zeros-row"),
        ("int4-zeros-128", "Q5_0"),
        ("Q4_K", "Q8_0"),
        ("Q5_K", "int8-symmetric-row"),
        ("int8-zeros-128", "Q4_1"),
    ],
)
def test_each_scheme_is_grouped(npu, scheme, down, dtype):
    check(npu, make_router(4), make_experts(scheme, down, number=4, has_bias=True), dtype=dtype)


def test_floats_are_grouped_in_float32_too(npu):
    check(npu, make_router(), make_experts(has_bias=True), dtype=torch.float32)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("inner", "is_fused"), [(2048 // 16, True), (1536 // 16, False)])
def test_w8a8_stays_in_int8_between_its_products_if_its_width_allows(
    npu, monkeypatch, inner, is_fused, dtype
):
    seen = watch(monkeypatch, "npu_dequant_swiglu_quant")
    check(npu, make_router(4), make_experts("W8A8", number=4, inner=inner), dtype=dtype)
    assert bool(seen) == is_fused


@pytest.mark.parametrize("rank", [0, 1, 2, 15])
@pytest.mark.parametrize(("scheme", "inner"), [("int4-zeros-128", 768), ("Q4_0", 2880)])
def test_codes_are_grouped_where_sixteen_ranks_cut_through_their_groups(npu, scheme, inner, rank):
    def cut(whole):
        own = slice(rank * inner // 16, (rank + 1) * inner // 16)
        gate, up = (Projection(x.weight.part(own)) for x in (whole.gate, whole.up))
        return FeedForward(gate, up, Projection(whole.down.weight.part(slice(None), own)))

    experts = make_experts(scheme, number=2, inner=inner)
    check(npu, make_router(2, num_chosen=1), list(map(cut, experts)))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("held", [range(4), range(5, 6), range(9, 12)], ids=str)
def test_choices_of_other_ranks_experts_add_nothing(npu, scheme, held, has_bias):
    experts = make_experts(scheme, number=len(held), has_bias=has_bias)
    check(npu, make_router(held=held, weighs_inputs=has_bias), experts)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_step_that_chooses_no_held_expert_yields_zeros(npu, scheme):
    router = make_router(held=range(2), choice_bias=torch.arange(NUM_EXPERTS) * 1.0)
    mix = fused_backend(npu).experts(router, make_experts(scheme, number=2))
    assert not mix(noise(5, WIDTH).half().to(npu)).any()


def test_a_row_that_overflows_spoils_no_other(npu):
    mix = fused_backend(npu).experts(make_router(held=range(6)), make_experts(number=6))
    routed_on = noise(8, WIDTH).half().to(npu)
    expected = mix(routed_on)
    for row in range(8):
        x, others = routed_on.clone(), [each for each in range(8) if each != row]
        x[row] = torch.inf
        assert torch.equal(mix(x, routed_on=routed_on)[others], expected[others])


@pytest.mark.parametrize(
    ("experts", "reason"),
    [
        (lambda: make_experts("MXFP4", number=3), "integer codes, got fp4"),
        (lambda: make_experts("Q4_K", "Q6_K", number=3), "multiple of 32 codes, got 16"),
        (lambda: make_experts("int4-desc-act", number=3), "one order of inputs"),
        (lambda: make_experts(number=2) + make_experts("W8A8", number=1), "in one scheme"),
        (lambda: make_experts(number=2) + make_experts(number=1, inner=8), "of one size"),
    ],
)
def test_layers_that_cannot_be_grouped_are_portable_and_say_so_once(npu, caplog, experts, reason):
    backend = check(npu, make_router(3), experts(), is_grouped=False)
    backend.experts(make_router(3), experts())
    backend._products.log_notes()
    (warning,) = caplog.messages
    assert reason in warning
    assert backend.arithmetic.count("some experts by torch") == 1


@pytest.mark.parametrize(("number", "inner"), [(1025, 1), (2, 32_768)])
def test_sizes_beyond_the_limits_are_found_at_load(npu, number, inner):
    up, down = (Projection(Floats(torch.ones(shape))) for shape in ((inner, 2), (2, inner)))
    backend = fused_backend(npu)
    backend.experts(make_router(number, 2, num_chosen=1), [FeedForward(up, up, down)] * number)
    assert not backend._captures_graphs


@pytest.mark.parametrize(("dtype", "is_rounded"), [(torch.float16, False), (torch.bfloat16, True)])
def test_scales_that_lose_precision_are_told_of(npu, caplog, dtype, is_rounded):
    caplog.set_level(logging.INFO)
    check(npu, make_router(3), make_experts("W8A8", number=3), dtype=dtype)._products.log_notes()
    assert ("scales in bfloat16, which rounds them" in caplog.text) == is_rounded


@pytest.mark.parametrize("scheme", SCHEMES)
def test_loading_makes_nothing_as_large_as_a_stack_but_the_stacks(npu, scheme):
    class LargeTensors(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if not operation.is_view and getattr(result, "nbytes", 0) >= 32 * WIDTH * INNER // 2:
                made.append(operation.overloadpacket.__name__)
            return result

    backend, router, made = fused_backend(npu), make_router(32), []
    experts = make_experts(scheme, number=32)
    with LargeTensors():
        backend.experts(router, experts)
    assert made == ["empty", "empty"]


@pytest.mark.parametrize("scheme", SCHEMES)
@scenarios.on_the_npu_stand_in
def test_calls_do_not_grow_and_the_host_reads_nothing(npu, scheme):
    def cost_of(num_rows, number):
        router = make_router(number, held=range(1, number), is_sigmoid=True, normalises=True)
        mix = fused_backend(npu).experts(router, make_experts(scheme, number=number - 1))
        x = noise(num_rows, WIDTH).half().to(npu)
        with StepCost().counting() as cost:
            mix(x, x)
        assert (cost.synchronisations, cost.uploaded_bytes, cost.downloaded_bytes) == (0, 0, 0)
        return cost.calls

    assert cost_of(2, 4) == cost_of(40, 4) == cost_of(2, 24)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_replayed_graph_follows_new_choices(npu, scheme):
    if npu.type != "cpu":
        pytest.skip("it uses the stand-in's graph")
    experts = make_experts(scheme, number=4, has_bias=True)
    mix, x = fused_backend(npu).experts(make_router(held=range(4)), experts), noise(5, WIDTH).half()
    with runtime_stand_in.Graph() as graph:
        output = mix(x)
    x.copy_(noise(5, WIDTH, seed=1))
    graph.replay()
    assert torch.equal(output, mix(x))


def checked(device):
    from stanchion_worker.backends.npu.backend import NpuBackend

    operations = {"experts", "int8_linear", "quantised_linear"}
    return checked_backend(NpuBackend, geometry_of(torch.bfloat16, operations=operations), device)


def test_the_self_check_passes(npu):
    assert "by torch" not in checked(npu).arithmetic


@pytest.mark.parametrize(
    ("operation", "is_affected", "lost"),
    [
        ("npu_moe_gating_top_k", lambda options: options["group_select_mode"], {"gating"}),
        ("npu_dequant_swiglu_quant", lambda _: True, {"int8_experts"}),
        ("npu_grouped_matmul", lambda options: "antiquant_scale" in options, {"quantised_experts"}),
        (
            "npu_moe_init_routing_v2",
            lambda options: options["active_expert_range"][0],
            {"experts", "int8_experts", "quantised_experts"},
        ),
    ],
)
def test_an_operation_that_is_wrong_costs_only_what_uses_it(
    npu, monkeypatch, operation, is_affected, lost
):
    import torch_npu

    def wrong(*args, **options):
        first, *rest = right(*args, **options)
        return first.flip(1) if is_affected(options) else first, *rest

    right = getattr(torch_npu, operation)
    monkeypatch.setattr(torch_npu, operation, wrong)
    backend = checked(npu)
    assert backend.kernels - backend._in_use == lost


def test_experts_stay_grouped_without_the_fused_gating(npu, monkeypatch):
    seen = watch(monkeypatch, "npu_moe_gating_top_k", "npu_grouped_matmul")
    router, experts = replace(make_router(), normalises=True), make_experts("W8A8")
    for fault in ("gating", "experts"):
        mix = fused_backend(npu, fallbacks={fault}).experts(router, experts)
        mix(noise(2, WIDTH).half().to(npu))
    assert seen == ["npu_grouped_matmul"] * 4
