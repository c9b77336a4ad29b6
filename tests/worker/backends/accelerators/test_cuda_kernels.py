"""Each Triton kernel, and the sampler, against the portable backend."""

import random

import numpy as np
import pytest
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda.backend import CudaBackend
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.constraints.masks import pack
from stanchion_worker.operations import AttentionSpec, Projection
from stanchion_worker.plan import Chunk, Draw, DrawFailure, StepPlan
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.accelerators.scenarios import CUDA_TYPES, IS_INTERPRETED, ragged_plans

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
NUM_BLOCKS = 300


def backends(gpu, dtype, heads=(2, 1, 16), block_size=16, cache_type="auto"):
    num_heads, num_kv_heads, head_size = heads
    spec = AttentionSpec(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        rope_frequencies=tuple(0.8**index for index in range(head_size // 2)),
    )
    geometry = Geometry(
        layers=(spec, spec),
        weight_dtype=dtype,
        cache_type=cache_type,
        block_size=block_size,
        context_length=8192,
        max_step_tokens=1024,
    )
    return CudaBackend(geometry, gpu, set()), PortableBackend(geometry, torch.device("cpu"))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(actual, expected, dtype):
    limit = TOLERANCES[dtype] * float(expected.abs().max())
    torch.testing.assert_close(actual.float().cpu(), expected, atol=limit, rtol=0)


def attention_runs(pair, heads, dtype, scale=1.0):
    table = (noise(64, (heads[0] + 2 * heads[1]) * heads[2]) * scale).to(dtype)

    def prepared(backend):
        embed, attend = backend.embedding(Floats(table)), backend.attention(1)
        return backend.prepare(lambda: attend(embed()), NUM_BLOCKS)

    return [prepared(backend) for backend in pair]


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize(("num_rows", "width"), [(1, 4096), (3, 5120), (37, 200)])
def test_norm_and_swiglu(gpu, dtype, num_rows, width):
    cuda, portable = backends(gpu, dtype)
    x, weight = (noise(num_rows, width) * 300).to(dtype), noise(width)  # squares overflow float16
    expected = portable.rms_norm(weight, 1e-5)(x.float())
    assert_close(cuda.rms_norm(weight, 1e-5)(x.to(gpu)), expected, dtype)

    x, parts = noise(num_rows, 8).to(dtype), [Floats(x) for x in noise(2, width, 8).to(dtype)]
    expected = portable.swiglu(*map(Projection, parts))(x.float())
    assert_close(cuda.swiglu(*map(Projection, parts))(x.to(gpu)), expected, dtype)


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize(
    ("heads", "block_size", "cache_type"),
    [
        ((8, 2, 128), 16, "auto"),
        ((7, 1, 64), 128, "auto"),
        ((2, 2, 24), 48, "float32"),
        ((20, 1, 8), 16, "float16"),
    ],
)
def test_attention_over_ragged_steps_and_shared_blocks(gpu, dtype, heads, block_size, cache_type):
    cuda, portable = backends(gpu, dtype, heads, block_size, cache_type)
    run, run_reference = attention_runs((cuda, portable), heads, dtype)
    with torch.inference_mode():
        cuda._cache.storages[0]._cache.fill_(torch.nan)  # so that reading an unwritten slot shows
    num_steps, max_tokens = (4, 70) if IS_INTERPRETED else (12, 200)
    rng = random.Random(heads[0])
    for plan in ragged_plans(rng, block_size, NUM_BLOCKS, num_steps, max_tokens):
        assert_close(run(plan), run_reference(plan), dtype)


@pytest.mark.parametrize("dtype", CUDA_TYPES)
@pytest.mark.parametrize("num_new", [1, 2, 12])
def test_a_long_context_is_split_and_joined(gpu, dtype, num_new):
    """The new tokens straddle the edge of a split, so some see nothing of the last one."""
    heads, length = (2, 1, 16), 383 if IS_INTERPRETED else 4095
    runs = attention_runs(backends(gpu, dtype, heads), heads, dtype, scale=2)
    table, token_ids = (
        list(reversed(range(NUM_BLOCKS))),
        random.Random(0).choices(range(64), k=5000),
    )
    for start, count in ((0, length), (length, num_new)):
        plan = StepPlan(token_ids[start : start + count], [Chunk(start, count, table)], [], [])
        assert_close(runs[0](plan), runs[1](plan), dtype)


def test_a_float16_cache_saturates_rather_than_overflows(gpu):
    heads = (2, 1, 16)
    pair = backends(gpu, torch.float32, heads, cache_type="float16")
    runs = attention_runs(pair, heads, torch.float32, scale=1e5)
    plan = StepPlan([3], [Chunk(0, 1, [0])], [], [])
    assert runs[1](plan).abs().max() == torch.finfo(torch.float16).max
    assert_close(runs[0](plan), runs[1](plan), torch.float16)


def random_draw(rng, num_rows, vocab_size):
    def some_tokens():
        return rng.sample(range(vocab_size), rng.choice([0, 0, 40]))

    sampling = Sampling(
        seed=rng.randrange(-(2**63), 2**63),
        temperature=rng.choice([0, 1e-30, 0.6, 1, 2]),
        top_p=rng.choice([1, 1, 0.9, 0.15, 1e-30]),
        top_k=rng.choice([0, 0, 1, 20, 2**62]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        presence_penalty=rng.choice([0, -1.5]),
        frequency_penalty=rng.choice([0, 0.7]),
        repetition_penalty=rng.choice([1, 1.3, 1e-300]),
        logit_bias={token_id: rng.uniform(-9, 9) for token_id in some_tokens()},
        num_top_logprobs=rng.choice([None, None, 0, 5]),
    )
    share = rng.choice([None, None, 0.5, 0.01, 0])
    allowed = np.random.default_rng(rng.randrange(1000)).random(vocab_size)
    return Draw(
        *(rng.randrange(num_rows), sampling, rng.randrange(3), rng.randrange(99)),
        mask=None if share is None else pack(allowed < share),
        prompt_ids=frozenset(some_tokens()),
        output_counts={token_id: rng.randint(1, 4) for token_id in some_tokens()},
        given_token_id=rng.choice([None] * 9 + [7]),
    )


def test_the_sampler_draws_what_the_reference_draws_alone_or_in_a_batch(gpu):
    cuda, portable = backends(gpu, torch.float16)
    vocab_size, rng = 515 if IS_INTERPRETED else 128_256, random.Random(0)
    logits = (noise(20, vocab_size) * 2).bfloat16().float()  # with many ties
    logits[0, 3], logits[1, 4], logits[2, 5] = torch.nan, torch.inf, -torch.inf
    draws = [random_draw(rng, len(logits), vocab_size) for _ in range(600)]
    on_device = logits.to(gpu, copy=True)
    results = cuda.sample(on_device, draws)
    torch.testing.assert_close(on_device.cpu(), logits, atol=0, rtol=0, equal_nan=True)
    assert [cuda.sample(on_device, [draw])[0] for draw in draws[:100]] == results[:100]

    for actual, expected in zip(results, portable.sample(logits, draws), strict=True):
        if isinstance(expected, DrawFailure) or expected.logprobs is None:
            assert actual == expected
            continue
        assert actual.token_id == expected.token_id
        assert actual.logprobs.logprob == pytest.approx(expected.logprobs.logprob)
        assert list(dict(actual.logprobs.top)) == list(dict(expected.logprobs.top))
        assert dict(actual.logprobs.top) == pytest.approx(dict(expected.logprobs.top))
