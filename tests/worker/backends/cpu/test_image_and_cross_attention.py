"""Rope's axes, two-way runs and cross-attention: like the portable backend, and invariant."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from stanchion_worker.backends.self_check import find_faults
from stanchion_worker.plan import Chunk, StepPlan, Window
from tests.worker.backends.cpu.sequences import (
    LENGTHS,
    geometry_of,
    native,
    portable,
    prepare,
    relative_error,
)
from tests.worker.backends.cpu.test_attention import LATENT, OTHER, PLAIN, attend_with

LENGTH = LENGTHS[0]
RUNS = ((0, 5), (5, 9), (40, 41), (200, 300), (480, 520))  # two of them cross a span's end
CUTS = (0, 9, 10, 41, 150, 300, 301, 520, LENGTH)
PLACES = tuple([p // 3 + p % n for p in range(LENGTH)] for n in (1, 5, 11))
FORMATS = [
    ("float32", torch.float32, 5e-5),
    ("auto", torch.bfloat16, 2**-8),
    ("fp8", torch.float32, 0.03),
]
TABLES = [*range(40, 0, -1)], [*range(140, 40, -1)]


def results(run, cuts=(0, LENGTH), places=PLACES, runs=RUNS):
    rows = []
    for start, end in pairwise(cuts):
        chunk = Chunk(
            start,
            end - start,
            TABLES[0],
            TABLES[1:],
            rope_places=places and tuple(axis[start:end] for axis in places),
            two_way_runs=tuple(each for each in runs if start < each[1] <= end),
        )
        rows.append(run(StepPlan(list(range(start, end)), [chunk], [], [])))
    return torch.cat(rows)


def with_axes(spec):
    return replace(spec, rope_axes=tuple(i % 3 for i in range(len(spec.rope_frequencies))))


@pytest.mark.parametrize(("cache_type", "dtype", "tolerance"), FORMATS)
@pytest.mark.parametrize("window", [None, Window(21), Window(270)])
def test_tokens_of_an_image_have_places_and_see_each_other(
    instruction_set, window, cache_type, dtype, tolerance
):
    spec = replace(with_axes(PLAIN), sees_ahead=True, window=window)
    geometry = geometry_of(layers=(OTHER, spec, spec), cache_type=cache_type, weight_dtype=dtype)
    build, (qkv,) = attend_with(spec)
    inputs = [qkv.bfloat16().float()]
    whole = results(prepare(native(geometry, instruction_set), build, inputs))
    assert relative_error(whole, results(prepare(portable(geometry), build, inputs))) < tolerance
    run = prepare(native(geometry, instruction_set, 9), build, inputs)
    assert torch.equal(results(run, CUTS), whole)
    for start in (203, 256, 299):  # after a hit that ends inside a run
        assert torch.equal(results(run, (start, 310)), whole[start:310])


def test_latents_turn_by_their_places(instruction_set):
    geometry = geometry_of(layers=(OTHER, *[with_axes(LATENT)] * 2))
    operation = attend_with(LATENT)
    actual = results(prepare(native(geometry, instruction_set), *operation))
    assert relative_error(actual, results(prepare(portable(geometry), *operation))) < 5e-5


def test_text_keeps_its_bits_and_other_layers_heed_no_image(instruction_set):
    operation = attend_with(PLAIN)

    def run_with(spec):
        return prepare(native(geometry_of(layers=(OTHER, spec, spec)), instruction_set), *operation)

    plain, heeding = run_with(PLAIN), run_with(replace(with_axes(PLAIN), sees_ahead=True))
    expected = results(plain, places=None, runs=())
    assert torch.equal(results(plain), expected)
    assert torch.equal(results(heeding, places=None, runs=()), expected)
    assert torch.equal(results(heeding, places=([*range(LENGTH)],) * 3, runs=()), expected)


@pytest.mark.parametrize(("cache_type", "dtype", "tolerance"), FORMATS)
@pytest.mark.parametrize("length", [7, 256, 1500])
def test_every_query_sees_all_stored_entries_and_nothing_beyond(
    instruction_set, length, cache_type, dtype, tolerance
):
    spec = replace(PLAIN, rope_frequencies=(), cross_length=length)
    geometry = geometry_of(layers=(OTHER, spec, spec), cache_type=cache_type, weight_dtype=dtype)
    queries, entries = torch.randn(LENGTH, 4, 48).bfloat16().float(), torch.randn(length, 2, 2, 48)

    def run_on(backend):
        run = prepare(backend, lambda ops: ops.shared_attention(2), [queries.flatten(1)])
        backend.store(2, TABLES[1], entries.flatten(1))
        backend.store(1, TABLES[1], torch.full_like(entries, torch.nan).flatten(1))
        return run

    keys, values = entries.repeat_interleave(2, dim=2).unbind(1)
    weights = (torch.einsum("thd,khd->thk", queries, keys) * spec.scale).softmax(2)
    expected = torch.einsum("thk,khd->thd", weights, values).flatten(1)
    whole = results(run_on(native(geometry, instruction_set)))
    assert relative_error(whole, expected) < 2 * tolerance
    assert relative_error(results(run_on(portable(geometry))), expected) < 2 * tolerance
    assert torch.equal(results(run_on(native(geometry, instruction_set, 9)), CUTS), whole)


def test_entries_that_do_not_fit_are_refused():
    spec = replace(PLAIN, rope_frequencies=(), cross_length=100)
    backend = native(geometry_of(layers=(spec,)), "generic")
    prepare(backend, lambda ops: ops.shared_attention(0), [torch.zeros(1, 192)])
    with pytest.raises(ValueError, match="all its entries"):
        backend.store(0, TABLES[1], torch.zeros(99, 192))
    with pytest.raises(ValueError, match="must hold every entry"):
        backend.store(0, [1, 2], torch.zeros(100, 192))


@pytest.mark.parametrize(
    ("spec", "mistake"),
    [
        (with_axes(PLAIN), {"rope_axes": (0,) * 24}),
        (replace(PLAIN, sees_ahead=True, window=Window(512)), {"sees_ahead": False}),
        (replace(PLAIN, rope_frequencies=(), cross_length=1500), {"cross_length": 288}),
    ],
    ids=["axes", "runs", "cross"],
)
def test_the_self_check_passes_the_kernels_and_notices_a_mistake(spec, mistake):
    def mistaken(sizes, fallbacks):
        return portable(replace(sizes, layers=tuple(replace(x, **mistake) for x in sizes.layers)))

    def right(sizes, fallbacks):
        return native(sizes, "generic", fallbacks=fallbacks)

    geometry = geometry_of(layers=(spec,), operations={"attention"})
    assert not find_faults(right, geometry, 1e-4)
    assert "differs from the reference" in find_faults(mistaken, geometry, 0.03)["attention"]
