"""The default product of `neon_i8mm`, whose rounding every instruction set can repeat."""

from pathlib import Path

import pytest
import torch

from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu import startup
from stanchion_worker.runner import RunnerOptions
from tests.worker.backends.cpu.sequences import relative_error
from tests.worker.backends.cpu.test_kernels import apply, linear
from tests.worker.backends.stepping import load, logits_of, random_tokens


@pytest.fixture
def processor(instruction_set):
    return _kernels.Processor(instruction_set, 3)


@pytest.fixture
def as_default(monkeypatch):
    monkeypatch.setattr(_kernels.Processor, "bfloat16_format", _kernels.Format.bfloat16_dot)


def test_an_activation_is_rounded_to_a_sum_of_two_bfloat16(processor):
    x = torch.randn(9, 70) * 10 ** torch.linspace(-20, 30, 70)
    x[0, :2] = 1 + 2**-9 + torch.tensor([2**-17, 3 * 2**-17])  # ties
    operation = linear(processor, "bfloat16_dot", torch.eye(70).bfloat16())
    high = x.bfloat16().float()
    assert torch.equal(apply(operation, x), high + (x - high).bfloat16())


def test_outliers_do_not_overflow_and_nan_spoils_only_its_row(processor):
    weight, x = torch.randn(50, 333).bfloat16(), torch.randn(7, 333)
    weight[:, 5] *= 1e4
    x[::2, 5] = 1e30
    x[3, 9] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # rounding may carry
    actual = apply(linear(processor, "bfloat16_dot", weight), x)
    assert actual[3].isnan().all()
    others = [0, 1, 2, 4, 5, 6]
    expected = x[others].double() @ weight.double().T
    assert relative_error(actual[others], expected) < 3e-5


def test_float16_weights_are_refused(processor):
    assert processor.float16_format != _kernels.Format.bfloat16_dot
    with pytest.raises(ValueError, match="must be of its format"):
        linear(processor, "bfloat16_dot", torch.randn(4, 4).half())


def test_every_operation_passes_the_self_check(as_default, caplog):
    geometry = Geometry(layers=(), weight_dtype=torch.bfloat16, context_length=1, max_step_tokens=1)
    startup.checked_backend(geometry, RunnerOptions(folder=Path()))
    assert not caplog.records


def test_a_model_stays_near_float32_and_ignores_its_chunks(tiny, as_default, small_pools, caplog):
    tokens, runner = random_tokens(40), load("cpu", tiny)
    actual = logits_of(runner, tokens)
    assert not caplog.records
    assert torch.equal(logits_of(runner, tokens, chunk_size=7), actual)
    expected = logits_of(load("cpu", tiny, dtype="float32"), tokens)
    assert 0 < relative_error(actual, expected) < 1e-3
