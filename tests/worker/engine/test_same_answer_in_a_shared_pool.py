"""Nor does the engine change a bit where windows and recurrent states share the pool."""

import random
from collections import Counter
from dataclasses import replace
from itertools import cycle

import pytest
import xgrammar

from stanchion_shared.vocabulary.compiled_grammars import pack_grammar, tokenizer_info
from stanchion_shared.wire.sequences import GrammarSpec, Sampling
from stanchion_worker.constraints.constraint import Constraint
from stanchion_worker.engine.generation import Engine
from stanchion_worker.runner import StepTooLargeError
from stanchion_worker.speculation.draft_model import DraftModel
from tests.harness import builders
from tests.worker.backends.stepping import load
from tests.worker.models.families import tiny_dense, tiny_experts, tiny_hybrids
from tests.worker.rig import Rig

ALPHABET = [20, 21, 22]  # so small that guesses are made, and some are right
GRAMMAR = GrammarSpec("regex", "(t2[012]){30}")
WRITERS = (
    dict.fromkeys(tiny_hybrids.FAMILIES, tiny_hybrids.write_hybrid)
    | dict.fromkeys(["gemma3", "gemma4-small"], tiny_dense.write)
    | dict.fromkeys(["gpt-oss", "llama4-scout"], tiny_experts.write_variant)
)
ASSETS = builders.assets(64, 515)


def requests(rng):
    stem = rng.choices(ALPHABET, k=120)
    for index in range(14):
        prompt_ids = stem[: rng.choice([0, 70, 70, 120])] + rng.choices(ALPHABET, k=index * 3 + 1)
        sampling = Sampling(seed=index, logit_bias=dict.fromkeys(ALPHABET, 30), num_top_logprobs=2)
        yield prompt_ids, {"sampling": sampling, "grammar": GRAMMAR if index % 3 == 0 else None}


def answer(rig, attempt_id):
    return list(zip(rig.tokens(attempt_id), rig.logprobs(attempt_id), strict=True))


def disturb(rig, rng, monkeypatch):
    """Some masks come late, and some steps run out of memory once they have written everything."""
    seen, forward, poll, commit = Counter(), rig.runner.forward, Constraint.poll, Engine._commit

    is_due = cycle([False, True, False, False, False])

    def failing(plan):
        forward(plan)
        if len(plan.token_ids) > 20 and next(is_due):
            seen["failed steps"] += 1
            raise StepTooLargeError

    def late(self, timeout_s):
        return poll(self, 10) if rng.random() < 0.8 else None

    def counted(self, asked, *results):
        sequence, end = asked.chunk.sequence, asked.chunk.end
        seen["late masks"] += asked.draws is None and end >= len(sequence.token_ids)
        num_drafted = end - len(sequence.token_ids)
        commit(self, asked, *results)
        if num_drafted > 0:
            seen["kept drafts" if sequence.num_computed_tokens == end else "rejected drafts"] += 1

    monkeypatch.setattr(rig.runner, "forward", failing)
    monkeypatch.setattr(Constraint, "poll", late)
    monkeypatch.setattr(Engine, "_commit", counted)
    return seen


@pytest.mark.parametrize("name", WRITERS)
def test_through_hits_chunks_drafts_late_masks_preemption_and_resuming(name, tmp_path, monkeypatch):
    rng, runner = random.Random(0), load("cpu", WRITERS[name](tmp_path, name), kv_cache_bytes=2**22)
    compiled = xgrammar.GrammarCompiler(tokenizer_info(ASSETS)).compile_regex(GRAMMAR.source)
    options = {
        "runner": runner,
        "assets": ASSETS,
        "grammar_blobs": {GRAMMAR: pack_grammar(compiled)},
    }
    asked, alone = list(requests(rng)), Rig(caches=False, speculates=False, **options)
    expected = [answer(alone, alone.run(ids, 30, **fields)) for ids, fields in asked]

    traits = runner.traits
    while Rig(step_tokens=37, **options).card.pool_limit > 400:
        runner.traits = traits = replace(traits, num_blocks=traits.num_blocks * 7 // 8)
    runner.traits = replace(traits, num_blocks=traits.num_blocks + 9 * traits.blocks_per_state)
    rig = Rig(step_tokens=37, **options)
    rig.set_speed(10_000)
    seen, attempts = disturb(rig, rng, monkeypatch), []
    for num_delivered in (0, 11):
        for (ids, fields), whole in zip(asked, expected, strict=True):
            delivered = [token_id for token_id, _ in whole[:num_delivered]]
            attempts.append(
                (rig.add(ids, 30, output_ids=delivered, **fields), whole[num_delivered:])
            )
        while rig.step() or rig.report.num_held:
            rig.check_pool()
            running = list(rig.batcher.running)
            if running and rng.random() < 0.02:
                rig.engine._occupancy.preempt(rng.choice(running))
    assert not rig.failures
    assert all(answer(rig, attempt_id) == rest for attempt_id, rest in attempts)
    assert sum(rig.cached(attempt_id) for attempt_id, _ in attempts) > 200
    assert rig.report.num_preemptions
    assert set(+seen) == {"failed steps", "late masks", "kept drafts", "rejected drafts"}


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_a_model_that_drafts_for_itself_is_always_right(name, tmp_path):
    folder, steps = WRITERS[name](tmp_path, name), []
    runner, draft = (load("cpu", folder, kv_cache_bytes=2**22) for _ in range(2))
    prompt_ids, sampling = (
        [*range(10, 60)],
        Sampling(5, 0.05, num_top_logprobs=2, presence_penalty=2),
    )
    alone = Rig(runner=runner, assets=ASSETS, speculates=False)
    expected = answer(alone, alone.run(prompt_ids, 40, sampling=sampling))

    forward = runner.forward  # only its steps take time
    runner.forward = lambda plan: (steps.append(plan), forward(plan))
    proposer = DraftModel(draft, ASSETS.vocab_size, 512)
    rig = Rig(runner=runner, assets=ASSETS, proposer=proposer, clock=lambda: len(steps))
    assert answer(rig, rig.run(prompt_ids, 40, sampling=sampling)) == expected
    assert len(steps) < 20
    assert sum(len(plan.token_ids) for plan in steps) == len(prompt_ids) + 39
