"""Whatever is cut from codes, or regrouped, stands for the same weights."""

import random
from dataclasses import replace
from typing import get_args

import pytest
import torch

from stanchion_worker.weights import quantised
from stanchion_worker.weights.codes import CODE_BITS, UNUSED, Codes, CodeType, Factor, levels
from tests.worker.weights.random_codes import FORMATS, as_quantised, random_codes

WIDTHS = (16, 40, 96, 100, 256, 288, 576, 768)


def one_by_one(codes, groups=None):
    """The formula, with each factor looked up by the code's place, or else by its group."""
    places = torch.arange(codes.values.shape[1])

    def number(factor):
        if factor.values.shape[1] == 1:
            return factor.values.float()
        return factor.values.float()[:, places // factor.span if groups is None else groups]

    def product(factors):
        return number(factors[0]) * (number(factors[1]) if len(factors) > 1 else 1)

    zero = number(codes.zero) if isinstance(codes.zero, Factor) else codes.zero
    by_place = (levels(codes.type)[codes.values.long()] - zero) * product(codes.scales)
    by_place -= product(codes.minima) if codes.minima else 0
    if codes.inputs is None:
        return by_place
    is_used = codes.inputs != UNUSED
    by_input = torch.empty(len(by_place), int(is_used.sum()))
    by_input[:, codes.inputs[is_used]] = by_place[:, is_used]
    return by_input


def assert_stands_for(codes, expected):
    """And is in the shape that backends rely on."""
    width = codes.values.shape[1]
    assert codes.group_size % 16 == 0
    for factor in codes.factors:
        assert factor.is_per_row or factor.values.shape[1] == -(-width // factor.span)
    if codes.inputs is not None:
        assert len(codes.inputs) == width
        assert sorted(codes.inputs[codes.inputs != UNUSED].tolist()) == [*range(codes.num_inputs)]
    assert codes.dequantised().equal(expected)
    assert one_by_one(codes).equal(expected)


def some_range(rng, size):
    unit = rng.choice([x for x in (1, 8, 16, 32, 128) if x <= size])
    start, stop = sorted(rng.sample([*range(0, size, unit), size], 2))
    return range(start, stop)


def with_span(span, width, seed):
    """Zero points in groups of any size."""
    codes = random_codes("int4-zeros-16", 3, 16 * width, seed)
    narrow = codes.with_factors(lambda x: Factor(x.values[:, : -(-width // span)], span))
    return replace(narrow, values=codes.values[:, :width])


def test_the_formats_cover_every_type_of_code():
    assert {form.type for form in FORMATS.values()} == set(get_args(CodeType)) == set(CODE_BITS)


def test_a_row_worked_out_by_hand():
    codes = Codes(
        type="int4",
        values=torch.tensor([[0, 15, 8, 3]], dtype=torch.uint8),
        scales=(
            Factor(torch.tensor([[2, -3]], dtype=torch.int8), 2),
            Factor(torch.tensor([[0.5]], dtype=torch.float16), 4),
        ),
        zero=8,
        minima=(Factor(torch.tensor([[1.0, 0.25]]), 2),),
        inputs=torch.tensor([2, 0, UNUSED, 1]),
    )
    assert codes.dequantised().tolist() == [[6.0, 7.25, -9.0]]


def test_float_codes_have_the_values_of_their_bits():
    def value(code, exponent_bits, mantissa_bits):
        rest, mantissa = divmod(code, 2**mantissa_bits)
        sign, exponent = divmod(rest, 2**exponent_bits)
        bias = 2 ** (exponent_bits - 1) - 1
        fraction = mantissa / 2**mantissa_bits + (exponent > 0)
        return (-1) ** sign * fraction * 2.0 ** (max(exponent, 1) - bias)

    assert levels("fp4").tolist() == [value(code, 2, 1) for code in range(16)]
    numbers = [code for code in range(256) if code % 128 != 127]
    assert levels("fp8")[numbers].tolist() == [value(code, 4, 3) for code in numbers]


@pytest.mark.parametrize("name", FORMATS)
def test_any_columns_and_columns_of_those_keep_their_weights(name):
    rng = random.Random(name)
    for seed, width in enumerate(WIDTHS * 3):
        codes = random_codes(name, 3, width, seed)
        expected = one_by_one(codes)
        assert_stands_for(codes.of_inputs(range(width)), expected)
        for _ in range(2):
            columns = some_range(rng, codes.num_inputs)
            codes, expected = codes.of_inputs(columns), expected[:, columns.start : columns.stop]
            assert_stands_for(codes, expected)


@pytest.mark.parametrize("span", [1, 8, 20, 24, 48, 80, 100])
def test_groups_of_any_size_become_whole_runs(span):
    rng = random.Random(span)
    for seed, width in enumerate(WIDTHS * 2):
        codes, columns = with_span(span, width, seed), some_range(rng, width)
        expected = one_by_one(codes)
        assert_stands_for(codes.of_inputs(range(width)), expected)
        assert_stands_for(codes.of_inputs(columns), expected[:, columns.start : columns.stop])


@pytest.mark.parametrize("span", [8, 16, 24, 32, 128])
@pytest.mark.parametrize("is_even", [True, False])
def test_each_code_takes_the_factors_of_the_group_that_it_is_given(span, is_even):
    rng = random.Random(span)
    for seed, width in enumerate(WIDTHS):
        codes, columns = with_span(span, width, seed), some_range(rng, width)
        places = rng.sample(range(width), width) if is_even else rng.choices(range(width), k=width)
        groups = torch.tensor(places, dtype=torch.int32) // span
        expected, regrouped = one_by_one(codes, groups), codes.in_groups(groups)
        assert_stands_for(regrouped.of_inputs(range(width)), expected)
        assert_stands_for(regrouped.of_inputs(columns), expected[:, columns.start : columns.stop])


def test_what_is_in_order_or_cut_between_groups_needs_no_list_of_inputs():
    codes = random_codes("int4-zeros-128", 3, 512)
    assert codes.in_groups(torch.arange(512) // 128) is codes
    half = codes.of_inputs(range(256, 512))
    assert (half.inputs, half.group_size, half.values.shape) == (None, 128, (3, 256))


@pytest.mark.parametrize("name", FORMATS)
def test_parts_of_parts_are_those_of_the_whole_matrix(name):
    rng, codes = random.Random(name), random_codes(name, 40, 320)
    for _ in range(10):
        weight, expected = as_quantised(codes, 4), one_by_one(codes)
        for _ in range(2):
            run, count = some_range(rng, len(weight)), len(weight)
            listed = torch.tensor(rng.choices(range(count), k=count))
            rows = rng.choice([slice(run.start, run.stop), slice(run.start, None, 3), listed])
            own = some_range(rng, weight.shape[1])
            columns = slice(own.start, own.stop)
            weight, expected = weight.part(rows, columns), expected[rows, columns]
            assert weight.shape == expected.shape
            assert_stands_for(weight.codes(), expected)
            assert weight.dequantised(torch.bfloat16).equal(expected.bfloat16())


def test_nothing_is_unpacked_until_it_is_asked_for_and_then_in_pieces(monkeypatch):
    monkeypatch.setattr(quantised, "_PIECE_CODES", 200 * 64)
    codes, asked = random_codes("Q4_K", 500, 256), []
    whole = as_quantised(codes, 4.5)
    watched = replace(whole, unpack=lambda rows: asked.append(rows) or whole.unpack(rows))
    part = watched.part(slice(10, 460), slice(64, 128))
    assert not asked
    assert part.dequantised(torch.float32).equal(one_by_one(codes)[10:460, 64:128])
    assert asked == [slice(10, 202), slice(202, 394), slice(394, 460)]
