"""The product kernels, the router and the mixture of experts, against the portable backend."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from stanchion_worker.backends.cuda import tiles
from stanchion_worker.backends.cuda.experts import GroupedExperts
from stanchion_worker.backends.cuda.matrix import layout_of
from stanchion_worker.backends.cuda.products import look_up
from stanchion_worker.backends.portable.experts import route
from stanchion_worker.operations import ClampedSwiglu, FeedForward, Projection, Router
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.accelerators.scenarios import CUDA_TYPES, IS_INTERPRETED
from tests.worker.backends.accelerators.test_cuda_kernels import assert_close, backends, noise
from tests.worker.weights.random_codes import FORMATS, random_quantised

KEEPS_TILES = True  # see the `gpu` fixture
# No size is a multiple of a tile's, and a row ends in the middle of a unit.
SHAPE = (21, 304) if IS_INTERPRETED else (1001, 2352)
ROW_COUNTS = (1, 3) if IS_INTERPRETED else (1, 3, 40, 600)


def weight_of(name, num_outputs, num_inputs, seed=0):
    values = torch.randn(num_outputs, num_inputs, generator=torch.Generator().manual_seed(seed))
    if name == "floats":
        return Floats((values / 16).bfloat16())
    if name == "W8A8":
        scales = values[:, 0].abs() / 512 + 1e-4
        return W8A8((values * 60).clamp(-128, 127).to(torch.int8), scales)
    return random_quantised(name, num_outputs, num_inputs, seed)


def check_product(gpu, dtype, parts, row_counts):
    cuda, _ = backends(gpu, dtype)
    weights = torch.cat([part.weight.dequantised(torch.float32) for part in parts])
    bias = torch.cat([torch.zeros(len(x.weight)) if x.bias is None else x.bias for x in parts])
    product = cuda.linear(*parts)
    for num_rows in row_counts:
        x, residual = (noise(num_rows, size).to(dtype) for size in weights.T.shape)
        expected = x.float() @ weights.T + bias + residual
        assert_close(product(x.to(gpu), residual.to(gpu)), expected, dtype)
    return product


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize("name", ["floats", "W8A8", *FORMATS])
def test_each_format_is_multiplied_and_looked_up(gpu, dtype, name):
    weight = weight_of(name, *SHAPE)
    (matrix,) = check_product(
        gpu, dtype, [Projection(weight, noise(SHAPE[0]))], ROW_COUNTS
    ).matrices
    rows = matrix.by_input(look_up(matrix, torch.tensor([20, 0, 20], device=gpu), torch.float32))
    expected = weight.dequantised(torch.float32)[[20, 0, 20]]
    limit = 1e-6 * float(expected.abs().max())
    torch.testing.assert_close(rows.float().cpu(), expected, atol=limit, rtol=0)


@pytest.mark.parametrize("dtype", CUDA_TYPES)
def test_parts_in_different_formats_lie_side_by_side(gpu, dtype):
    names = "Q4_K", "Q4_K", "floats", "Q6_K"
    parts = [Projection(weight_of(name, 5 + i, 100, i)) for i, name in enumerate(names)]
    parts[1] = replace(parts[1], bias=noise(6))
    product = check_product(gpu, dtype, parts, (1, 2, 1100))
    assert [matrix.num_outputs for matrix in product.matrices] == [11, 7, 8]


@pytest.mark.parametrize("name", ["Q4_K", "int4-desc-act", "NVFP4"])
def test_a_ranks_columns_may_begin_within_a_group(gpu, name):
    weight = weight_of(name, 9, 512).part(slice(None), slice(104, 300))
    check_product(gpu, torch.float16, [Projection(weight)], (1, 2))


def test_an_input_may_be_a_view_with_gaps(gpu):
    weight, x = weight_of("Q4_0", 9, 64), noise(3, 128).half()
    product = backends(gpu, torch.float16)[0].linear(Projection(weight))
    for num_rows in (1, 3):
        expected = x[:num_rows, ::2].float() @ weight.dequantised(torch.float32).T
        assert_close(product(x.to(gpu)[:num_rows, ::2]), expected, torch.float16)


def test_split_inputs_take_the_bias_and_the_residual_once(gpu, monkeypatch):
    choose = tiles.for_product
    monkeypatch.setattr(tiles, "for_product", lambda *given: choose(*given)._replace(splits=5))
    check_product(gpu, torch.float16, [Projection(weight_of("Q4_0", 9, 416), noise(9))], [2])


@pytest.mark.parametrize("name", ["Q4_0", "int8-symmetric-row", "MXFP4"])
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_a_lone_row_keeps_its_digits_at_any_size(gpu, name, size):
    weight, x = weight_of(name, 8, 64), noise(1, 64) * size
    actual = backends(gpu, torch.float32)[0].linear(Projection(weight))(x.to(gpu))
    assert_close(actual, x @ weight.dequantised(torch.float32).T, torch.float32)


WIDTH, INNER_SIZE = (40, 32) if IS_INTERPRETED else (576, 352)
NUM_EXPERTS = 12 if IS_INTERPRETED else 36
PLAIN = Router(weight=noise(NUM_EXPERTS, WIDTH) * WIDTH**-0.5, num_chosen=3)
ROUTERS = {
    "plain": PLAIN,
    "best two of a group": replace(
        PLAIN,
        is_sigmoid=True,
        choice_bias=noise(NUM_EXPERTS) - 3,
        num_groups=3,
        num_chosen_groups=2,
        normalises=True,
        gain=2.5,
    ),
    "best of a group": replace(
        PLAIN, bias=noise(NUM_EXPERTS), num_groups=6, num_chosen_groups=2, num_best_in_group=1
    ),
    "weighed inputs": replace(
        PLAIN, num_chosen=1, is_sigmoid=True, weighs_inputs=True, expert_gains=noise(NUM_EXPERTS)
    ),
}


def experts_of(gate, up, down):
    def projection(name, seed, *shape):
        return name and Projection(weight_of(name, *shape, seed), noise(shape[0]) * seed / 50)

    return [
        FeedForward(
            projection(gate, 3 * index, INNER_SIZE, WIDTH),
            projection(up, 3 * index + 1, INNER_SIZE, WIDTH),
            projection(down, 3 * index + 2, WIDTH, INNER_SIZE),
        )
        for index in range(NUM_EXPERTS)
    ]


@pytest.mark.parametrize("name", ROUTERS)
def test_the_router_chooses_as_the_reference_does_and_survives_nan(gpu, name):
    cuda, _ = backends(gpu, torch.float32)
    mixture = cuda.experts(ROUTERS[name], experts_of(None, "floats", "floats"))
    x = noise(9, WIDTH)
    x[0, 0], x[1, 0] = torch.nan, torch.inf
    chosen, gains = (each.cpu() for each in mixture.route(x.to(gpu)))
    expected, expected_gains = route(ROUTERS[name], x[2:])
    assert chosen[2:].equal(expected.int())
    torch.testing.assert_close(gains[2:], expected_gains, atol=1e-5, rtol=1e-4)
    assert gains[0].isnan().all()
    for row in chosen[:2].tolist():
        assert len(set(row) & set(range(NUM_EXPERTS))) == len(row)


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize(
    ("router", "formats", "activation"),
    [
        ("plain", ["floats"] * 3, "silu"),
        pytest.param(
            "best two of a group", ["Q4_K", "Q5_K", "Q6_K"], "gelu_tanh", marks=pytest.mark.slow
        ),
        pytest.param(
            "best of a group", ["MXFP4"] * 3, ClampedSwiglu(0.5, 1.7), marks=pytest.mark.slow
        ),
        ("weighed inputs", [None, "FP8-128", "int4-zeros-32"], "relu2"),
    ],
)
def test_experts_in_any_number_of_rows(gpu, dtype, router, formats, activation):
    experts = experts_of(*formats)
    mixture, reference = (
        each.experts(ROUTERS[router], experts, activation) for each in backends(gpu, dtype)
    )
    assert isinstance(mixture, GroupedExperts)
    for num_rows in (1, 2, 35) if IS_INTERPRETED else (1, 2, 19, 200, 1500):
        x, residual = noise(2, num_rows, WIDTH).to(dtype)
        x[2::2] = x[0].clone()  # so that some experts have several tiles, and some none
        expected = reference(x.float(), residual.float())
        assert_close(mixture(x.to(gpu), residual.to(gpu)), expected, dtype)
    assert mixture(x[:0].to(gpu)).shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("router", "name", "bounds"),
    [
        ("best two of a group", "floats", (0, 5, 6)),
        pytest.param("weighed inputs", "W8A8", (0, 7), marks=pytest.mark.slow),
    ],
)
def test_held_experts_yield_their_part_and_zeros_for_the_others(
    gpu, monkeypatch, router, name, bounds
):
    def spoilt(tensor, *size, **options):
        empty = new_empty(tensor, *size, **options)
        return empty.fill_(torch.nan) if empty.is_floating_point() else empty

    new_empty, experts = torch.Tensor.new_empty, experts_of(name, name, name)
    monkeypatch.setattr(torch.Tensor, "new_empty", spoilt)  # so that an unwritten row shows
    pair = backends(gpu, torch.float16)
    for first, end in pairwise([*bounds, NUM_EXPERTS]):
        own = replace(ROUTERS[router], held=range(first, end))
        floats = [dequantised(expert) for expert in experts[first:end]]
        mixture, reference = pair[0].experts(own, experts[first:end]), pair[1].experts(own, floats)
        assert isinstance(mixture, GroupedExperts)
        for num_rows in (1, 2, 9) if IS_INTERPRETED else (1, 2, 19, 200, 1500):
            x = noise(num_rows, WIDTH).half()
            assert_close(mixture(x.to(gpu)), reference(x.float()), torch.float16)


def dequantised(expert):
    """The reference would round the inputs of W8A8."""
    parts = expert.gate, expert.up, expert.down
    return FeedForward(
        *(replace(part, weight=Floats(part.weight.dequantised(torch.float32))) for part in parts)
    )


@pytest.mark.parametrize(
    "name", ["int4-desc-act", pytest.param("int8-desc-act", marks=pytest.mark.slow)]
)
def test_experts_with_their_own_orders_of_inputs_are_grouped(gpu, name):
    """A rank's columns of the last matrices differ in their padding and their spans too."""

    def expert(seed):
        gate, up = (Projection(weight_of(name, 128, 256, seed + i)) for i in (10, 20))
        down = weight_of(name, 256, 128 * (seed + 1), seed).part(slice(None), slice(128))
        return FeedForward(gate, up, Projection(down))

    experts = [expert(seed) for seed in range(4)]
    assert len({layout_of(each.down.weight).format for each in experts}) > 1
    router = Router(weight=noise(5, 256) / 16, num_chosen=2, held=range(1, 5))
    mixture, reference = (each.experts(router, experts) for each in backends(gpu, torch.float16))
    assert isinstance(mixture, GroupedExperts)
    for num_rows in (7,) if IS_INTERPRETED else (1, 7, 200):
        x = noise(num_rows, 256).half()
        assert_close(mixture(x.to(gpu)), reference(x.float()), torch.float16)


def test_experts_that_differ_in_format_are_multiplied_one_by_one(gpu):
    experts = [*experts_of("Q4_0", "Q4_0", "Q4_0")[:-1], experts_of("Q4_0", "Q4_0", "Q8_0")[-1]]
    mixture, reference = (each.experts(PLAIN, experts) for each in backends(gpu, torch.float16))
    x = noise(2, WIDTH).half()
    assert not isinstance(mixture, GroupedExperts)
    assert_close(mixture(x.to(gpu)), reference(x.float()), torch.float16)
