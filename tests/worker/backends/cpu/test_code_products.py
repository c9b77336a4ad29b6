"""The products with quantised codes, against float64 arithmetic on the dequantised weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu.backend import CpuBackend
from stanchion_worker.backends.cpu.code_matrix import code_matrix, scheme_of
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.operations import ClampedSwiglu, FeedForward, Projection, Router
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.weights.codes import Factor, levels
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import ALL, Floats
from tests.worker.backends.cpu.sequences import relative_error
from tests.worker.backends.cpu.test_kernels import apply
from tests.worker.weights.random_codes import (
    FORMATS,
    as_quantised,
    random_codes,
    random_quantised,
)

every_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture
def processor(instruction_set):
    return _kernels.Processor(instruction_set, 2)


def pack(processor, *parts, **options):
    return code_matrix(processor, parts, scheme_of(parts[0]), **options)


def linear(processor, *parts, bias=(), **options):
    return _kernels.Linear(processor, pack(processor, *parts, **options), bias)


def whole_steps(num_rows, width):
    """Activations that rounding to int8 leaves as they are, with another scale every 32."""
    x = torch.randint(-127, 128, (num_rows, width)).float()
    x[:, ::16] = 127
    return x * 2.0 ** torch.randint(-9, -5, (num_rows, width))[:, torch.arange(width) // 32]


@every_format
def test_product_is_exact_but_for_the_rounding_of_activations(processor, name):
    weight, bias = random_quantised(name, 107, 608), torch.randn(107)
    parts = weight.part(slice(70)), weight.part(slice(70, None))
    x, residual = whole_steps(19, 608), torch.randn(19, 107)
    if FORMATS[name].is_shuffled:  # any input may then share its group with any other
        x = x.sign()
    expected = x.double() @ weight.dequantised(torch.float64).T + bias + residual
    actual = apply(linear(processor, *parts, bias=bias.tolist()), x, residual)
    assert relative_error(actual, expected) < 1e-5


@every_format
@pytest.mark.parametrize("columns", [ALL, slice(96, 416), slice(171, 342)], ids=str)
def test_a_ranks_columns_match_with_rounded_and_with_float32_activations(processor, name, columns):
    weight = random_quantised(name, 54, 512).part(ALL, columns)
    x = torch.randn(9, weight.shape[1])
    weights = weight.dequantised(torch.float64)
    expected = x.double() @ weights.T
    assert relative_error(apply(linear(processor, weight, in_float32=True), x), expected) < 1e-5
    # Each input is off by at most half a step, and at random: this is seven standard deviations.
    bound = 2 * x.abs().amax(1, keepdim=True) / 127 * weights.norm(dim=1)
    assert ((apply(linear(processor, weight), x) - expected).abs() < bound).all()


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0"])
def test_a_huge_activation_costs_the_other_groups_little_precision(processor, name):
    weight, x = random_quantised(name, 48, 256), torch.randn(7, 256)
    x[:, :32] = 0
    operation, outlier = linear(processor, weight), torch.eye(1, 256) * 5000
    actual = apply(operation, x + outlier) - apply(operation, outlier)
    assert relative_error(actual, x.double() @ weight.dequantised(torch.float64).T) < 0.02


@pytest.mark.parametrize("name", ["Q4_K", "MXFP4", "FP8-128"])
def test_a_gate_and_its_values_share_panels(processor, name):
    weight, x = random_quantised(name, 54, 320), whole_steps(9, 320)
    gates, values = (x.double() @ weight.dequantised(torch.float64).T).chunk(2, dim=1)
    parts = weight.part(slice(27)), weight.part(slice(27, None))
    actual = apply(linear(processor, *parts, is_gated=True), x)
    assert relative_error(actual, gates * gates.sigmoid() * values) < 1e-4


@every_format
@pytest.mark.parametrize("in_float32", [False, True])
def test_a_row_does_not_depend_on_the_others(processor, name, in_float32):
    operation = linear(processor, random_quantised(name, 50, 352), in_float32=in_float32)
    x = torch.randn(18, 352)
    x[3, 200] = torch.nan
    alone = torch.cat([apply(operation, row[None]) for row in x])
    assert alone[3].isnan().all()
    assert alone[4:].isfinite().all()
    for count in (*range(2, 10), 18):
        np.testing.assert_array_equal(apply(operation, x[:count]), alone[:count])


@every_format
def test_sums_do_not_overflow_at_the_extreme_codes(processor, name):
    codes = random_codes(name, 2, 256)
    by_level = levels(codes.type).nan_to_num()
    extremes = torch.stack([by_level.argmin(), by_level.argmax()]).to(torch.uint8)
    codes = replace(codes, values=extremes[:, None].expand_as(codes.values))
    x, weights = torch.tensor([[3.0], [-3.0]]).repeat(1, 256), codes.dequantised().double()
    actual = apply(linear(processor, as_quantised(codes, 8)), x)
    assert (actual - x.double() @ weights.T).abs().max() < 1e-5 * (3 * weights.abs()).sum(1).max()


@every_format
def test_embedding_reads_rows_back(processor, name):
    table = random_quantised(name, 70, 608).part(ALL, slice(40, None))
    tokens = [69, 0, 33, 33]
    actual = apply(_kernels.embedding(processor, pack(processor, table)), token_ids=tokens)
    assert relative_error(actual, table.dequantised(torch.float32)[tokens]) < 1e-6


def test_every_8_bit_float_has_its_value_and_nan_spoils_its_output_alone(processor):
    values = torch.zeros(256, 32, dtype=torch.uint8)
    values[:, 5] = torch.arange(256)
    ones = Factor(torch.ones(256, 1), 32)
    weight = as_quantised(replace(random_codes("FP8-row", 1, 32), values=values, scales=(ones,)), 8)
    actual = apply(linear(processor, weight), torch.ones(1, 32))
    np.testing.assert_array_equal(actual[0], levels("fp8"))


@pytest.mark.parametrize("name", [name for name in FORMATS if not FORMATS[name].is_shuffled])
def test_packed_weights_take_little_more_than_stored_ones(processor, name):
    weight = random_quantised(name, 96, 2048)
    assert pack(processor, weight).num_bytes <= 1.07 * 96 * 2048 * weight.bits / 8


def projection(name, num_outputs, seed):
    weight = random_quantised(name if name in FORMATS else "Q8_0", num_outputs, 64, seed, size=0.2)
    if name == "floats":
        weight = Floats(weight.dequantised(torch.float32))
    elif name == "W8A8":
        weight = W8A8(weight.codes().values.view(torch.int8), torch.full([num_outputs], 0.002))
    return Projection(weight, torch.linspace(-1, 1, num_outputs))


def mixed_linear(ops):
    names = ["Q4_K", "Q4_K", "Q6_K", "floats", "W8A8", "int8-desc-act", "int8-desc-act"]
    parts = [projection(name, 9 + (seed == 0), seed) for seed, name in enumerate(names)]
    product = ops.linear(*parts)
    return lambda x: product(x, x)


def mixed_swiglu(ops):
    return ops.swiglu(projection("Q4_K", 50, 0), projection("Q5_K", 50, 1))


def mixed_experts(ops):
    pairs = [("MXFP4", "MXFP4"), ("floats", "floats"), ("Q4_K", "Q6_K"), ("FP8-row", "floats")]
    experts = [
        FeedForward(projection(gate, 64, 0), projection(up, 64, 1), projection(gate, 64, 2))
        for gate, up in pairs
    ]
    router = Router(weight=torch.eye(4, 64), num_chosen=2)
    return ops.experts(router, experts, ClampedSwiglu(2.0, 1.7))


def error_against_portable(build, instruction_set, weight_dtype=torch.float32, **options):
    geometry = Geometry(layers=(), weight_dtype=weight_dtype, context_length=32, max_step_tokens=32)
    table, results = torch.randint(-127, 128, (20, 64)) / 64, []
    table[:, -1] = 127 / 64  # so that every way of rounding them for W8A8 is exact
    for ops in (
        CpuBackend(geometry, instruction_set=instruction_set, num_threads=2, **options),
        PortableBackend(geometry, torch.device("cpu")),
    ):
        embed, operation = ops.embedding(Floats(table)), build(ops)
        run = ops.prepare(lambda embed=embed, operation=operation: operation(embed()), 2)
        results.append(run(StepPlan([*range(20)], [Chunk(0, 20, [0, 1])], [], [])).clone())
    return relative_error(*results)


@pytest.mark.parametrize("build", [mixed_linear, mixed_swiglu, mixed_experts])
def test_the_parts_of_one_product_may_differ_in_scheme(instruction_set, build):
    assert error_against_portable(build, instruction_set, keeps_float32=True) < 1e-5


@pytest.mark.parametrize(("name", "fault"), [("Q4_K", "quantised_linear"), ("W8A8", "int8_linear")])
def test_experts_avoid_a_product_that_failed_its_self_check(monkeypatch, name, fault):
    def build(ops):
        plain = FeedForward(*(projection("floats", 64, seed) for seed in range(3)))
        experts = iter([plain, replace(plain, up=projection(name, 64, 3))])
        return ops.experts(Router(weight=torch.eye(2, 64), num_chosen=2), experts)

    monkeypatch.setattr(_kernels, "experts", lambda *_: pytest.fail("the kernels were used"))
    assert error_against_portable(build, "generic", fallbacks={fault}) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_floats_with_a_type_of_their_own_are_not_rounded_to_the_models(dtype):
    """As in a GGUF file, where each tensor has its type."""
    weight = Floats(torch.randn(64, 64).to(dtype))

    def build(ops):
        embed, (tied, head) = ops.embedding(weight), ops.tied_embedding(Projection(weight))
        product = ops.linear(Projection(weight))
        return lambda x: head(product(x, embed()), tied())

    assert error_against_portable(build, "generic", torch.bfloat16) < 1e-5
