"""The fake draft model is right only if it reads its cache and draws as the target does."""

import random

import pytest
import xgrammar

from stanchion_shared.vocabulary.compiled_grammars import pack_grammar, tokenizer_info
from stanchion_shared.wire.sequences import GrammarSpec, Sampling
from stanchion_worker.plan import DrawFailure, Sample, Window
from stanchion_worker.runner import DeviceError, GroupShape
from tests.harness import builders
from tests.harness.plugins.fake_backend import RAISE
from tests.worker.speculation.simulation import STEP_S, VOCAB_SIZE, Pair, prompt

KINDS = {
    "paged": {},
    "state": {"groups": (GroupShape(16),), "blocks_per_state": 2},
    "window": {"groups": (GroupShape(16), GroupShape(16, Window(24)))},
}


def answer(rig, attempt_id):
    return rig.tokens(attempt_id), rig.logprobs(attempt_id), rig.finish_reason(attempt_id)


def undrafted(*arguments, **fields):
    rig = Pair(drafts=False, speculates=False)
    return rig.tokens(rig.run(*arguments, **fields))


def holds_nothing(pair):
    pool = pair.model._cache.pool
    return pool.num_free == pool.num_blocks


@pytest.mark.parametrize(
    "fields",
    [
        {"sampling": Sampling(temperature=0)},
        {"sampling": Sampling(seed=5, temperature=0.7), "choice": 2},
        {"sampling": Sampling(presence_penalty=1, repetition_penalty=1.1)},
        {"stop_token_ids": (2,), "min_tokens": 30},
        {"output_ids": [700, 800, 700], "sampling": Sampling(frequency_penalty=1)},
    ],
    ids=["greedy", "seeded", "penalties", "min_tokens", "resumed"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_an_equal_model_is_always_right(kind, fields):
    pair = Pair(draft=KINDS[kind])
    assert pair.tokens(pair.run(prompt(70), 60, **fields)) == undrafted(prompt(70), 60, **fields)
    assert pair.num_accepted == pair.num_drafted > 40
    assert holds_nothing(pair)


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        pytest.param(target, draft, marks=() if target == draft else pytest.mark.slow)
        for target in KINDS
        for draft in KINDS
    ],
)
def test_a_crowd_in_small_pools_gets_its_own_answers(target, draft, caplog):
    rng, shared = random.Random(target + draft), prompt(60)
    step_tokens = rng.choice([6, 24, 64])
    pair = Pair(
        KINDS[target] | {"num_blocks": 36},
        KINDS[draft] | {"num_blocks": 30},
        step_s=lambda _: STEP_S,
        step_tokens=step_tokens,
    )
    pair.draft.hit_rate, plain, asked = 0.8, Pair(drafts=False, speculates=False), {}
    for seed in range(14):
        request = shared[: rng.randint(1, 60)] + prompt(rng.randint(1, 40), seed), 90
        fields = {"sampling": Sampling(seed, num_top_logprobs=1), "is_background": seed % 5 == 4}
        asked[pair.add(*request, **fields)] = answer(plain, plain.run(*request, **fields))
        for _ in range(rng.choice([0, 2, 12])):
            pair.step()
        if seed % 6 == 5:
            pair.engine.drop(asked.popitem()[0])
    pair.finish()
    pair.check_pool()
    assert {each: answer(pair, each) for each in asked} == asked
    assert pair.report.num_preemptions > 0
    assert pair.num_accepted > max(pair.num_drafted / 3, 30)
    assert not getattr(pair.draft.fake, "wrong_reads", [])
    assert holds_nothing(pair)
    assert not caplog.records


@pytest.mark.parametrize("kind", KINDS)
def test_a_chats_next_turn_reuses_what_the_model_has_read(kind):
    pair, history = Pair(draft=KINDS[kind]), prompt(300)
    history += pair.tokens(pair.run(history, 40))
    before, accepted = pair.draft.fake.num_computed_tokens, pair.num_accepted
    pair.run(history + prompt(10, 1), 20)
    assert pair.draft.fake.num_computed_tokens - before < 120
    assert pair.num_accepted > accepted


def test_another_salt_shares_nothing():
    pair = Pair()
    pair.run(prompt(300), 40)
    before = pair.draft.fake.num_computed_tokens
    pair.run(prompt(300), 40, cache_salt="other")
    assert pair.draft.fake.num_computed_tokens - before > 300


@pytest.mark.parametrize("draft", [{"context_length": 64}, {"num_blocks": 4}])
def test_a_sequence_outgrows_the_model(draft, caplog):
    pair = Pair(draft=draft)
    assert pair.tokens(pair.run(prompt(20), 100)) == undrafted(prompt(20), 100)
    assert 20 < pair.num_accepted < 45
    assert not caplog.records


@pytest.mark.parametrize("error", [RuntimeError("a kernel refused"), DeviceError("lost")])
@pytest.mark.parametrize("num_steps", [0, 8], ids=["reading", "guessing"])
def test_a_model_that_raises_fails_no_request(error, num_steps, caplog):
    pair = Pair()
    attempt_id = pair.add(prompt(70), 100)
    for _ in range(num_steps):
        pair.step()
    pair.draft.error = error
    pair.finish()
    assert pair.tokens(attempt_id) == undrafted(prompt(70), 100)
    assert [record.exc_info[1] for record in caplog.records] == [error]
    assert holds_nothing(pair)

    pair.draft.error, before = None, pair.num_accepted
    pair.serve(2)
    assert (pair.num_accepted > before) == (not isinstance(error, DeviceError))


@pytest.mark.parametrize("result", [DrawFailure("NaN"), Sample(VOCAB_SIZE + 5)])
def test_a_useless_sample_is_no_guess(result):
    pair = Pair()
    pair.draft.sample = lambda draws: [result] * len(draws)
    assert pair.tokens(pair.run(prompt(20), 30)) == undrafted(prompt(20), 30)
    assert pair.num_drafted == 0


def test_a_request_that_fails_takes_no_drafted_one_with_it():
    pair = Pair()
    good = pair.add(prompt(20), 100)
    for _ in range(6):
        pair.step()
    bad = pair.run([100, RAISE], 4)
    assert (list(pair.failures), pair.tokens(good)) == ([bad], undrafted(prompt(20), 100))
    assert holds_nothing(pair)


@pytest.mark.parametrize(
    "pattern", ["(t[23][0-9])*", "((t[23][0-9]){5}t40t41t2[0-4]){10}"], ids=["free", "forced"]
)
def test_a_grammar_keeps_what_it_allows_of_a_draft(pattern):
    assets, spec = builders.assets(), GrammarSpec("regex", pattern)
    blob = pack_grammar(xgrammar.GrammarCompiler(tokenizer_info(assets)).compile_regex(pattern))
    narrow, answers = {"vocab_size": assets.vocab_size}, []
    sampling = Sampling(logit_bias=dict.fromkeys(range(20, 40), 100), num_top_logprobs=0)
    for drafts in (False, True):
        options = {"drafts": drafts, "speculates": drafts, "grammar_blobs": {spec: blob}}
        pair = Pair(narrow, narrow, assets=assets, **options)
        answers.append(answer(pair, pair.run([50, 51], 80, grammar=spec, sampling=sampling)))
    assert answers[0] == answers[1]
    assert pair.num_accepted > 30
