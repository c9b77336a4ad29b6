"""Images, audio and adapters in the step loop."""

import random

import pytest

from stanchion_shared.errors import Problem
from stanchion_shared.wire.hashing import routing_hashes, with_images
from stanchion_worker.plan import Window
from stanchion_worker.runner import GroupShape
from tests.worker.media_rig import IMAGE_TOKEN, PIECE_S, STEP_S, MediaRig

HEAD, QUESTION, OTHER_QUESTION = [20, 21, 22], [30, 31, 32, 33], [40, 41, 42]
CAT, DOG = ("cat", 4, 6), ("dog", 4, 6)


def until(rig, condition):
    for _ in range(2000):
        if condition():
            return
        rig.step()
    raise AssertionError("it never happened")


def test_a_second_question_on_a_picture_needs_neither_its_bytes_nor_the_tower():
    rig = MediaRig()
    rig.answer([HEAD, CAT, QUESTION])
    rig.media._encoding._recent.discard_oldest_while(lambda _: True)
    second = rig.ask([HEAD, CAT, OTHER_QUESTION])
    rig.finish()
    assert rig.cached(second) == len(HEAD) + 24
    assert rig.fetched == rig.runner.encoded == [b"cat:24"]


def test_a_picture_after_other_text_is_not_encoded_again():
    rig = MediaRig()
    rig.answer([HEAD, CAT, QUESTION])
    assert rig.answer([QUESTION, CAT, HEAD]) == MediaRig().answer([QUESTION, CAT, HEAD])
    assert rig.runner.encoded == [b"cat:24"]


def test_a_reset_cache_encodes_again():
    rig = MediaRig()
    rig.answer([HEAD, CAT, QUESTION])
    rig.engine.reset_cache()
    rig.answer([HEAD, CAT, QUESTION])
    assert len(rig.runner.encoded) == 2


@pytest.mark.parametrize("other", [DOG, [IMAGE_TOKEN] * 24])
def test_pictures_with_equal_tokens_share_only_the_text_before_them(other):
    rig = MediaRig()
    first = rig.answer([HEAD, CAT, QUESTION], 12)
    second = rig.ask([HEAD, other, QUESTION], 12)
    rig.finish()
    assert rig.cached(second) == len(HEAD)
    assert rig.tokens(second) != first


def test_the_scheduler_can_name_a_cached_picture():
    rig = MediaRig()
    attempt_id = rig.ask([HEAD, CAT, QUESTION * 4], 1)
    attempt = rig.engine._sequences[attempt_id].attempt
    rig.finish()
    marked = with_images(attempt.spec.prompt_ids, attempt.spec.images)
    assert rig.hashes == set(routing_hashes(attempt.prefix_key(), marked))
    assert rig.hashes.isdisjoint(routing_hashes(attempt.prefix_key(), attempt.spec.prompt_ids))


def test_rope_places_follow_the_grid_and_go_on_after_its_longer_side():
    rig = MediaRig(speculates=False)
    rig.answer([[20], ("cat", 2, 3), [21], ("dog", 2, 1)], 2)
    chunks = [plan.chunks[0] for plan in rig.runner.plans]
    places = [place for chunk in chunks for place in zip(*chunk.rope_places, strict=True)]
    cat = [(1, 1 + row, 1 + column) for row in range(2) for column in range(3)]
    assert places == [(0, 0, 0), *cat, (4, 4, 4), (5, 5, 5), (5, 6, 5), (7, 7, 7)]


def test_a_stream_keeps_most_of_its_pace_beside_a_tower():
    rig = MediaRig(speculates=False)
    rig.runner.num_pieces = 200
    stream = rig.ask([HEAD], 1000)
    rig.ask([HEAD, CAT, QUESTION])
    gaps = []
    while not rig.runner.encoded:
        before, num_tokens = rig.clock.now, len(rig.tokens(stream))
        rig.step()
        assert len(rig.tokens(stream)) == num_tokens + 1
        gaps.append(rig.clock.now - before)
    assert max(gaps) < STEP_S + 3 * PIECE_S
    assert sum(gaps) / len(gaps) == pytest.approx(1.25 * STEP_S, rel=0.02)


def test_text_passes_any_number_of_pictures_that_wait():
    rig = MediaRig(num_seats=4)
    rig.delivers = False
    for number in range(100):
        rig.ask([HEAD, (f"cat{number}", 2, 2)])
    text = rig.ask([QUESTION])
    until(rig, lambda: len(rig.tokens(text)) == 4)
    assert len(rig.wanted) == 4


def test_few_results_pile_up_while_there_is_no_seat():
    rig = MediaRig(num_seats=2)
    rig.delivers = False
    pictures = [rig.ask([HEAD, (f"cat{number}", 2, 2)], 500) for number in range(30)]
    rig.step()
    rig.delivers = True
    until(rig, lambda: len(rig.tokens(pictures[1])) > 100)
    assert len(rig.runner.encoded) <= 2 + 4


