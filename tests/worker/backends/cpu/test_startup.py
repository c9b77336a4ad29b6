"""Choosing a backend, sizing its pool, and the self-check."""

import sys
from pathlib import Path

import psutil
import pytest
import torch

from stanchion_shared.errors import StartupError
from stanchion_shared.process import machine
from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.builtin import find_device
from stanchion_worker.backends.cpu import startup
from stanchion_worker.backends.self_check import OPERATIONS
from stanchion_worker.runner import RunnerOptions
from tests.checkpoints import write_llama
from tests.worker.backends.stepping import load, logits_of, random_tokens

TOKENS = random_tokens(40)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "float16", "kv_cache_dtype": "float16", "block_size": 128},
        {"dtype": "float32", "kv_cache_dtype": "float32"},
        {"quantization": "int16"},
        {"quantization": "int8"},
    ],
)
def test_every_kernel_passes_the_self_check(tiny, instruction_set, options, caplog):
    traits = load("auto", tiny, **options).traits
    assert traits.backend == "cpu"
    assert instruction_set in traits.arithmetic
    assert not caplog.records


def test_options_that_change_the_bits_change_the_arithmetic(tiny):
    variants = [{}, {"dtype": "float16"}, {"kv_cache_dtype": "float32"}, {"quantization": "int8"}]
    described = [load("cpu", tiny, **options).traits.arithmetic for options in variants]
    assert len(set(described)) == len(variants)
    assert load("cpu", tiny, num_threads=3, block_size=32).traits.arithmetic == described[0]


def test_a_wrong_kernel_is_replaced_by_the_portable_one(tiny, monkeypatch, caplog):
    expected = logits_of(load("cpu", tiny), TOKENS)
    norm = _kernels.rms_norm
    monkeypatch.setattr(_kernels, "rms_norm", lambda cpu, weight, _: norm(cpu, weight, 0.5))
    runner = load("cpu", tiny)
    (warning,) = caplog.messages
    assert "rms_norm failed its self-check (it differs" in warning
    assert "rms_norm by torch" in runner.traits.arithmetic
    torch.testing.assert_close(logits_of(runner, TOKENS), expected, atol=5e-3, rtol=0)


def test_a_head_size_that_the_kernel_refuses_falls_back(tmp_path, caplog):
    folder = write_llama(tmp_path, head_dim=24)
    actual = logits_of(load("cpu", folder), TOKENS, chunk_size=17)
    (warning,) = caplog.messages
    assert "attention failed its self-check" in warning
    expected = logits_of(load("portable", folder), TOKENS)
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


def test_every_operation_passes_the_self_check_whatever_the_model(instruction_set, caplog):
    geometry = Geometry(layers=(), weight_dtype=torch.bfloat16, context_length=1, max_step_tokens=1)
    startup.checked_backend(geometry, RunnerOptions(folder=Path()))
    assert not caplog.records


@pytest.mark.parametrize("operation", OPERATIONS)
def test_any_one_operation_can_fall_back(tmp_path, monkeypatch, operation):
    folder = write_llama(tmp_path, tie_word_embeddings=True)
    expected = logits_of(load("portable", folder), TOKENS)
    monkeypatch.setattr(startup, "find_faults", lambda *_: {operation: "it was told to fail"})
    actual = logits_of(load("cpu", folder), TOKENS, chunk_size=17)
    torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)


def test_without_the_extension_auto_warns_and_cpu_refuses(tiny, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, startup.__name__, None)
    assert load("auto", tiny).traits.backend == "portable"
    assert "several times slower" in caplog.text
    with pytest.raises(StartupError, match="C\\+\\+ compiler"):
        load("cpu", tiny)


@pytest.mark.parametrize(
    ("backend", "options", "complaint"),
    [
        ("auto", {"device": "cuda"}, "no cuda device"),
        ("auto", {"device": "npu"}, "no npu device"),
        ("portable", {"quantization": "int8"}, "needs the cpu backend"),
        ("cpu", {"block_size": 24}, "multiple of 16"),
        ("cpu", {"max_model_len": 8193}, "from 1 to 8192"),
        ("cpu", {"kv_cache_bytes": 100}, "smaller than one block"),
        ("cpu", {"kv_cache_bytes": 2**50}, "give less"),
    ],
)
def test_options_that_cannot_work_are_refused(tiny, monkeypatch, backend, options, complaint):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(StartupError, match=complaint):
        load(backend, tiny, **options)


def test_an_unknown_instruction_set_is_refused(tiny, monkeypatch):
    monkeypatch.setenv(startup.INSTRUCTION_SET_VARIABLE, "mmx")
    with pytest.raises(StartupError, match=r"this CPU can run .*generic"):
        load("cpu", tiny)


def test_weights_that_do_not_fit_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 400_000)
    with pytest.raises(StartupError, match=r"the weights need .* --quantization int8"):
        load("cpu", tiny)
    assert load("cpu", tiny, quantization="int8").traits.num_blocks > 0


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_workers_share_a_quarter_of_free_memory_and_touch_little(tiny, monkeypatch, backend):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 12 * 2**30)
    before = psutil.Process().memory_info().rss
    runner = load(backend, tiny, num_local_workers=3, kv_cache_dtype="float16")
    logits_of(runner, TOKENS)
    block_bytes = 16 * 2 * 2 * 2 * 32 * 2
    assert runner.traits.num_blocks * block_bytes == 2**30
    assert psutil.Process().memory_info().rss - before < 2**28


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver is too old (found version 12040). Please update")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(StartupError, match=r"too old \(found version 12040\)\); .* driver 580"):
        find_device("cuda")
