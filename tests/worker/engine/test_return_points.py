"""With a recurrent state or a window, requests still reuse all that they share."""

import random
from dataclasses import replace

import pytest

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.hashing import routing_hashes
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.pool_layout import lay_out
from stanchion_worker.boot.generator import checked_pool_limit
from stanchion_worker.plan import Window
from stanchion_worker.runner import GroupShape
from tests.harness import builders
from tests.harness.plugins.fake_backend import NullRunner
from tests.worker.rig import Rig

HYBRID = {"groups": (GroupShape(80),), "blocks_per_state": 20}  # Qwen3.5-2B's
WINDOWED = {"groups": (GroupShape(16, Window(512)), GroupShape(80))}  # Gemma-3-1B's
KINDS = pytest.mark.parametrize("traits", [HYBRID, WINDOWED], ids=["state", "window"])


def make_rig(traits, num_blocks=1500, **options):
    return Rig(num_blocks, traits["groups"][0].block_size, traits=traits, **options)


def tokens(count, seed):
    return random.Random(seed).choices(range(100, 40_000), k=count)


def fill_the_pool(rig):
    """As on a server that has run for a while, where each new block evicts one."""
    seed = 1000
    while rig.pool._empty_ids[rig.runner.traits.blocks_per_state * 4 :]:
        rig.run(tokens(500, seed := seed + 1), 1)


@KINDS
@pytest.mark.parametrize("length", [1, 2, 15, 16, 81, 513, 514, 3000])
def test_a_repeated_prompt_hits_all_but_one_token(traits, length):
    rig, prompt_ids = make_rig(traits), tokens(length, 0)
    fill_the_pool(rig)
    first, second = rig.run(prompt_ids, 40), rig.run(prompt_ids, 40)
    assert rig.cached(second) == length - 1
    assert rig.tokens(second) == rig.tokens(first)


@KINDS
def test_the_next_turn_reuses_the_answer(traits):
    rig, history = make_rig(traits), tokens(700, 0)
    fill_the_pool(rig)
    for turn in range(3):
        history += rig.tokens(rig.run(history, 90))
        assert rig.cached(rig.run([*history, 50], 0)) == len(history) - 1
        history += tokens(30, turn)


@KINDS
def test_the_next_turn_reuses_all_before_the_thinking_that_it_drops(traits):
    rig, history, header = make_rig(traits), tokens(700, 0), [21, 22, 23]
    fill_the_pool(rig)
    num_shared = 0
    for turn in range(3):
        attempt_id = rig.run(history + header, 600, next_turn_start=len(history))
        assert rig.cached(attempt_id) == num_shared
        num_shared = len(history)
        history += tokens(50, turn + 1)


@KINDS
def test_a_shared_prefix_is_reused_from_the_third_request_on(traits):
    rig, shared = make_rig(traits), tokens(1500, 0)
    fill_the_pool(rig)
    hits = [rig.cached(rig.run(shared + tokens(700, seed), 2)) for seed in range(1, 65)]
    assert hits[2:] == [1500] * 62


@KINDS
@pytest.mark.parametrize("num_shared", [300, 1500])
@pytest.mark.parametrize("steps_between", [0, 1])
def test_requests_sent_together_compute_their_prefix_once(traits, num_shared, steps_between):
    rig, shared = make_rig(traits, step_tokens=256), tokens(num_shared, 0)
    fill_the_pool(rig)
    before = rig.runner.num_computed_tokens
    for seed in range(1, 65):
        rig.add(shared + tokens(700, seed), 1)
        for _ in range(steps_between):
            rig.step()
    rig.finish()
    assert rig.runner.num_computed_tokens - before == num_shared + 64 * 700
    assert not rig.runner.wrong_reads


@pytest.mark.parametrize("max_tokens", [100, 400])
def test_a_prefix_outlasts_waves_of_requests_that_fill_the_pool(max_tokens):
    rig, shared = make_rig(HYBRID, 500), tokens(1500, 0)
    attempt_ids = [rig.add(shared + tokens(700, seed), max_tokens) for seed in range(1, 21)]
    rig.finish()
    assert [rig.cached(each) for each in attempt_ids] == [0] + [1500] * 19


def test_sharers_find_each_other_however_far_apart_they_wait():
    rig, documents = make_rig(HYBRID, 8000), [tokens(300, seed) for seed in range(50)]
    questions = [[rig.add([*each, 50 + n, 50], 1) for each in documents] for n in range(2)]
    rig.finish()
    assert {rig.cached(each) for each in questions[1]} == {300}


@KINDS
def test_a_chats_point_outlasts_the_traffic_beside_its_long_answer(traits):
    rig, history = make_rig(traits, 500, speculates=False), tokens(2000, 0)
    chat = rig.add([*history, 21, 22, 23], 400, next_turn_start=2000)
    for seed in range(1, 41):
        rig.add(tokens(500, seed), 5)
        for _ in range(10):
            rig.step()
    rig.finish()
    assert rig.finish_reason(chat) == "length"
    assert rig.cached(rig.run([*history, 50], 1)) == 2000