def test_a_tower_that_fails_and_a_refused_picture_fail_alone():
    rig = MediaRig()
    rig.delivers = False
    refused = rig.ask([HEAD, DOG])
    rig.step()
    rig.media.provide(*rig.wanted.pop(), b"", Problem(400, "invalid_image", "It is cut short"))
    rig.delivers = True
    bad, good = rig.ask([HEAD, ("bad", 2, 2)]), rig.ask([HEAD, CAT])
    rig.finish()
    assert {id_: x.code for id_, x in rig.failures.items()} == {
        refused: "invalid_image",
        bad: "computation_failed",
    }
    assert rig.tokens(good) == MediaRig().answer([HEAD, CAT])


@pytest.mark.parametrize("hears", [False, True])
def test_an_encoder_stops_when_its_request_leaves(hears):
    rig = MediaRig(hears=hears)
    rig.runner.num_pieces = 10_000
    attempt_id = rig.ask([HEAD], audio="word") if hears else rig.ask([HEAD, CAT])
    until(rig, lambda: rig.clock.now > 0)
    turns = rig.media._job.turns
    rig.engine.drop(attempt_id)
    assert turns.is_done
    assert not rig.runner.encoded
    assert rig.pool.num_free == rig.pool.num_blocks


def test_a_batchs_picture_gives_way_to_an_interactive_one():
    rig = MediaRig()
    rig.runner.num_pieces = 500
    rig.ask([HEAD, DOG], is_background=True)
    until(rig, lambda: rig.clock.now > 0)
    rig.answer([HEAD, CAT])
    assert rig.runner.encoded == [b"cat:24", b"dog:24"]


def test_a_suspects_tower_runs_alone():
    announced = []
    rig = MediaRig(on_suspect=announced.append)
    rig.runner.num_pieces = 500
    stream, suspect = rig.ask([HEAD], 1000), rig.ask([HEAD, CAT], is_suspect=True)
    until(rig, lambda: announced)
    num_tokens = len(rig.tokens(stream))
    until(rig, lambda: rig.tokens(suspect))
    assert set(announced) == {suspect}
    assert len(rig.tokens(stream)) == num_tokens


def test_a_two_way_picture_is_computed_whole_although_steps_have_shrunk():
    rig = MediaRig(is_two_way=True)
    rig.engine._budget.token_limit = 4
    assert rig.answer([HEAD, CAT, QUESTION]) == MediaRig().answer([HEAD, CAT, QUESTION])


def test_a_two_way_picture_that_fills_a_step_gets_one_between_those_of_the_streams():
    rig = MediaRig(is_two_way=True, step_tokens=24, speculates=False)
    rig.ask([HEAD], 2000)
    pictures = [rig.ask([CAT, QUESTION]), rig.ask([HEAD, DOG, QUESTION])]
    for _ in range(40):
        rig.step()
    assert [len(rig.tokens(each)) for each in pictures] == [4, 4]


def test_a_step_that_recalls_a_picture_does_not_let_the_loop_sleep():
    rig = MediaRig()
    rig.answer([HEAD, CAT])
    rig.ask([QUESTION, CAT])
    assert rig.engine.step()


def test_a_suspect_that_waits_for_its_next_picture_is_not_blamed_for_others():
    announced = []
    rig = MediaRig(on_suspect=announced.append)
    rig.answer([CAT])
    rig.delivers = False
    rig.ask([HEAD], 1000)
    suspect = rig.ask([HEAD, CAT, DOG], is_suspect=True)
    for _ in range(6):
        rig.step()
    assert announced == [suspect, None]


def test_sequences_on_one_window_share_one_run_of_the_encoder():
    rig = MediaRig(hears=True)
    first, second = rig.ask([[20]], audio="word"), rig.ask([HEAD], audio="word")
    key = rig.engine._sequences[first].attempt.prefix_key()
    rig.finish()
    assert rig.answer([HEAD], audio="word") == rig.tokens(second)
    assert rig.answer([HEAD], audio="other") != rig.tokens(second)
    assert rig.fetched == rig.runner.encoded == [b"word", b"other"]
    assert key.root_hash() in rig.hashes
    for number in range(100):
        rig.answer([HEAD], audio=f"more {number}")
    assert key.root_hash() not in rig.hashes


def test_adapters_and_the_base_share_a_step_but_no_prefix():
    rig = MediaRig(max_loras=2)
    names = [None, "a", "b"]
    for name in names[1:]:
        rig.library.add(name)
    attempts = [rig.ask([HEAD * 10], 12, adapter=name) for name in names]
    rig.finish()
    assert [chunk.adapter for chunk in rig.runner.plans[1].chunks] == [0, 1, 2]
    assert [rig.cached(each) for each in attempts] == [0, 0, 0]
    assert len({tuple(rig.tokens(each)) for each in attempts}) == 3
    assert rig.report.adapters == {"a", "b"}


