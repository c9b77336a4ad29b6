"""Latents in an 8-bit cache, and an indexer's picks among them, against the portable backend."""

import random
from dataclasses import replace

import pytest
import torch

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda import latents
from stanchion_worker.backends.cuda.backend import CudaBackend
from stanchion_worker.backends.cuda.kernels.indexer import pick_best
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.backends.self_check import find_faults
from stanchion_worker.operations import AttentionSpec, Indexer, Sharpening
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.accelerators.scenarios import CUDA_TYPES, IS_INTERPRETED, ragged_plans
from tests.worker.backends.accelerators.test_cuda_kernels import NUM_BLOCKS, assert_close, noise
from tests.worker.backends.accelerators.test_int8_attention import assert_rounded_alike

slow = pytest.mark.slow


def spec_of(num_heads, latent_size, num_pairs, **fields):
    return AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=1,
        head_size=latent_size + 2 * num_pairs,
        latent_size=latent_size,
        rope_frequencies=tuple(0.8**index for index in range(num_pairs)),
        rope_gain=1.3,
        custom_scale=0.15,
        **fields,
    )


def geometry_of(spec, dtype, cache_type, **fields):
    sizes = {"context_length": 2000, "max_step_tokens": 1024} | fields
    return Geometry(layers=(spec, spec), weight_dtype=dtype, cache_type=cache_type, **sizes)


def index_tables(indexer, has_ties):
    """With ties, merits are equal or far apart, so that no rounding changes a pick."""
    queries, keys = noise(64, indexer.num_heads, indexer.head_size), noise(64, indexer.head_size)
    weights = noise(64, indexer.num_heads)
    if has_ties:
        queries, keys, weights = queries.round(), (keys * 2).round(), weights[:, :1].sign()
        queries[..., :-1] = keys[..., :-1] = 0
        queries, weights = queries.abs(), weights.repeat(1, indexer.num_heads)
    return [queries.flatten(1), keys, weights]


def ragged_outputs(gpu, geometry, has_ties=True):
    """The kernels' and the reference's, for each step, in a cache that starts as NaN."""
    spec, dtype = geometry.layers[0], geometry.weight_dtype
    num_heads, size = spec.num_heads, spec.latent_size
    tables = [noise(64, num_heads * (16 + spec.head_size - size)), noise(64, spec.head_size)]
    tables += index_tables(spec.indexer, has_ties) if spec.indexer else []

    def prepared(backend):
        inputs = [backend.embedding(Floats(table.to(dtype))) for table in tables]
        attend = backend.latent_attention(1, *(noise(2, num_heads, 16, size) / size**0.5).to(dtype))
        return backend.prepare(lambda: attend(*(embed() for embed in inputs)), NUM_BLOCKS)

    cuda = CudaBackend(geometry, gpu, set())
    run, run_reference = prepared(cuda), prepared(PortableBackend(geometry, torch.device("cpu")))
    (storage,) = cuda._cache.storages
    assert isinstance(storage, latents.TransformedLatents)
    with torch.inference_mode():
        (storage._cache if storage._scales is None else storage._scales).fill_(torch.nan)
    num_steps, max_tokens = (2, 18) if IS_INTERPRETED else (10, 100)
    plans = ragged_plans(random.Random(1), 16, NUM_BLOCKS, num_steps, max_tokens)
    return [(run(plan), run_reference(plan)) for plan in plans]


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize(
    "spec",
    [
        spec_of(3, 112, 18, sharpening=Sharpening(0.5, 9, 1)),  # a run has some of both parts
        pytest.param(spec_of(2, 32, 4), marks=slow),  # no run is whole
        pytest.param(spec_of(20 if IS_INTERPRETED else 128, 512, 32), marks=slow),
    ],
    ids=lambda spec: str(spec.head_size),
)
def test_latents_in_eight_bits(gpu, dtype, spec):
    for actual, expected in ragged_outputs(gpu, geometry_of(spec, dtype, "fp8")):
        assert_rounded_alike(actual, expected, dtype)


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize("cache_type", [pytest.param("auto", marks=slow), "fp8"])
@pytest.mark.parametrize(
    "spec",
    [
        spec_of(3, 64, 4, indexer=Indexer(3, 80, 7)),
        pytest.param(spec_of(64, 512, 32, indexer=Indexer(64, 128, 12)), marks=slow),
    ],
    ids=["small", "real"],
)
def test_of_equal_merits_the_earlier_is_picked(gpu, monkeypatch, dtype, cache_type, spec):
    monkeypatch.setattr(latents, "_MAX_MERITS", 11 * 2048)  # so that a prompt goes in parts
    check = assert_rounded_alike if cache_type == "fp8" else assert_close
    for actual, expected in ragged_outputs(gpu, geometry_of(spec, dtype, cache_type)):
        check(actual, expected, dtype)


def test_an_indexer_rotates_and_weighs_its_heads(gpu):
    """In float32, where no rounding tips a pick."""
    geometry = geometry_of(spec_of(2, 48, 6, indexer=Indexer(5, 24, 6)), torch.float32, "auto")
    for actual, expected in ragged_outputs(gpu, geometry, has_ties=False):
        assert_close(actual, expected, torch.float32)


@pytest.mark.parametrize("spread", [1, 3, 300, 70_000, 2**31 - 1])
def test_the_best_of_a_long_context_are_listed_in_order(gpu, spread):
    width, num_picked, lengths = 1024, 100, [0, 1, 100, 101, 1000]
    generator = torch.Generator().manual_seed(spread)
    merits = torch.randint(-spread, spread + 1, (5, width), generator=generator, dtype=torch.int32)
    table = torch.randperm(width // 16, generator=generator, dtype=torch.int32)
    tiles = [[row, min(n, 1), max(n - 1, 0), 0] for row, n in enumerate(lengths)]
    tiles = torch.tensor(tiles, dtype=torch.int32, device=gpu)
    picks, picked_tiles = tiles.new_full((5, num_picked), -1), torch.empty_like(tiles)
    pick_best[(5,)](
        *(merits.to(gpu), tiles, table.to(gpu), picks, picked_tiles),
        *(num_picked, width, 16, 256),
    )
    for row, length in enumerate(lengths):
        best = merits[row, :length].argsort(descending=True, stable=True)[:num_picked].sort().values
        slots = (table[best // 16] * 16 + best % 16).tolist()
        assert picks[row].tolist() == slots + [-1] * (num_picked - len(slots))
        _, num_tokens, last, _ = picked_tiles[row].tolist()
        assert num_tokens * (last + 1) == len(slots)


@slow
@pytest.mark.parametrize("cache_type", ["auto", "fp8"])
def test_the_self_check_passes_an_indexer_and_finds_a_wrong_one(gpu, monkeypatch, cache_type):
    spec = spec_of(2, 64, 4, indexer=Indexer(2, 64, 2048))
    geometry = geometry_of(spec, torch.float16, cache_type, context_length=64)
    geometry = replace(geometry, operations={"attention"})

    def faults():
        return find_faults(lambda sizes, rest: CudaBackend(sizes, gpu, rest), geometry, 0.005)

    assert not faults()
    pick = latents.TransformedLatents._pick
    monkeypatch.setattr(
        latents.TransformedLatents,
        "_pick",
        lambda self, indexer, tiles, queries, *rest: pick(self, indexer, tiles, -queries, *rest),
    )
    assert "differs from the reference" in faults()["attention"]