@KINDS
def test_the_point_before_a_loop_of_calls_outlasts_the_loop(traits):
    rig, history = make_rig(traits, 800, speculates=False), tokens(2000, 0)
    prompt_ids = [*history, 21, 22, 23]
    for call in range(1, 9):
        answer_ids = rig.tokens(rig.run(prompt_ids, 20, next_turn_start=2000))
        prompt_ids = prompt_ids + answer_ids + tokens(300, call)
        for seed in range(4):
            rig.run(tokens(500, 100 * call + seed), 2)
    assert rig.cached(rig.run([*history, 50], 1)) == 2000


def test_snapshots_that_save_little_give_way_to_those_of_next_turns():
    rig, chats = make_rig(HYBRID), [tokens(100, seed) for seed in range(40)]
    for history in chats:  # with three snapshots each they would not fit
        rig.run([*history, 21, 22, 23], 5, next_turn_start=100)
    key = builders.attempt([1]).prefix_key(rig.card.weights_id)
    assert {rig.cache.match(key, [*each, 50, 50], 101).num_cached_tokens for each in chats} == {100}


@pytest.mark.parametrize("caches", [True, False])
def test_a_decoding_sequence_holds_two_states_and_keeps_none_without_the_cache(caches):
    rig = make_rig(HYBRID, caches=caches)
    rig.add([20, 21, 21] * 10, 40, sampling=Sampling(logit_bias={20: 1.0, 21: 1.0}))
    used = []
    while rig.step() or rig.report.num_held:
        used.append(rig.report.num_used_blocks)
    assert set(used[1:]) == {2 * 20 + 1}
    assert (len(rig.pool._empty_ids) < rig.pool.num_blocks) == caches


def test_an_unforeseen_parting_in_a_long_prompt_costs_less_than_one_interval():
    rig, document = make_rig(HYBRID), tokens(8000, 0)
    rig.run(document, 1)
    assert 7000 - rig.cache.return_interval < rig.cached(rig.run([*document[:7000], 50], 1)) < 7000


def test_snapshots_cost_no_step_and_rejected_drafts_no_second_pass():
    sampling = Sampling(logit_bias={20: 1.0, 21: 1.0})
    plain, hybrid = Rig(), make_rig(HYBRID)
    answers = [
        rig.tokens(rig.run([20, 21, 21] * 20, 200, sampling=sampling, next_turn_start=57))
        for rig in (plain, hybrid)
    ]
    assert answers[0] == answers[1]
    assert hybrid.num_steps == plain.num_steps < 200
    assert hybrid.runner.num_computed_tokens == plain.runner.num_computed_tokens > 260


def test_a_preempted_sequence_goes_on_from_its_last_state():
    rig = make_rig(HYBRID, speculates=False)
    attempt_id = rig.add(tokens(100, 0), 50)
    for _ in range(20):
        rig.step()
    rig.engine._occupancy.requeue(rig.engine._sequences[attempt_id])
    rig.finish()
    assert rig.runner.num_computed_tokens == 100 + 49


@KINDS
def test_the_index_is_told_only_of_places_where_the_cache_can_resume(traits):
    rig, prompt_ids = make_rig(traits, 160), tokens(4000, 0)
    key = builders.attempt(prompt_ids, 1).prefix_key(rig.card.weights_id)
    rig.run(prompt_ids, 1)
    hashes = enumerate(routing_hashes(key, prompt_ids), 1)
    reported = [16 * run for run, each in hashes if each in rig.hashes]
    assert 3984 in reported
    assert len(reported) < len(prompt_ids) // 16 / 2
    for end in reported:
        assert rig.cache.match(key, [*prompt_ids, *[50] * 16], end + 15).num_cached_tokens >= end


def num_held_at_once(groups, block_bytes):
    """Sequences of 32,000 tokens in 2 GiB, before the first is preempted or kept waiting."""
    rig = make_rig({"groups": groups}, 2**31 // block_bytes, context_length=40_000)
    rig.runner.forward, rig.runner.sample = (lambda plan: None), NullRunner.sample.__get__(rig)
    rig.set_speed(1e9)
    rig.engine._speculates, count = False, 0
    while True:
        attempt_id = rig.add(tokens(32_000, count), 4000)
        for _ in range(70):
            rig.step()
        if not rig.outputs[attempt_id] or rig.report.num_preemptions:
            return count
        count += 1


def test_gemma_3_holds_three_times_as_many_long_sequences_as_with_full_layers():
    layer_bytes = 2 * 256 * 2
    local, full = lay_out([22 * layer_bytes, 4 * layer_bytes], [[]], 16)[0].block_sizes
    windowed = GroupShape(local, Window(512)), GroupShape(full)
    with_windows = num_held_at_once(windowed, local * 22 * layer_bytes)
    assert with_windows >= 3 * num_held_at_once((GroupShape(16),), 16 * 26 * layer_bytes) >= 6


@KINDS
def test_a_sequence_as_long_as_the_card_allows_fits_the_pool(traits):
    rig = make_rig(traits, 100)
    limit = rig.card.max_sequence_tokens
    assert 2000 < limit < 8192
    prompt_ids = tokens(limit - 10, 0)
    for _ in ("cold", "cached"):
        assert len(rig.tokens(rig.run(prompt_ids, 20))) == 10
    assert not rig.runner.wrong_reads


def test_a_pool_without_room_for_one_state_is_refused():
    traits = replace(make_rig(HYBRID).runner.traits, num_blocks=60)
    with pytest.raises(StartupError, match="raise --kv-cache-memory"):
        checked_pool_limit(traits, 512)