def test_a_busy_adapter_cannot_keep_another_waiting_for_ever():
    rig = MediaRig(max_loras=1)
    rig.library.add("a")
    rig.ask([HEAD], 10, adapter="a")
    rig.step()
    waiting = rig.ask([HEAD], adapter=rig.library.add("b").digest)
    for _ in range(20):
        rig.ask([HEAD], 10, adapter="a")
        base = rig.ask([QUESTION], 1)
        rig.step()
        assert rig.tokens(base)
    assert len(rig.tokens(waiting)) == 4


def test_a_waiting_adapter_gets_the_slot_that_can_free_first():
    rig = MediaRig(max_loras=2, speculates=False)
    for name in "abc":
        rig.library.add(name)
    rig.ask([HEAD], 2000, adapter="a")
    rig.ask([HEAD], 20, adapter="b")
    waiting = rig.ask([HEAD], adapter="c")
    for _ in range(70):
        rig.ask([HEAD], 20, adapter="b")
        rig.step()
    assert rig.tokens(waiting)


def test_those_that_wait_for_a_slot_are_no_backlog_and_hold_up_no_picture():
    rig = MediaRig(max_loras=1)
    for name in "ab":
        rig.library.add(name)
    rig.delivers = False
    waiting = [rig.ask([HEAD, (f"cat{number}", 2, 2)], adapter="b") for number in range(6)]
    rig.step()
    rig.ask([HEAD], 2000, adapter="a")
    rig.step()
    rig.delivers = True
    base = rig.ask([HEAD, DOG])
    for _ in range(40):
        rig.step()
    assert len(rig.tokens(base)) == 4
    assert rig.report.prefilling == {sequence_id: 0 for sequence_id, _ in waiting}


def test_background_work_gives_up_its_slot():
    rig = MediaRig(max_loras=1)
    bulk = rig.ask([HEAD], 300, adapter="a", is_background=True)
    until(rig, lambda: rig.tokens(bulk))
    urgent = rig.ask([HEAD], adapter=rig.library.add("b").digest)
    rig.step()
    assert rig.tokens(urgent)
    rig.finish()
    assert rig.tokens(bulk) == MediaRig(max_loras=1).answer([HEAD], 300, adapter="a")


def test_an_adapter_that_is_gone_changed_or_too_large_fails_alone():
    rig = MediaRig(max_loras=4)
    rig.runner.files["changed"] = "another"
    rig.library.add("unplaceable")
    names = ["gone", "changed", "unplaceable", "a", None]
    gone, changed, unplaceable, *good = [rig.ask([HEAD], adapter=name) for name in names]
    rig.finish()
    assert {id_: problem.code for id_, problem in rig.failures.items()} == {
        gone: "adapter_unavailable",
        changed: "adapter_unavailable",
        unplaceable: "computation_failed",
    }
    assert "gone" not in rig.failures[gone].message
    assert all(len(rig.tokens(each)) == 4 for each in good)


MODELS = {
    "plain": {"num_blocks": 24},
    "two-way with a window": {
        "is_two_way": True,
        "groups": (GroupShape(16), GroupShape(16, Window(20))),
        "num_blocks": 40,
    },
    "recurrent": {"blocks_per_state": 1, "num_blocks": 30},
    "speech": {"hears": True, "num_blocks": 16},
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("model", MODELS)
def test_any_mix_in_a_small_pool_gives_the_answers_of_lone_requests(model, seed):
    rng, options = random.Random(seed), MODELS[model] | {"max_loras": 2}
    rig, asked = MediaRig(**options, step_tokens=rng.choice([24, 64]), num_seats=5), {}
    rig.runner.num_pieces = rng.choice([1, 60])
    parts = [HEAD, QUESTION * 5, [50]] + [CAT, DOG, ("dot", 1, 1)] * (model != "speech")
    for _ in range(40):
        request = {
            "parts": rng.choices(parts, k=rng.randint(1, 4)),
            "max_tokens": rng.randint(1, 30),
            "adapter": rng.choice([None, "a", "b", "c"]),
            "audio": rng.choice("wxyz") if model == "speech" else None,
        }
        roles = {"is_background": rng.random() < 0.3, "is_suspect": rng.random() < 0.1}
        asked[rig.ask(**request, **roles)] = request
        if rng.random() < 0.15:
            rig.engine.drop(dropped := rng.choice(list(asked)))
            del asked[dropped]
        for _ in range(rng.randrange(8)):
            rig.step()
    until(rig, lambda: not rig.engine._sequences)
    assert not rig.failures
    assert rig.pool.num_free == rig.pool.num_blocks
    alone = MediaRig(**options | {"num_blocks": 256}, caches=False)
    for attempt_id, request in asked.items():
        assert rig.tokens(attempt_id) == alone.answer(**request)
