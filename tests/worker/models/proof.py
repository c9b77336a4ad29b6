"""What every family must show, given the folder of a tiny checkpoint.

Further options go to the runner. Nothing may be warned of, so a kernel that fails the self-check
fails the test.
"""

import logging
import sys
from contextlib import contextmanager
from logging.handlers import BufferingHandler

import pytest
import torch

from stanchion_worker.backends import accelerator
from stanchion_worker.backends.builtin import choose_cuda, choose_npu
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.runner import RunnerOptions
from tests.architectures import reference_logprobs
from tests.worker.backends.accelerators import runtime_stand_in, torch_npu_stand_in
from tests.worker.backends.stepping import (
    FLOAT32,
    assert_any_batching_gives,
    batched_logits,
    load,
    logits_after_fork,
    logits_of,
    random_tokens,
)
from tests.worker.ranks.threaded_group import ThreadedGroup

TOKENS = random_tokens(150)
TOLERANCE = 0.001
_POOL = {"kv_cache_bytes": 2**25}


def assert_matches_transformers(
    folder, backends=("cpu", "portable"), *, num_ranks=2, tokens=TOKENS, expected=None, **options
):
    """In float32: cold, cached and batched on each backend, and on several ranks of the first.

    `expected` are the logprobs of `tokens`, if transformers cannot read this folder. Returns the
    largest error.
    """
    if expected is None:
        expected = reference_logprobs(folder, tokens)
    if "cpu" in backends:
        _assert_close_by_default(folder, tokens, expected, _POOL | options)
    options = _POOL | FLOAT32 | options
    with _no_warnings():
        runners = {backend: load(backend, folder, **options) for backend in backends}
        if num_ranks > 1:
            runners["ranks"] = ThreadedGroup(backends[0], folder, num_ranks, **options)
    errors = {
        f"{name}, {situation}": float(each.max())
        for name, runner in runners.items()
        for situation, each in _errors(runner, tokens, expected, is_batched=name != "ranks")
    }
    assert all(error < TOLERANCE for error in errors.values()), errors
    return max(errors.values())


def assert_same_bits_on_cpu(folder, *, tokens=TOKENS, **options):
    """Whatever the chunks, the company, the drafts, the threads, the blocks and the cache."""
    with _no_warnings():
        alone = load("cpu", folder, **_POOL | options)
        runner = load("cpu", folder, **_POOL | {"num_threads": 2, "block_size": 32} | options)
    prompts = [tokens, tokens[:0:-4], tokens[5:14]]
    expected = [logits_of(alone, prompt) for prompt in prompts]
    assert expected[0].isfinite().all()
    assert_any_batching_gives(runner, prompts, expected, seed=0)
    for num_cached in (_mid_block(tokens), len(tokens) - 1):
        assert torch.equal(logits_after_fork(runner, tokens, num_cached), expected[0][num_cached:])


def assert_close_on(device, folder, *, tokens=TOKENS[:50], **options):
    """Against the portable backend, in float16, on "cuda" in Triton's interpreter or on "npu".

    A rounding can tip a router, so a few positions may be far off. Returns the runner.
    """
    expected = logits_of(load("portable", folder, **_POOL), tokens).log_softmax(1)
    defaults = {"dtype": "float16", "max_step_tokens": 32, "enforce_eager": True}
    with stand_in_for(device) as load_on_device:
        runner = load_on_device(folder, **_POOL | defaults | options)
        for situation, errors in _errors(runner, tokens, expected, is_batched=False):
            assert errors.isfinite().all(), situation
            assert errors.quantile(0.75) < 0.05, (situation, errors)
    return runner


@contextmanager
def stand_in_for(device):
    """Yields what loads a folder on it."""
    choose = {"cuda": choose_cuda, "npu": choose_npu}[device]
    with pytest.MonkeyPatch.context() as monkeypatch:
        runtime_stand_in.install(monkeypatch)
        torch_npu_stand_in.install(monkeypatch)
        if device == "cuda":  # it is slow in the interpreter, and would hide a wrong kernel
            monkeypatch.setattr(accelerator, "find_faults", lambda *_: {})
            runtime_stand_in.spare_the_interpreter(monkeypatch)
        yield lambda folder, **options: ModelRunner(
            *choose(RunnerOptions(folder=folder, **options), torch.device("cpu"))
        )


def _assert_close_by_default(folder, tokens, expected, options):
    """In the cpu backend's 16-bit arithmetic, where a rounding can tip a router too."""
    with _no_warnings():
        logprobs = logits_of(load("cpu", folder, **options), tokens).log_softmax(1)
    errors = (logprobs - expected).abs().amax(1)
    assert errors.isfinite().all()
    assert errors.quantile(0.75) < 0.05, errors


def _errors(runner, tokens, expected, *, is_batched):
    """The largest in each position's logprobs, by situation."""

    def errors(logits, wanted):
        return (logits.log_softmax(1) - wanted).abs().amax(1)

    num_cached = _mid_block(tokens)
    yield "cold", errors(logits_of(runner, tokens, chunk_size=len(tokens) * 3 // 5), expected)
    yield "cached", errors(logits_after_fork(runner, tokens, num_cached), expected[num_cached:])
    if is_batched:
        # Two copies are as good as two texts, once they are at different positions.
        prompts = [tokens, tokens[: len(tokens) // 4]]
        steps = batched_logits(runner, prompts, [expected] * 2, seed=1)
        yield "batched", torch.cat([errors(*step) for step in steps])


def _mid_block(tokens):
    return len(tokens) * 3 // 4 | 1


@contextmanager
def _no_warnings():
    handler, logger = BufferingHandler(sys.maxsize), logging.getLogger("stanchion_worker")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    warnings = [record.getMessage() for record in handler.buffer]
    assert not warnings, warnings
