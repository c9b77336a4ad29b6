"""A model guesses only while that pays. All times are simulated."""

import random

import pytest

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.speculation.payoff import Payoff
from stanchion_worker.speculation.speculator import DraftLimits
from stanchion_worker.speculation.step_costs import Prices, StepCosts
from tests.worker.speculation.simulation import STEP_S, Pair, dense_step_s, prompt


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


def speed_up(hit_rate, step_s=dense_step_s, draft_step_s=None, **load):
    pair = Pair(step_s=step_s)
    pair.draft.hit_rate = hit_rate
    pair.draft.step_s = draft_step_s or pair.draft.step_s
    return Pair(step_s=step_s, drafts=False).serve(**load) / pair.serve(**load)


@pytest.mark.parametrize(("hit_rate", "least"), [(0.4, 1.2), (0.7, 2), (1, 4)])
def test_a_model_that_is_often_right_pays(hit_rate, least):
    assert speed_up(hit_rate, num_rounds=2) > least


def test_a_long_time_without_reading_renews_the_trial_but_not_the_slice():
    payoff, prices = Payoff(), Prices(1, STEP_S, row_s=STEP_S / 5)
    payoff.note_read(prices, 100_000, 1000 * STEP_S)
    size = payoff.slice_tokens(prices)
    assert not payoff.is_worth_reading(prices, 50_000, 100, has_begun=True)
    for _ in range(5000):
        payoff.note_step(1, 1, STEP_S, only_decodes=True)
    assert payoff.is_worth_reading(prices, 50_000, 100, has_begun=True)
    assert payoff.slice_tokens(prices) == size


def test_a_guess_must_be_likelier_the_more_drafts_already_gain():
    prices = Prices(1, STEP_S, row_s=STEP_S / 5)
    gaining, stalling = Payoff(), Payoff()
    for _ in range(60):
        gaining.note_outcome(prices, spent_s=0, num_rows=5, num_right=5)
        stalling.note_outcome(prices, spent_s=0, num_rows=1, num_right=0)
    assert [each.is_worth_verifying(prices, 0.4) for each in (gaining, stalling)] == [False, True]
    assert [each.is_worth_a_round(prices, [0.4]) for each in (gaining, stalling)] == [False, True]
    assert gaining.is_worth_verifying(prices, 0.7)


@pytest.mark.parametrize(
    "case",
    [
        {"hit_rate": 0, "num_rounds": 8},
        slow({"hit_rate": 0, "num_rounds": 3, "at_once": 3}),
        slow({"hit_rate": 0, "num_rounds": 8, "num_in": 1000, "num_out": 30}),
        {"hit_rate": 0.7, "num_rounds": 8, "draft_step_s": lambda _: STEP_S},
        {"hit_rate": 0.7, "num_rounds": 8, "step_s": lambda rows: STEP_S * rows},
        slow({"hit_rate": 0.7, "num_rounds": 2, "at_once": 6}),
        {"hit_rate": 0.7, "num_rounds": 1, "at_once": 16, "num_out": 40},
    ],
    ids=["wrong", "three streams", "long prompts", "slow", "rows cost", "six streams", "busy"],
)
def test_a_model_that_does_not_pay_costs_a_few_percent(case):
    assert speed_up(**case) > 0.97


def test_many_streams_get_drafts_where_rows_are_cheap():
    def on_accelerator(num_rows):
        return max(STEP_S, 0.0002 * num_rows)

    load = {"num_rounds": 1, "at_once": 16, "num_out": 48}
    assert speed_up(0.7, on_accelerator, lambda _: 0.004, **load) > 1.4


def test_a_model_is_dropped_when_it_turns_bad_and_taken_up_when_it_mends():
    pair, plain_s = Pair(), Pair(drafts=False).serve(4)
    assert pair.serve(4) < plain_s / 4
    pair.draft.hit_rate = 0
    pair.serve(2, seed=1)
    assert pair.serve(4, seed=2) < plain_s * 1.03
    pair.draft.hit_rate = 0.8
    pair.serve(3, seed=3)
    assert pair.serve(4, seed=4) < plain_s / 2


def test_backing_off_under_load_leaves_one_stream_its_drafts():
    pair = Pair()
    pair.draft.hit_rate = 0
    pair.serve(1, at_once=3)
    pair.draft.hit_rate = 1
    assert pair.serve(1, seed=1) < 128 * STEP_S / 2


def test_a_draft_ends_where_the_model_is_unsure():
    wasted = {}
    for knows in (False, True):
        pair = Pair()
        pair.draft.hit_rate, pair.draft.knows_when_wrong = 0.7, knows
        pair.serve(4)
        wasted[knows] = pair.num_drafted - pair.num_accepted
    assert wasted[True] < wasted[False] / 2


@pytest.mark.parametrize("limit", [1, 3, 12])
def test_no_draft_is_longer_than_the_limit(limit):
    pair = Pair(step_s=lambda _: STEP_S, draft_limits=DraftLimits(max_tokens=limit))
    attempt_id = pair.run(prompt(20), 200)
    assert max(len(output.token_ids) for output in pair.outputs[attempt_id]) == limit + 1


def test_a_long_prompt_is_caught_up_in_slices():
    pair = Pair(step_s=lambda _: STEP_S)
    pair.add(prompt(20), 600)
    long_id = pair.add(prompt(2000, 1), 300)
    while not pair.outputs[long_id]:
        pair.step()
    longest_s = 0
    while not any(len(output.token_ids) > 1 for output in pair.outputs[long_id]):
        before = pair.clock.now
        pair.step()
        longest_s = max(longest_s, pair.clock.now - before)
    assert longest_s < 3 * STEP_S < 2000 * 0.0005


def test_a_prompt_is_not_read_for_an_answer_too_short_to_repay_it():
    pair = Pair()
    pair.serve(1)
    before = pair.draft.fake.num_computed_tokens
    pair.run(prompt(2000, 1), 8)
    assert pair.draft.fake.num_computed_tokens == before


def test_text_that_repeats_is_looked_up_and_not_computed():
    pair, sampling = Pair(), Sampling(logit_bias={500: 100})
    pair.run([500] * 20, 200, sampling=sampling)
    assert (pair.num_accepted > 150, pair.draft.fake.num_computed_tokens) == (True, 0)


@pytest.mark.parametrize("row_s", [0, 0.005, 0.03])
def test_the_cost_of_a_row_is_found_through_noise_and_a_growing_context(row_s):
    costs, rng = StepCosts(), random.Random(0)
    for step in range(400):
        num_rows, stall_s = rng.randint(1, 8), 1.0 * (step % 97 == 50)
        plain_s = STEP_S * (1 + step / 400)
        costs.note_decode(1, num_rows, plain_s + row_s * (num_rows - 1) + stall_s)
    assert costs.prices(1).row_s == pytest.approx(row_s, abs=0.004)
    assert costs.prices(1).step_s == pytest.approx(2 * STEP_S, rel=0.15)
    assert costs.prices(2) is None
