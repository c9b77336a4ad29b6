"""Each native operation against float64 or portable arithmetic, at sizes that fit no tile."""

from typing import get_args

import numpy as np
import pytest
import torch

from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu.backend import CpuBackend
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.operations import Activation, AttentionSpec
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.cpu.sequences import relative_error

# Format: (the checkpoint's type, the error allowed relative to a row's largest output).
FORMATS = {
    "float32": (torch.float32, 1e-5),
    "bfloat16": (torch.bfloat16, 1e-5),
    "bfloat16_dot": (torch.bfloat16, 3e-5),
    "float16": (torch.float16, 1e-5),
    "int16": (torch.bfloat16, 1e-3),
    "int8": (torch.bfloat16, 5e-2),
}


@pytest.fixture
def processor(instruction_set):
    return _kernels.Processor(instruction_set, 3)


def apply(operation, *tensors, token_ids=()):
    num_rows = len(tensors[0]) if tensors else len(token_ids)
    inputs = [_kernels.Rows(num_rows, tensor.shape[1]) for tensor in tensors]
    for rows, tensor in zip(inputs, tensors, strict=True):
        rows.resize(num_rows)
        rows.view()[:] = tensor.numpy()
    out = _kernels.Rows(num_rows, operation.output_width([x.shape[1] for x in tensors]))
    program = _kernels.Program()
    program.append(operation, inputs, out)
    program.run(_kernels.Step(StepPlan(list(token_ids), [], [], [])))
    return torch.from_numpy(out.view())


def linear(processor, name, *parts, bias=(), gated=False):
    matrix = _kernels.dense_matrix(processor, parts, _kernels.Format[name], gated)
    return _kernels.Linear(processor, matrix, bias)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("num_rows", "num_inputs"), [(1, 1), (5, 67), (29, 192), (130, 1500)])
def test_linear_matches_float64(processor, name, num_rows, num_inputs):
    dtype, tolerance = FORMATS[name]
    weight, bias = torch.randn(107, num_inputs).to(dtype), torch.randn(107)
    x, residual = torch.randn(num_rows, num_inputs), torch.randn(num_rows, 107)
    operation = linear(processor, name, weight[:70], weight[70:], bias=bias.tolist())
    expected = x.double() @ weight.double().T + bias + residual
    assert relative_error(apply(operation, x, residual), expected) < tolerance


