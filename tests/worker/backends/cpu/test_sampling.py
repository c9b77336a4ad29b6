import random
from collections import Counter

import numpy as np
import pytest
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu.backend import CpuBackend
from stanchion_worker.backends.draws import NOT_FINITE, NOTHING_ALLOWED
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.plan import Draw, DrawFailure, Sample

GEOMETRY = Geometry(
    layers=(),
    weight_dtype=torch.float32,
    cache_type="auto",
    block_size=16,
    context_length=16,
    max_step_tokens=16,
)
PORTABLE = PortableBackend(GEOMETRY, torch.device("cpu"))
PROBABILITIES = torch.tensor([[0.1, 0.4, 0.05, 0.25, 0.2]])
LOGITS = PROBABILITIES.log() + 3


@pytest.fixture(params=["cpu", "portable"])
def sample(request):
    if request.param == "portable":
        return PORTABLE.sample
    return CpuBackend(GEOMETRY, instruction_set="generic", num_threads=2).sample


def mask_of(tokens, vocab_size):
    bits = np.zeros(-(-vocab_size // 32) * 32, np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def frequencies(sample, logits, sampling, count=2000, **fields):
    draws = [Draw(0, sampling, position=position, **fields) for position in range(count)]
    tally = Counter(result.token_id for result in sample(logits, draws))
    return {token: times / count for token, times in tally.items()}


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), {0: 0.1, 1: 0.4, 2: 0.05, 3: 0.25, 4: 0.2}),
        (Sampling(temperature=0.5, top_k=2), {1: 0.16, 3: 0.0625}),
        (Sampling(top_p=0.7), {1: 0.4, 3: 0.25, 4: 0.2}),
        (Sampling(top_k=3, top_p=0.7), {1: 0.4, 3: 0.25}),  # of what top_k left
        (Sampling(temperature=0.5, top_p=0.7), {1: 0.16, 3: 0.0625}),  # after the temperature
        (Sampling(min_p=0.55), {1: 0.4, 3: 0.25}),
        (Sampling(top_p=0.62, min_p=0.55), {1: 0.4, 3: 0.25}),  # top_p before min_p
        (Sampling(top_k=10**30), {0: 0.1, 1: 0.4, 2: 0.05, 3: 0.25, 4: 0.2}),
        (Sampling(temperature=1e300), dict.fromkeys(range(5), 1)),
        (Sampling(temperature=0), {1: 1}),
        (Sampling(temperature=1e-30), {1: 1}),
        (Sampling(temperature=5e-324, top_k=3), {1: 1}),
        (Sampling(top_p=1e-9), {1: 1}),
        (Sampling(min_p=1), {1: 1}),
        (Sampling(logit_bias={2: 100}), {2: 1}),
        (Sampling(logit_bias={1: -100, 3: -100}), {0: 0.1, 2: 0.05, 4: 0.2}),
    ],
)
def test_tokens_are_drawn_in_proportion_to_what_the_settings_leave(sample, sampling, weights):
    total = sum(weights.values())
    expected = {token: weight / total for token, weight in weights.items()}
    assert frequencies(sample, LOGITS, sampling) == pytest.approx(expected, abs=0.035)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(temperature=0), {70}),
        (Sampling(top_k=2), {70, 71}),
        (Sampling(top_p=0.7), {70, 71, 150}),
    ],
)
def test_ties_go_to_the_lowest_token_id(sample, sampling, expected):
    logits = torch.full((1, 200), -50.0)
    logits[0, [70, 71, 150, 199]] = 1
    assert frequencies(sample, logits, sampling, count=100).keys() == expected


@pytest.mark.parametrize(
    ("settings", "prompt_ids", "output_counts", "expected"),
    [
        ({"repetition_penalty": 1.5}, {0}, {}, 1),
        ({"repetition_penalty": 1.2}, {0}, {0: 3}, 0),  # once, however often it was seen
        ({"repetition_penalty": 1e-300}, {2}, {}, 2),
        ({"repetition_penalty": 2, "logit_bias": {0: 1.5}}, {0}, {}, 1),  # after the bias
        ({"repetition_penalty": 2, "logit_bias": {0: -5, 1: -4.5, 2: -9}}, {0}, {}, 1),
        ({"presence_penalty": 0.6}, set(), {0: 2}, 0),
        ({"frequency_penalty": 0.6}, set(), {0: 2}, 1),
        ({"presence_penalty": 2}, {0}, {}, 0),  # only the output counts
    ],
)
def test_penalties(sample, settings, prompt_ids, output_counts, expected):
    sampling = Sampling(temperature=0, **settings)
    draw = Draw(0, sampling, prompt_ids=prompt_ids, output_counts=output_counts)
    assert sample(torch.tensor([[4.0, 3.0, 1.0]]), [draw]) == [Sample(expected)]


