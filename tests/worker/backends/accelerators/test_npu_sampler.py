"""Ascend's sampler against the definition of a draw."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.draws import uniform
from stanchion_worker.backends.npu import sampler
from stanchion_worker.plan import Draw, DrawFailure
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.accelerators.npu_parts import fused_backend, noise, reference_backend
from tests.worker.backends.accelerators.step_cost import StepCost

COSTLIEST = Sampling(top_p=0.9, logit_bias={1: 1.0}, num_top_logprobs=2)


def some_draw(rng, num_rows, vocab_size):
    """Within the ranges that the API allows."""
    tokens = [rng.sample(range(vocab_size), rng.choice([0, min(vocab_size, 30)])) for _ in range(3)]
    choices = {
        "temperature": [0, 1e-300, 0.6, 1, 2],
        "top_p": [1, 1, 0.95, 0.2, 1e-300],
        "top_k": [0, 0, 1, 20, 2000, 2**62],
        "min_p": [0, 0, 0.05, 1],
        "presence_penalty": [0, -2],
        "frequency_penalty": [0, 0.5],
        "repetition_penalty": [1, 0.01, 1.25, 100],
        "num_top_logprobs": [None, None, 0, 5],
    }
    sampling = Sampling(
        seed=rng.getrandbits(63),
        logit_bias={token_id: rng.uniform(-9, 9) for token_id in tokens[0]},
        **{name: rng.choice(values) for name, values in choices.items()},
    )
    is_allowed = np.random.default_rng(sampling.seed).random(vocab_size + -vocab_size % 32)
    is_allowed = is_allowed < (share := rng.choice([1, 1, 0.5, 0.01, 0]))
    return Draw(
        rng.randrange(num_rows),
        sampling,
        mask=None if share == 1 else np.packbits(is_allowed, bitorder="little").view(np.int32),
        prompt_ids=set(tokens[1]),
        output_counts={token_id: rng.randint(1, 4) for token_id in tokens[2]},
        given_token_id=rng.choice([None] * 7 + [vocab_size - 1]),
    )


def assert_same(actual, expected):
    if isinstance(expected, DrawFailure) or expected.logprobs is None:
        assert actual == expected
        return
    ours, theirs = ([(x.token_id, x.logprobs.logprob), *x.logprobs.top] for x in (actual, expected))
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("vocab_size", "num_draws"), [(3, 60), (515, 300), (151_936, 24)])
def test_it_draws_what_the_reference_draws_alone_or_in_a_batch(npu, vocab_size, num_draws):
    backend, rng = fused_backend(npu), random.Random(0)
    logits = (noise(20, vocab_size) * 2).bfloat16().float()  # with many ties
    logits[0, 0], logits[1, 1], logits[2, 2] = torch.nan, torch.inf, -torch.inf
    draws = [some_draw(rng, len(logits), vocab_size) for _ in range(num_draws)]
    on_device = logits.to(npu, copy=True)
    results = backend.sample(on_device, draws)
    torch.testing.assert_close(on_device.cpu(), logits, atol=0, rtol=0, equal_nan=True)
    for pair in zip(results, reference_backend().sample(logits, draws), strict=True):
        assert_same(*pair)
    for draw, result in zip(draws[::6], results[::6], strict=True):
        assert_same(backend.sample(logits, [draw])[0], result)  # from the host, this time


@pytest.mark.parametrize("settings", [{"top_k": 7}, {"top_p": 0.25}, {"top_k": 40, "top_p": 0.5}])
def test_truncation_keeps_the_lowest_ids_among_equal_logits(npu, settings):
    logits, draws = torch.zeros(1, 96), [Draw(0, Sampling(seed, **settings)) for seed in range(99)]
    assert fused_backend(npu).sample(logits, draws) == reference_backend().sample(logits, draws)


def test_a_long_tail_of_tiny_weights_keeps_its_share(npu):
    """Added one by one to a float32, each of them would vanish."""
    logits = torch.full((1, 2**17), -18.0)
    logits[0, 0] = 0
    draws = [Draw(0, Sampling(seed)) for seed in range(9000)]
    in_the_tail = [draw for draw in draws if uniform(draw) > 0.999]
    actual, expected = (
        [each.token_id for each in backend.sample(logits, in_the_tail)]
        for backend in (fused_backend(npu), reference_backend())
    )
    assert min(expected) > 0
    assert actual == pytest.approx(expected, abs=2**-22 / np.exp(-18))


@pytest.mark.parametrize("point", [0, 1 - 2**-53])
def test_the_ends_of_the_random_range_give_allowed_tokens(npu, monkeypatch, point):
    monkeypatch.setattr(sampler, "uniform", lambda _: point)
    mask = np.zeros(32, np.int32)
    mask[[3, 20]] = 0b110
    draws = [Draw(row, Sampling(), mask=mask) for row in range(50)]
    samples = fused_backend(npu).sample(noise(50, 1000), draws)
    assert {each.token_id for each in samples} == {20 * 32 + 2 if point else 3 * 32 + 1}


def test_sums_do_not_depend_on_the_order_of_adding(npu):
    weights = (noise(50, 512) * 5).exp().to(npu)
    in_turn = sampler._summed(weights, lambda x: sum(x.flip(1).split(1, dim=1)))
    assert torch.equal(in_turn, sampler._summed(weights, sampler._total))
    torch.testing.assert_close(in_turn.cpu()[:, 0], weights.cpu().double().sum(1).float())


def test_calls_do_not_grow_with_the_draws_and_one_copy_comes_back(npu):
    if npu.type != "cpu":
        pytest.skip("only the stand-in counts copies")

    def calls_of(count):
        draws = [Draw(row % 4, COSTLIEST, mask=np.full(16, -2, np.int32)) for row in range(count)]
        with StepCost().counting() as cost:
            backend.sample(logits, draws)
        assert (cost.synchronisations, cost.downloaded_bytes) == (1, count * 8 * 4)
        return cost.calls

    backend, logits = fused_backend(npu), noise(4, 512)
    backend.sample(logits, [Draw(0, COSTLIEST, mask=np.full(16, -1, np.int32))])
    assert calls_of(2) == calls_of(256)


def test_nothing_is_in_float64_and_no_integers_are_sorted_or_scanned(npu):
    seen = set()

    class Types(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            given = (x.dtype for x in tree_leaves(args) if isinstance(x, torch.Tensor))
            seen.update((operation.overloadpacket.__name__, dtype) for dtype in given)
            return operation(*args, **kwargs or {})

    backend, rng = fused_backend(npu), random.Random(0)
    with Types():
        backend.sample(noise(4, 100), [some_draw(rng, 4, 100) for _ in range(40)])
    assert torch.float64 not in {dtype for _, dtype in seen}
    scans = {each for each in seen if each[0] in ("sort", "argsort", "topk", "cumsum")}
    assert scans == {("sort", torch.float32), ("cumsum", torch.float32)}


def test_the_profiling_step_takes_as_many_draws_as_the_sampler_does_at_once(npu, monkeypatch):
    backend, draw_batch, sizes = fused_backend(npu), sampler._draw_batch, []
    backend._geometry = replace(backend._geometry, max_step_tokens=512)
    monkeypatch.setattr(
        sampler, "_draw_batch", lambda *x: sizes.append(len(x[1])) or draw_batch(*x)
    )
    backend.workspace_bytes(backend.embedding(Floats(noise(1, 100))))
    assert max(sizes) == 256


def test_the_fallback_takes_logits_on_the_device(npu):
    logits, draws = noise(2, 100), [Draw(1, COSTLIEST)]
    actual = fused_backend(npu, fallbacks={"sample"}).sample(logits.to(npu), draws)
    assert actual == reference_backend().sample(logits, draws)
