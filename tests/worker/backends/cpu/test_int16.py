"""The default product of 16-bit weights: its packing, its paths, and outliers."""

import pytest
import torch

from stanchion_worker import _kernels
from tests.worker.backends.cpu.sequences import relative_error
from tests.worker.backends.cpu.test_kernels import apply, linear


@pytest.fixture
def processor(instruction_set):
    return _kernels.Processor(instruction_set, 3)


def packed(processor, weight):
    return _kernels.dense_matrix(processor, [weight], _kernels.Format.int16)


def read_back(processor, weight):
    lookup = _kernels.embedding(processor, packed(processor, weight))
    return apply(lookup, token_ids=range(len(weight)))


def test_weights_of_eight_significant_bits_take_12_bits_in_any_type(processor):
    weight = torch.randn(480, 1024).bfloat16()
    with_more = weight.half()
    with_more[-1, -1] = 1 + 2**-8

    def bits(each):
        return round(packed(processor, each).num_bytes * 8 / weight.numel())

    assert [bits(x) for x in (weight, weight.half(), weight.float(), with_more)] == [12, 12, 12, 16]


def test_12_bits_hold_every_bfloat16_down_to_a_64th_of_its_outputs_largest(processor):
    sizes = torch.arange(0x3C80, 0x3F80).short().view(torch.bfloat16)  # from 1/64 to 1
    values = torch.cat([sizes, -sizes])[torch.randperm(2 * len(sizes))]
    weight = torch.stack([values.roll(i) for i in range(300)])
    assert torch.equal(read_back(processor, weight), weight.float())


def test_12_bits_hold_the_same_integers_as_16(processor):
    weight = (torch.randn(100, 333) * torch.rand(100, 1) ** 4).bfloat16().float()
    with_more = weight.clone()
    with_more[-1, 0] *= 1 + 2**-12
    x = torch.randn(20, 333)
    narrow, wide = (apply(linear(processor, "int16", w), x) for w in (weight, with_more))
    assert torch.equal(narrow[:, :-1], wide[:, :-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("gated", [False, True])
def test_every_path_and_number_of_threads_gives_the_same_bits(instruction_set, dtype, gated):
    weight, bias = torch.randn(810, 450).to(dtype), torch.randn(810).tolist()
    x, residual = torch.randn(300, 450), torch.randn(300, 810 // (1 + gated))
    expected = None
    for num_threads, pairs_products in (1, False), (1, True), (3, True), (64, False):
        processor = _kernels.Processor(instruction_set, num_threads)
        processor.pairs_products = pairs_products
        operation = linear(processor, "int16", *weight.chunk(2), bias=bias, gated=gated)
        expected = apply(operation, x, residual) if expected is None else expected
        for count in *range(1, 15), 300:
            assert torch.equal(apply(operation, x[:count], residual[:count]), expected[:count])


@pytest.mark.parametrize("num_large", [1, 2, 7, 8, 9, 64, 128])
@pytest.mark.parametrize("pairs_products", [False, True])
def test_no_sum_overflows_where_large_weights_meet_large_activations(
    processor, num_large, pairs_products
):
    processor.pairs_products = pairs_products
    row = (torch.arange(256) % 128 < num_large) * 255 / 256
    weight = torch.stack([row, -row] + [row.roll(i) for i in range(126)]).bfloat16()
    x = torch.stack([row, -row] * 6) * 1e5
    actual = apply(linear(processor, "int16", weight), x)
    assert relative_error(actual, x.double() @ weight.double().T) < 2e-4


@pytest.mark.parametrize("faintness", [1e-8, 1e-17, 1e-19, 1e-30])
def test_inputs_that_are_all_but_dead_may_be_the_majority(processor, faintness):
    x, weight = torch.randn(6, 256), torch.randn(256, 256)
    x[::2, -1] *= 3000
    weight[:, :160] *= faintness
    weight = weight.bfloat16()
    actual = apply(linear(processor, "int16", weight), x)
    assert relative_error(actual, x.double() @ weight.double().T) < 5e-4


def massive_activations(x, weight):
    x[::3, [5, 300]] = 3e5  # beyond float16, as in Gemma


def loud_channels_with_faint_weights(x, weight):
    x[:, 3::50] *= 3000  # as after a norm with large gains
    weight[:, 3::50] /= 3000


def faint_channels_with_loud_weights(x, weight):
    x[:, 3::50] /= 3000
    weight[:, 3::50] *= 3000


def loud_channels_with_no_weights(x, weight):
    x[:, 3::50] *= 1e6
    weight[:, 3::50] = 0


def one_faint_channel_with_loud_weights(x, weight):
    x[:, 3] /= 3000
    weight[:, 3] *= 3000


def one_huge_weight(x, weight):
    weight[7, 100] = 100


@pytest.mark.parametrize(
    "inject",
    [
        massive_activations,
        loud_channels_with_faint_weights,
        faint_channels_with_loud_weights,
        loud_channels_with_no_weights,
        one_faint_channel_with_loud_weights,
        one_huge_weight,
    ],
)
def test_outliers_cost_less_than_rounding_activations_to_bfloat16(processor, inject):
    x, weight = torch.randn(18, 640), torch.randn(200, 640)
    inject(x, weight)
    weight = weight.bfloat16()
    exact = x.double() @ weight.double().T
    error = (apply(linear(processor, "int16", weight), x) - exact).norm(dim=1)
    in_bfloat16 = (x.bfloat16().double() @ weight.double().T - exact).norm(dim=1)
    assert (error < in_bfloat16 / 2).all()
