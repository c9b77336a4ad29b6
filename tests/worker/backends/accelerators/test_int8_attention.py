"""`--kv-cache-dtype fp8`: Triton's kernels, and the portable attention that stands in on an NPU."""

import random

import pytest
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends import kv_format
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.builtin import choose_cuda, choose_npu
from stanchion_worker.backends.cuda.backend import CudaBackend
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.plan import Chunk, StepPlan
from tests.checkpoints import write_llama
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.accelerators.scenarios import CUDA_TYPES
from tests.worker.backends.accelerators.test_cuda_kernels import (
    GROUPS,
    NUM_BLOCKS,
    TOLERANCES,
    AttentionRunner,
    attention_runs,
    backends,
)
from tests.worker.backends.stepping import logits_after_fork, logits_of, random_tokens


def assert_rounded_alike(actual, expected, dtype):
    """A few codes may fall the other way, which shows in the largest error but not in the mean."""
    error = actual.float().cpu() - expected
    limit = max(TOLERANCES[dtype], kv_format.attention_tolerance("fp8"))
    assert error.abs().max() <= limit * expected.abs().max()
    assert error.norm() <= TOLERANCES[dtype] / 2 * expected.norm()


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize(
    ("heads", "block_size"),
    [
        ((2, 1, 128), 16),
        *(pytest.param(x, 48, marks=pytest.mark.slow) for x in [(4, 2, 96), (7, 1, 8)]),
    ],
)
def test_ragged_steps_and_shared_blocks(gpu, dtype, heads, block_size):
    cuda, portable = backends(gpu, dtype, heads, block_size, "fp8")
    run, run_reference = attention_runs((cuda, portable), heads, dtype)
    with torch.inference_mode():
        cuda._cache.storages[0]._scales.fill_(torch.nan)  # so that reading an unwritten slot shows
    for plan in scenarios.ragged_plans(random.Random(heads[0]), block_size, NUM_BLOCKS, 3, 70):
        assert_rounded_alike(run(plan), run_reference(plan), dtype)


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize(
    "name", ["windows", pytest.param("beside a portable one", marks=pytest.mark.slow)]
)
def test_groups_share_a_pool_full_of_nan(gpu, dtype, name):
    sizes = {"context_length": 100, "max_step_tokens": 40}
    geometry = Geometry(layers=GROUPS[name], weight_dtype=dtype, cache_type="fp8", **sizes)
    tokens = random_tokens(43, vocab_size=64)
    reference = AttentionRunner(PortableBackend(geometry, torch.device("cpu")), geometry)
    runner = AttentionRunner(CudaBackend(geometry, gpu, set()), geometry)
    actual = logits_after_fork(runner, tokens, 37)
    assert_rounded_alike(actual, logits_of(reference, tokens)[37:], dtype)


@pytest.mark.parametrize("scale", [1e-3, 1.5e4])
def test_float16s_smallest_and_largest_values_survive(gpu, scale):
    heads = (2, 1, 16)
    pair = backends(gpu, torch.float16, heads, cache_type="fp8")
    runs = attention_runs(pair, heads, torch.float16, scale=scale)
    plan = StepPlan([3, 4, 5], [Chunk(0, 3, [0])], [], [])
    assert_rounded_alike(runs[0](plan), runs[1](plan), torch.float16)


def serve_two_turns(runner, folder):
    rig, sampling = scenarios.rig_for(runner, step_tokens=8), Sampling(num_top_logprobs=0)
    first = rig.run(prompt_ids := random_tokens(9), 3, sampling=sampling)
    history = prompt_ids + rig.tokens(first)
    second = rig.run(next_ids := [*history, 5, 6], 3, sampling=sampling)
    assert rig.cached(second) == len(history) - 1
    scenarios.check_against_portable(rig, folder, {first: prompt_ids, second: next_ids}, 0.1)


OPTIONS = {"kv_cache_dtype": "fp8", "kv_cache_bytes": 2**20, "max_step_tokens": 8}
SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}


@pytest.mark.slow
def test_cuda_passes_its_self_check_and_captures_graphs(gpu, tmp_path, caplog):
    folder = write_llama(tmp_path, dtype=torch.float16, hidden_size=64, **SHAPE)
    runner = scenarios.load_on(choose_cuda, gpu, folder, **OPTIONS)
    assert not caplog.messages
    assert "by torch" not in runner.traits.arithmetic
    serve_two_turns(runner, folder)


def test_an_npu_says_once_that_attention_is_portable(npu, tmp_path, caplog):
    folder = write_llama(tmp_path, dtype=torch.float16, hidden_size=64, head_dim=128, **SHAPE)
    runner = scenarios.load_on(choose_npu, npu, folder, **OPTIONS)
    (warning,) = caplog.messages
    assert "16-bit floats" in warning
    assert runner.traits.num_blocks == 2**20 // (128 * 2 * (128 + 4))
    serve_two_turns(runner, folder)