@pytest.mark.parametrize("name", FORMATS)
def test_gated_linear_matches_float64_even_where_the_gate_saturates(processor, name):
    dtype, tolerance = FORMATS[name]
    weight, bias, x = torch.randn(90, 75).to(dtype), torch.randn(90), torch.randn(14, 75)
    x[:3] *= 100
    operation = linear(processor, name, *weight.chunk(2), bias=bias.tolist(), gated=True)
    gates, values = (x.double() @ weight.double().T + bias).chunk(2, dim=1)
    assert relative_error(apply(operation, x), gates * gates.sigmoid() * values) < tolerance


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_of_a_product_does_not_depend_on_the_others(processor, name):
    operation = linear(processor, name, torch.randn(50, 333).to(FORMATS[name][0]))
    x = torch.randn(26, 333)
    x[3, 200] = torch.nan
    alone = torch.cat([apply(operation, row[None]) for row in x])
    assert alone[3].isnan().all()
    assert alone[4:].isfinite().all()
    for count in range(2, len(x) + 1):
        np.testing.assert_array_equal(apply(operation, x[:count]), alone[:count])


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize("num_outputs", [410, 590, 810])
@pytest.mark.parametrize("gated", [False, True])
def test_few_rows_that_take_several_panels_at_once_get_the_same_bits(
    processor, name, num_outputs, gated
):
    weight, bias = torch.randn(num_outputs, 150).to(FORMATS[name][0]), torch.randn(num_outputs)
    operation = linear(processor, name, *weight.chunk(2), bias=bias.tolist(), gated=gated)
    x, residual = torch.randn(5, 150), torch.randn(5, num_outputs // (1 + gated))
    together = apply(operation, x, residual)
    for count in (1, 2):
        assert torch.equal(apply(operation, x[:count], residual[:count]), together[:count])


@pytest.mark.parametrize("name", ["int16", "int8"])
@pytest.mark.parametrize("size", [1e-9, 0.999, 1.0, 1.41, 3e9])
def test_integer_sums_do_not_overflow_when_every_product_has_one_sign(processor, name, size):
    weight = torch.tensor([[size], [-size]]).repeat(1, 1024)
    x = torch.tensor([[size], [-size]]).repeat(1, 1024)
    actual = apply(linear(processor, name, weight), x)
    assert relative_error(actual, x.double() @ weight.double().T) < 1e-3


@pytest.mark.parametrize("name", ["int16", "int8"])
def test_quantising_keeps_zeros_and_nan(processor, name):
    weight = torch.tensor([[0.0, 0.0], [1.0, torch.nan], [1.0, 1.0]])
    actual = apply(linear(processor, name, weight), torch.tensor([[0.0, 0.0], [2.0, 0.0]]))
    np.testing.assert_allclose(actual, [[0, np.nan, 0], [0, np.nan, 2]], rtol=1e-2)


@pytest.mark.parametrize("name", FORMATS)
def test_embedding_reads_rows_back_from_packed_weights(processor, name):
    dtype, tolerance = FORMATS[name]
    table = torch.randn(70, 301).to(dtype)
    matrix = _kernels.dense_matrix(processor, [table], _kernels.Format[name])
    actual = apply(_kernels.embedding(processor, matrix), token_ids=[69, 0, 33, 33])
    error = relative_error(actual, table[[69, 0, 33, 33]].float())
    assert error < tolerance if name.startswith("int") else error == 0


def test_every_float16_is_widened_exactly(processor):
    table = torch.arange(2**16).to(torch.int16).view(torch.float16).view(256, 256)
    matrix = _kernels.dense_matrix(processor, [table], _kernels.Format.float16)
    actual = apply(_kernels.embedding(processor, matrix), token_ids=range(256))
    np.testing.assert_array_equal(actual, table.float())


@pytest.mark.parametrize("width", [1, 30, 64, 577])
def test_rms_norm_matches_float64(processor, width):
    x, weight = torch.randn(70, width) * 5, torch.randn(width)
    expected = torch.nn.functional.rms_norm(x.double(), [width], weight.double(), 1e-5)
    actual = apply(_kernels.rms_norm(processor, weight.tolist(), 1e-5), x)
    assert relative_error(actual, expected) < 1e-6


@pytest.mark.parametrize("kind", get_args(Activation))
@pytest.mark.parametrize(("width", "is_gated"), [(1, False), (77, False), (2, True), (154, True)])
def test_activations_match_portable_and_keep_nan_to_itself(processor, kind, width, is_gated):
    x = torch.randn(70, width) * torch.logspace(-2, 4, 70)[:, None]
    x[0, 0] = torch.nan
    _, portable = attention_backends("generic", "auto", 1, 1, 16)
    operation = _kernels.activation(processor, _kernels.Activation[kind], is_gated)
    actual, expected = apply(operation, x), portable.activation(kind, is_gated)(x.double())
    size = x.abs().amax(1, keepdim=True).nan_to_num(1) ** (1 + is_gated)
    torch.testing.assert_close(
        actual.double() / size, expected / size, atol=1e-6, rtol=1e-6, equal_nan=True
    )
    np.testing.assert_array_equal(torch.cat([apply(operation, row[None]) for row in x]), actual)


def test_adding_and_scaling_round_as_float32_does(processor):
    x, y = torch.randn(2, 70, 77)
    assert torch.equal(apply(_kernels.scaled_sum(processor, 1), x, y), x + y)
    assert torch.equal(apply(_kernels.scaled_sum(processor, 0.3), x), x * 0.3)


@pytest.mark.parametrize("limit", [0.7, 50.0])
def test_a_soft_cap_is_exact_near_zero_and_at_infinity(processor, limit):
    x = torch.randn(70, 77) * torch.logspace(-6, 4, 70)[:, None]
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    actual = apply(_kernels.soft_cap(processor, limit), x).double()
    expected = limit * (x.double() / limit).tanh()
    torch.testing.assert_close(actual, expected, atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("width", [1, 777])
def test_multiplying_rounds_as_float32_does(processor, width):
    x, y = torch.randn(70, 777), torch.randn(70, width)
    assert torch.equal(apply(_kernels.multiply(processor), x, y), x * y)


@pytest.mark.parametrize("part", [range(77), range(5, 6), range(30, 77), range(1, 77, 3)])
def test_columns_are_copied(processor, part):
    x, operation = torch.randn(70, 77), _kernels.columns(processor, part[0], len(part), part.step)
    assert torch.equal(apply(operation, x), x[:, part])


def attention_backends(instruction_set, cache_type, num_heads, num_kv_heads, head_size):
    spec = AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        rope_frequencies=tuple(0.5**i for i in range(head_size // 2)),
    )
    geometry = Geometry(
        layers=(spec,),
        weight_dtype=torch.float32,
        cache_type=cache_type,
        block_size=32,
        context_length=1024,
        max_step_tokens=640,
    )
    return (
        CpuBackend(geometry, instruction_set=instruction_set, num_threads=3),
        PortableBackend(geometry, torch.device("cpu")),
    )


def attention_over(backend, qkv_table):
    embed, attend = backend.embedding(Floats(qkv_table)), backend.attention(0)
    return backend.prepare(lambda: attend(embed()), 24)


@pytest.mark.parametrize(
    ("cache_type", "tolerance"), [("float32", 2e-5), ("float16", 1e-3), ("auto", 1e-3)]
)
@pytest.mark.parametrize("heads", [(1, 1, 16), (9, 3, 64), (7, 1, 80), (4, 2, 128)])
def test_attention_matches_portable_over_ragged_steps(
    instruction_set, cache_type, tolerance, heads
):
    table = torch.randn(640, (heads[0] + 2 * heads[1]) * heads[2])
    backends = attention_backends(instruction_set, cache_type, *heads)
    native, portable = (attention_over(backend, table) for backend in backends)
    long, short = list(range(23, 4, -1)), [1, 3]
    for chunks in (
        [Chunk(0, 250, long), Chunk(0, 1, short)],
        [Chunk(1, 33, short), Chunk(250, 261, long)],
        [Chunk(511, 3, long)],
        [Chunk(514, 1, long), Chunk(34, 1, short)],
    ):
        tokens = torch.randperm(640)[: sum(chunk.num_tokens for chunk in chunks)].tolist()
        plan = StepPlan(tokens, chunks, [], [])
        assert relative_error(native(plan), portable(plan)) < tolerance


def test_values_round_to_the_nearest_float16_and_saturate(instruction_set):
    values = torch.randn(600, 16) * 2.0 ** torch.randint(-28, 19, (600, 16))
    values[0, :4] = torch.tensor([1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25])  # ties
    native, _ = attention_backends(instruction_set, "float16", 1, 1, 16)
    attend = attention_over(native, torch.cat([torch.zeros(600, 32), values], dim=1))
    # A sequence's first token attends to itself alone, and so returns its cached value.
    for first in range(0, 600, 24):
        chunks = [Chunk(0, 1, [block]) for block in range(24)]
        actual = attend(StepPlan(list(range(first, first + 24)), chunks, [], []))
        assert torch.equal(actual, values[first : first + 24].clamp(-65504, 65504).half().float())


def test_mismatched_shapes_are_refused_when_recorded(processor):
    operation = linear(processor, "float32", torch.zeros(8, 4))
    with pytest.raises(ValueError, match="inputs' width"):
        _kernels.Program().append(operation, [_kernels.Rows(1, 5)], _kernels.Rows(1, 8))
    with pytest.raises(ValueError, match="wrong width"):
        _kernels.Program().append(operation, [_kernels.Rows(1, 4)], _kernels.Rows(1, 9))
    with pytest.raises(ValueError, match="one width"):
        _kernels.scaled_sum(processor, 1).output_width([4, 5])
    with pytest.raises(ValueError, match="second of one column"):
        _kernels.multiply(processor).output_width([4, 2])
    with pytest.raises(ValueError, match="some of a row's"):
        _kernels.columns(processor, 2, 3, 1).output_width([4])
    with pytest.raises(ValueError, match="equal halves"):
        _kernels.activation(processor, _kernels.Activation.relu, True).output_width([5])
    with pytest.raises(ValueError, match="same inputs"):
        linear(processor, "float32", torch.zeros(8, 4), torch.zeros(8, 5))


def test_trimming_a_buffer_keeps_the_rows_in_use():
    rows = _kernels.Rows(64, 2**16)
    rows.resize(64)
    rows.view()[:] = 1
    rows.resize(13)
    rows.trim(2)
    assert (rows.view() == 1).all()