def test_the_mask_outweighs_any_bias_and_comes_before_top_k(sample):
    sampling = Sampling(top_k=2, logit_bias={1: 100})
    assert frequencies(sample, LOGITS, sampling, 100, mask=mask_of([0, 2], 5)).keys() == {0, 2}


def test_logprobs_are_those_of_the_raw_logits(sample):
    sampling = Sampling(temperature=0.1, logit_bias={2: 50}, num_top_logprobs=20)
    logits = LOGITS.clone()
    drawn, given = sample(logits, [Draw(0, sampling), Draw(0, sampling, given_token_id=4)])
    assert (drawn.token_id, given.token_id) == (2, 4)
    assert np.exp([drawn.logprobs.logprob, given.logprobs.logprob]) == pytest.approx([0.05, 0.2])
    tokens, logprobs = zip(*drawn.logprobs.top, strict=True)
    assert tokens == (1, 3, 4, 0, 2)
    assert np.exp(logprobs) == pytest.approx([0.4, 0.25, 0.2, 0.1, 0.05])
    assert torch.equal(logits, LOGITS)


@pytest.mark.parametrize("stray", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("column", [0, 66])
def test_a_bad_row_or_an_empty_mask_fails_that_draw_alone(sample, stray, column):
    logits = torch.arange(67.0).repeat(2, 1)
    logits[0, column] = stray
    greedy = Sampling(temperature=0)
    only_padding = mask_of([67, 95], 67)
    assert sample(
        logits, [Draw(0, greedy), Draw(1, greedy, mask=only_padding), Draw(1, greedy)]
    ) == [DrawFailure(NOT_FINITE), DrawFailure(NOTHING_ALLOWED), Sample(66)]


def test_a_draw_depends_on_seed_choice_and_position_alone(sample):
    logits = torch.zeros(2, 50_000)
    draws = [
        Draw(0, Sampling(seed=seed), choice=choice, position=position)
        for seed in (0, 1, -(2**63))
        for choice in (0, 1)
        for position in (0, 1)
    ]
    together = sample(logits, draws)
    assert len({result.token_id for result in together}) == len(draws)
    for draw, result in zip(draws, together, strict=True):
        draw.row = 1
        assert sample(logits, [draw]) == [result]


@pytest.mark.parametrize("vocab_size", [1, 33, 1000, 9001])
def test_native_sampler_agrees_with_the_reference(instruction_set, vocab_size):
    rng = random.Random(vocab_size)
    logits = torch.randn(3, vocab_size, generator=torch.Generator().manual_seed(0)) * 3
    logits[2] = logits[2].round()  # many ties

    def some_tokens():
        return rng.sample(range(vocab_size), min(vocab_size, rng.choice([1, 5, 300])))

    draws = [
        Draw(
            rng.randrange(3),
            Sampling(
                seed=seed,
                temperature=rng.choice([0, 0.3, 1, 1.7]),
                top_k=rng.choice([0, 0, 1, 40, 500]),
                top_p=rng.choice([1, 1, 0.13, 0.953]),
                min_p=rng.choice([0, 0, 0.05]),
                repetition_penalty=rng.choice([1, 1.3]),
                frequency_penalty=rng.choice([0, 0.5]),
                logit_bias={token: rng.uniform(-3, 3) for token in some_tokens()},
                num_top_logprobs=rng.choice([0, 5]),
            ),
            mask=rng.choice([None, mask_of(some_tokens(), vocab_size)]),
            prompt_ids=set(some_tokens()),
            output_counts=dict.fromkeys(some_tokens(), 2),
        )
        for seed in range(200)
    ]
    native = CpuBackend(GEOMETRY, instruction_set=instruction_set, num_threads=3)
    pairs = zip(native.sample(logits, draws), PORTABLE.sample(logits, draws), strict=True)
    for actual, expected in pairs:
        assert actual.token_id == expected.token_id
        assert actual.logprobs.logprob == pytest.approx(expected.logprobs.logprob, abs=1e-5)
        np.testing.assert_allclose(actual.logprobs.top, expected.logprobs.top, atol=1e-5)
