"""Quantised weights stay small on the portable backend, and give their reference's results."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.portable import packed
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.backends.portable.packed import PackedMatrix
from stanchion_worker.operations import FeedForward, Projection, Router
from stanchion_worker.plan import StepPlan
from stanchion_worker.weights import quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import ALL, Floats
from tests.worker.weights.random_codes import FORMATS, random_quantised

CPU = torch.device("cpu")
TOKEN_IDS = [3, 149, 0, 3]


class Memory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made within it and are still alive."""

    def __init__(self):
        super().__init__()
        self._storages, self.peak = weakref.WeakSet(), 0

    @property
    def num_bytes(self):
        return sum(storage.nbytes() for storage in self._storages)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = [x.untyped_storage() for x in tree_leaves(args) if torch.is_tensor(x)]
        made = [x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)]
        self._storages.update(x for x in made if x not in given)
        self.peak = max(self.peak, self.num_bytes)
        return result


@pytest.fixture
def backend():
    geometry = Geometry(layers=(), weight_dtype=torch.float32, context_length=8, max_step_tokens=8)
    backend = PortableBackend(geometry, CPU)
    backend.allocate_cache(0)
    backend.begin(StepPlan(TOKEN_IDS, [], [], []))
    return backend


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(packed, "_CPU_PIECE", 1)
    monkeypatch.setattr(quantised, "_PIECE_CODES", 1)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def widened(part):
    return Projection(Floats(part.weight.dequantised(torch.float32)), part.bias)


@pytest.mark.parametrize("name", FORMATS)
def test_rows_have_the_bits_of_the_reference_whatever_part_a_rank_takes(name, small_pieces):
    whole, chosen = random_quantised(name, 200, 576), torch.tensor([199, 0, 7, 7])
    for columns in (ALL, slice(288, 576), slice(144, 288), slice(7, 330), slice(0, 1)):
        weight = whole.part(ALL, columns)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            matrix, expected = PackedMatrix(weight, CPU, dtype), weight.dequantised(dtype)
            assert matrix.rows(ALL).equal(expected)
            assert matrix.rows(chosen).equal(expected[chosen])
    assert matrix.rows(chosen[:0]).shape == (0, 1)


@pytest.mark.parametrize("name", FORMATS)
def test_it_holds_little_more_than_is_stored_and_works_within_its_workspace(
    name, backend, small_pieces
):
    for num_inputs, columns in ((1024, ALL), (2048, slice(1024, 2048)), (1023, ALL)):
        weight = random_quantised(name, 320, num_inputs).part(ALL, columns)
        x = noise(1, weight.shape[1])
        with Memory() as held:
            linear = backend.linear(Projection(weight))
        # A rank then has inputs of every group, and some groups' factors twice.
        is_scattered = FORMATS[name].is_shuffled and columns != ALL
        limit = 1.25 if is_scattered else 1.1
        assert 1 <= held.num_bytes / (320 * weight.shape[1] * weight.bits / 8) < limit
        with Memory() as step:
            linear(x)
        assert step.peak <= backend.workspace_bytes(linear) <= 64 * 1024 * 20


def test_loading_never_holds_the_widened_matrix(backend, small_pieces):
    weight = random_quantised("Q5_K", 192 * 20, 256)
    with Memory() as memory:
        backend.linear(Projection(weight))
    assert memory.peak < len(weight) * 256


@pytest.mark.parametrize("name", ["Q4_K", "int4-desc-act", "NVFP4"])
@pytest.mark.parametrize("num_rows", [0, 5])
def test_a_product_in_pieces_adds_its_bias_and_its_residual(name, num_rows, backend, small_pieces):
    part = Projection(random_quantised(name, 150, 256), noise(150))
    x, residual = noise(num_rows, 256), noise(num_rows, 150)
    expected = x @ part.weight.dequantised(torch.float32).T + part.bias + residual
    torch.testing.assert_close(backend.linear(part)(x, residual), expected)


def test_a_tied_table_is_held_once_and_a_lookup_widens_only_its_rows(backend):
    table, x = random_quantised("Q6_K", 1500, 256), noise(3, 256)
    with Memory() as held:
        embed, head = backend.tied_embedding(Projection(table))
    assert held.num_bytes < 1.01 * 1500 * 256 * table.bits / 8
    with Memory() as step:
        rows = embed()
    assert step.peak < 4 * rows.nbytes
    expected = table.dequantised(torch.float32)
    assert rows.equal(expected[TOKEN_IDS])
    assert backend.embedding(table)().equal(rows)
    torch.testing.assert_close(head(x), x @ expected.T)


def test_each_part_of_a_product_keeps_its_own_scheme(backend):
    int8 = W8A8((noise(64, 256) * 40).clamp(-127, 127).to(torch.int8), noise(64).abs() / 800)
    weights = [
        *(random_quantised(name, 64, 256, seed) for seed, name in enumerate(["Q4_K"] * 2)),
        *(random_quantised("Q6_K", 64, 256), int8, int8.part(slice(0, 32))),
        Floats(noise(2, 256)),
    ]
    parts = [Projection(x, noise(len(x)) if index % 2 else None) for index, x in enumerate(weights)]
    with Memory() as held:
        linear = backend.linear(*parts)
    assert held.num_bytes < 1.05 * 256 * (128 * 4.5 / 8 + 64 * 6.6 / 8 + 96 + 2 * 4)
    x = (noise(3, 256) * 40).round().clamp(-127, 127).index_fill(1, torch.tensor(0), 127) / 128
    residual = noise(3, 290)
    expected = backend.linear(*map(widened, parts))(x, residual)
    torch.testing.assert_close(linear(x, residual), expected)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_only_the_chosen_experts_are_dequantised(backend, monkeypatch, activation):
    def matrices(seed):
        kinds = ("MXFP4", 32, 64), ("Q4_0", 32, 64), ("FP8-row", 64, 32)
        return [Projection(random_quantised(*kind, seed), noise(kind[1])) for kind in kinds]

    experts = [matrices(seed) for seed in range(6)]
    router, x = Router(weight=noise(6, 64), num_chosen=2), noise(1, 64)
    mix = backend.experts(router, [FeedForward(*each) for each in experts], activation)
    twins = [FeedForward(*map(widened, each)) for each in experts]
    rows, read = PackedMatrix.rows, []
    monkeypatch.setattr(PackedMatrix, "rows", lambda *given: read.append(given) or rows(*given))
    torch.testing.assert_close(mix(x), backend.experts(router, twins, activation)(x))
    assert len(read) == 2 * 3


@pytest.mark.parametrize("name", FORMATS)
def test_a_step_meets_no_float8_and_no_tensor_of_the_host(name):
    """The meta device has no values, so reading one would fail too."""

    class Strict(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            for each in filter(torch.is_tensor, tree_leaves(args)):
                assert each.is_meta, operation
                assert "float8" not in str(each.dtype), operation
            return operation(*args, **kwargs or {})

    meta = torch.device("meta")
    matrix = PackedMatrix(random_quantised(name, 8, 256), meta, torch.float16)
    token_ids = torch.zeros(3, dtype=torch.long, device=meta)
    with Strict():
        logits = matrix.linear(None, matrix.rows(token_ids))
    assert (logits.shape, logits.dtype) == ((3, 8), torch.float16)
