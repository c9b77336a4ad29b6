"""Multi-token prediction in the engine, on the cpu backend and by a clock that counts steps."""

import random
import shutil
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
import xgrammar

from stanchion_shared.vocabulary.compiled_grammars import pack_grammar, tokenizer_info
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.speculation.confidence import Confidence
from stanchion_worker.speculation.mtp import MtpProposer
from stanchion_worker.speculation.speculator import DraftLimits
from tests.architectures import with_tensors
from tests.harness import builders
from tests.worker.backends.stepping import load, random_tokens
from tests.worker.engine.test_same_answer_in_a_shared_pool import GRAMMAR, answer, disturb, requests
from tests.worker.models.proof import TOLERANCE
from tests.worker.models.tiny_mtp import FAMILIES, write_foreseeing_mtp, write_mtp
from tests.worker.rig import Rig

ASSETS = builders.assets(515, 515)
PROMPT = random_tokens(70)
OF_TWO = {"sampling": Sampling(seed=3, logit_bias={5: 30, 6: 30})}  # so that some guesses are right
POOL = {"kv_cache_bytes": 2**22}


def fast_for(*names):
    return [x if x in names else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES]


@pytest.fixture(scope="module")
def foreseeing(tmp_path_factory):
    return cache(lambda name: write_foreseeing_mtp(tmp_path_factory.mktemp("mtp"), name))


def plain_rig(folder, backend="cpu", **options):
    runner = load(backend, folder, **POOL)
    return Rig(runner=runner, assets=ASSETS, caches=False, speculates=False, **options)


def guessing_rig(runner, round_s=0.05, **options):
    """A step of the model takes a second. Counts the rounds of guessing in `rig.num_rounds`."""
    clock, forward = builders.Clock(), runner.forward

    def timed(plan):
        is_round = plan.hidden_rows is not None and bool(plan.logit_rows)
        rig.num_rounds += is_round
        clock.now += 1 if plan.hidden_rows is None else round_s * is_round
        forward(plan)

    runner.forward = timed
    rig = Rig(runner=runner, assets=ASSETS, proposer=MtpProposer(runner), clock=clock, **options)
    rig.num_rounds = 0
    return rig


@pytest.mark.parametrize("name", fast_for("glm", "qwen3.5-tower-tied"))
def test_guesses_are_exact_after_chunks_drafts_hits_and_a_preemption(name, tmp_path, monkeypatch):
    model, seen, guess = write_mtp(tmp_path, name), [], MtpProposer.guess
    runner = load(
        "cpu", tmp_path, **POOL, dtype="float32", kv_cache_dtype="float32", loads_mtp=True
    )

    def recorded(self, questions):
        (question,), (sample,) = questions, guess(self, questions)
        seen.append((list(question.sequence.token_ids), question.draft_ids, runner.logits.clone()))
        return [sample]

    def check_last_guesses():
        for tokens, draft, logits in seen[-3:]:
            expected = model.logprobs(tokens, draft)[-1:]
            torch.testing.assert_close(logits.log_softmax(1), expected, atol=TOLERANCE, rtol=0)
        assert seen
        seen.clear()

    monkeypatch.setattr(MtpProposer, "guess", recorded)
    monkeypatch.setattr(Confidence, "chance", lambda *_: 0.9)
    rig = guessing_rig(runner, round_s=0, step_tokens=29, draft_limits=DraftLimits(3, 99, 99))
    first = rig.run(PROMPT, 14, **OF_TWO)
    assert len(rig.outputs[first]) < 14
    assert any(draft for _, draft, _ in seen)
    check_last_guesses()

    next_turn = rig.run(PROMPT + rig.tokens(first) + [9, 8, 7], 9, **OF_TWO)
    assert rig.cached(next_turn) == len(PROMPT) + 13
    check_last_guesses()

    repeated = rig.add(PROMPT, 9, **OF_TWO)
    rig.step()
    rig.engine._occupancy.requeue(*rig.batcher.running)
    rig.finish()
    assert rig.cached(repeated) == len(PROMPT) - 1
    check_last_guesses()


@pytest.mark.parametrize("name", fast_for("qwen3.5-moe"))
def test_nothing_changes_a_bit_in_a_small_pool_with_grammars_and_failing_steps(
    foreseeing, name, monkeypatch
):
    rng, folder = random.Random(0), foreseeing(name)
    compiled = xgrammar.GrammarCompiler(tokenizer_info(ASSETS)).compile_regex(GRAMMAR.source)
    blobs = {GRAMMAR: pack_grammar(compiled)}
    asked, alone = list(requests(rng)), plain_rig(folder, grammar_blobs=blobs)
    expected = [answer(alone, alone.run(ids, 30, **fields)) for ids, fields in asked]

    runner = load("cpu", folder, **POOL, loads_mtp=True)
    traits = runner.traits
    num_blocks = 400 // traits.block_size + 9 * traits.blocks_per_state
    runner.traits = replace(traits, num_blocks=num_blocks)
    rig = guessing_rig(runner, step_tokens=37, grammar_blobs=blobs)
    rig.set_speed(10_000)
    seen = disturb(rig, rng, monkeypatch)
    attempts = [rig.add(ids, 30, **fields) for ids, fields in asked]
    while rig.step() or rig.report.num_held:
        rig.check_pool()
        if (running := list(rig.batcher.running)) and rng.random() < 0.05:
            rig.engine._occupancy.preempt(rng.choice(running))
    assert not rig.failures
    assert [answer(rig, each) for each in attempts] == expected
    kinds = ["failed steps", "late masks", "kept drafts", "rejected drafts"]
    assert seen >= Counter(kinds)
    assert rig.num_rounds > 20
    assert rig.report.num_preemptions > 0
    assert sum(map(rig.cached, attempts)) > 200


@pytest.mark.parametrize("backend", ["cpu", pytest.param("portable", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", fast_for("deepseek-v3.2", "qwen3.5-moe"))
def test_a_layer_that_is_right_saves_most_steps_of_a_batch(foreseeing, name, backend):
    alone = plain_rig(foreseeing(name), backend)
    rig = guessing_rig(load(backend, foreseeing(name), **POOL, loads_mtp=True))
    asked = [(PROMPT[:60], Sampling(seed=1)), (PROMPT[::-1], Sampling(seed=2, temperature=0.7))]
    attempts = [rig.add(ids, 60, sampling=sampling) for ids, sampling in asked]
    rig.finish()
    for attempt_id, (ids, sampling) in zip(attempts, asked, strict=True):
        assert rig.tokens(attempt_id) == alone.tokens(alone.run(ids, 60, sampling=sampling))
    assert rig.num_steps < 40


@pytest.mark.parametrize("factor", [-1, torch.nan])
def test_a_layer_that_is_wrong_or_broken_is_soon_left_alone(foreseeing, tmp_path, factor):
    folder, name = shutil.copytree(foreseeing("qwen3.5-moe"), tmp_path / "model"), "mtp.fc.weight"
    with_tensors(folder, lambda tensors: tensors | {name: tensors[name] * factor})
    fields = {"sampling": Sampling(seed=1, temperature=0.5, num_top_logprobs=1)}
    alone = plain_rig(folder)
    rig = guessing_rig(load("cpu", folder, **POOL, loads_mtp=True), round_s=0.2)
    for _ in range(2):  # the second in blocks that the layer has written
        actual, expected = (answer(x, x.run(PROMPT, 100, **fields)) for x in (rig, alone))
        assert actual == expected
    assert 0 < rig.num_rounds < 30
