"""Random admits, cancels, evictions and preemptions, checked against a model without a cache."""

import random
from collections import Counter
from itertools import count, product

import pytest

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.plan import Draw, Window
from stanchion_worker.runner import GroupShape, StepTooLargeError
from tests.harness.plugins.fake_backend import RAISE, FakeRunner
from tests.worker.rig import Rig

ALPHABET = [20, 21, 22]  # so small that prefixes, duplicates and right guesses are common


def expected_tokens(runner, spec_fields, prompt_ids, num_tokens):
    digest, output_ids = 0, []
    for token_id in prompt_ids:
        digest += hash((digest, token_id))
    sampling = spec_fields["sampling"]
    for position in range(num_tokens):
        counts = Counter(output_ids) if sampling.has_penalties else {}
        draw = Draw(0, sampling, position=position, output_counts=counts)
        output_ids.append(FakeRunner._draw(runner, draw, digest, 0).token_id)
        digest += hash((digest, output_ids[-1]))
    return output_ids


def watch_writes(rig):
    """Fails a step that writes to a shared block, or over what a block has published."""
    forward = rig.runner.forward
    violations = []

    def checked_forward(plan):
        tables = [table for each in rig.batcher.running.values() for table in each.paged]
        blocks = {b.id: b for table in tables for b in table.blocks[table.first_held :]}
        written = [(copy.destination, 0) for copy in plan.copies]
        for chunk, (index, group) in product(plan.chunks, enumerate(rig.cache.groups)):
            positions, size = range(chunk.start, chunk.start + chunk.num_tokens), group.block_size
            written += [(chunk.table(index)[p // size], p % size) for p in positions]
        for block_id, offset in written:
            if blocks[block_id].num_holders != 1 or offset < len(blocks[block_id].token_ids):
                violations.append((block_id, offset))
        forward(plan)

    rig.runner.forward = checked_forward
    return violations


def watch_shapes(rig, step_tokens):
    """Collects the steps that break what the backend declared."""
    forward, traits = rig.runner.forward, rig.runner.traits
    violations = []

    def checked_forward(plan):
        longer = [chunk for chunk in plan.chunks if chunk.num_tokens > 1]
        if (
            len(plan.token_ids) > step_tokens
            or any(chunk.start % traits.resume_alignment for chunk in longer)
            or (0 < len(longer) < len(plan.chunks) and not traits.takes_mixed_steps)
        ):
            violations.append(plan)
        forward(plan)

    rig.runner.forward = checked_forward
    return violations


def watch_preemptions(rig):
    """Collects the interactive sequences that lose their blocks while background ones keep any."""
    schedule, running = rig.batcher.schedule, rig.batcher.running
    violations = []

    def checked_schedule():
        before = list(running)
        step = schedule()
        if any(s.attempt.is_background and s in running for s in before):
            violations.extend(s for s in before if not (s.attempt.is_background or s in running))
        return step

    rig.batcher.schedule = checked_schedule
    return violations


def limit_memory(rig, num_tokens, rng):
    """A larger step fails either before it has done anything or after it has done everything."""
    forward = rig.runner.forward

    def limited_forward(plan):
        if len(plan.token_ids) <= num_tokens or rng.random() < 0.5:
            forward(plan)
        if len(plan.token_ids) > num_tokens:
            raise StepTooLargeError

    rig.runner.forward = limited_forward


def random_prompt(rng, history, limit):
    known = rng.choice(history)
    prefix = known[: rng.randint(0, len(known))] if rng.random() < 0.7 else known
    return (prefix + rng.choices(ALPHABET, k=rng.choice([0, 1, 3, 20])))[:limit] or [20]


@pytest.mark.parametrize("seed", range(60))
def test_no_block_is_leaked_overwritten_or_read_early(seed):
    rng = random.Random(seed)
    block_size = rng.choice([1, 4, 16, 32])
    num_blocks = rng.choice([64, 96, 400]) // block_size
    step_tokens = rng.choice([3, 17, 512])
    num_seats = rng.choice([2, 256, 256])
    rig = Rig(num_blocks, block_size, step_tokens, caches=seed % 10 != 0, num_seats=num_seats)
    check_random_traffic(rig, rng)


@pytest.mark.parametrize("seed", range(40))
def test_no_step_breaks_what_the_backend_declared(seed):
    rng = random.Random(seed)
    block_size, step_tokens = rng.choice([4, 16, 32]), rng.choice([16, 21, 512])
    traits = {"resume_alignment": rng.choice([1, 3, 8, 16]), "takes_mixed_steps": seed % 2 == 0}
    rig = Rig(rng.choice([96, 400]) // block_size, block_size, step_tokens, traits=traits)
    violations = watch_shapes(rig, step_tokens)
    check_random_traffic(rig, rng)
    assert not violations


@pytest.mark.parametrize("seed", range(20))
def test_a_step_that_runs_out_of_memory_is_retried_smaller(seed, caplog):
    rng = random.Random(seed)
    traits = {"resume_alignment": rng.choice([1, 1, 4]), "takes_mixed_steps": seed % 4 > 0}
    rig = Rig(rng.choice([6, 25]), traits=traits)
    limit_memory(rig, rng.choice([4, 9]), rng)
    violations = watch_shapes(rig, 512)
    check_random_traffic(rig, rng)
    assert not violations
    assert "ran out of memory" in caplog.text


@pytest.mark.parametrize("seed", range(48))
def test_windows_and_states_that_share_a_pool_are_never_read_wrongly(seed):
    rng = random.Random(seed)
    windows = [None, Window(3), Window(9), Window(20), Window(8, is_fixed=True)]
    groups = [GroupShape(rng.choice([1, 2, 4, 16]), x) for x in rng.sample(windows, 1 + seed % 3)]
    traits = {"groups": tuple(groups), "blocks_per_state": rng.choice([0, 1, 3])}
    step_tokens = rng.choice([3, 17, 512])
    rigs = (
        Rig(num_blocks, groups[0].block_size, step_tokens, traits=traits, caches=seed % 10 != 0)
        for num_blocks in count(rng.choice([1, 1, 60, 300]), 3)
    )
    rig = next(rig for rig in rigs if rig.card.pool_limit >= 64)
    if seed % 4 == 0:
        limit_memory(rig, 9, rng)
    check_random_traffic(rig, rng)
    assert not rig.runner.wrong_reads


def test_a_sequence_fails_when_even_one_token_does_not_fit():
    rig = Rig()
    limit_memory(rig, 0, random.Random(0))
    attempt_id = rig.run(range(20, 60))
    assert rig.failures[attempt_id].code == "computation_failed"


@pytest.mark.parametrize("traits", [{"takes_mixed_steps": False}, {"resume_alignment": 32}])
def test_streams_and_a_long_prompt_take_turns_when_they_cannot_share_a_step(traits):
    rig = Rig(step_tokens=32, traits=traits)
    stream = rig.add([20, 21], 100)
    rig.step()
    long = rig.add(ALPHABET[::-1] * 106, 1)
    while not rig.outputs[long]:
        rig.step()
    num_turns = len(rig.tokens(stream)) - 1
    assert 9 <= num_turns < 99
    assert abs(rig.num_steps - 1 - 2 * num_turns) <= 1


def check_random_traffic(rig, rng):
    violations, preempted = watch_writes(rig), watch_preemptions(rig)
    background_share = rng.choice([0, 0.3, 0.7])
    history, submitted, cancelled = [[]], {}, set()

    for _ in range(250):
        action = rng.random()
        if action < 0.25:
            prompt_ids = random_prompt(rng, history, 40)
            if rng.random() < 0.03:
                prompt_ids = [*prompt_ids, RAISE]
            sampling = Sampling(
                seed=rng.randrange(3),
                logit_bias=dict.fromkeys(ALPHABET[: rng.randint(1, 3)], 1.0),
                frequency_penalty=rng.choice([0, 0.5]),
            )
            fields = {"sampling": sampling, "cache_salt": rng.choice(["", "", "salt"])}
            fields["is_background"] = rng.random() < background_share
            if rng.random() < 0.1:
                fields["num_prompt_logprobs"] = 0
            max_tokens = rng.randint(0, 22)
            submitted[rig.add(prompt_ids, max_tokens, **fields)] = prompt_ids, max_tokens, fields
            if RAISE not in prompt_ids:
                history.append(
                    prompt_ids + expected_tokens(rig.runner, fields, prompt_ids, max_tokens)
                )
        elif action < 0.3 and submitted:
            attempt_id = rng.choice(list(submitted)[-6:])
            rig.engine.drop(attempt_id)
            cancelled.add(attempt_id)
        rig.step()
        rig.check_pool()
    rig.finish()
    rig.check_pool()

    assert not violations
    assert not preempted
    assert rig.pool.num_free == rig.pool.num_blocks
    for attempt_id, (prompt_ids, max_tokens, fields) in submitted.items():
        num_tokens = len(rig.tokens(attempt_id)) if attempt_id in cancelled else max_tokens
        if RAISE in prompt_ids:
            assert attempt_id in rig.failures or attempt_id in cancelled
            continue
        assert attempt_id not in rig.failures
        assert rig.tokens(attempt_id) == expected_tokens(rig.runner, fields, prompt_ids, num_tokens)
        if "num_prompt_logprobs" in fields and rig.outputs[attempt_id]:
            assert len(rig.outputs[attempt_id][0].prompt_logprobs) == len(prompt_ids) - 1


@pytest.mark.parametrize(
    ("block_size", "alignment"), [(1, 1), (4, 1), (16, 1), (128, 1), (4, 8), (16, 6), (128, 8)]
)
def test_a_hit_is_the_longest_prefix_ever_computed(block_size, alignment):
    rng = random.Random(block_size)
    traits = {"resume_alignment": alignment}
    rig = Rig(8192 // block_size * 4, block_size, speculates=False, traits=traits)
    computed = [[]]
    for _ in range(120):
        prompt_ids = random_prompt(rng, computed, 300)
        attempt_id = rig.run(prompt_ids, 5, sampling=Sampling(logit_bias={20: 1, 21: 1}))
        longest = max(
            next(
                (i for i, (a, b) in enumerate(zip(old, prompt_ids, strict=False)) if a != b),
                len(old),
            )
            for old in computed
        )
        assert rig.cached(attempt_id) == min(longest, len(prompt_ids) - 1) // alignment * alignment
        computed.append(prompt_ids + rig.tokens(attempt_id)[:-1])
