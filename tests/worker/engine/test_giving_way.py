"""Background sequences beside interactive ones, counted in steps and tokens."""

import pytest

from stanchion_worker.runner import RunnerTraits
from tests.harness.plugins.fake_backend import NullRunner
from tests.worker.engine.test_generation import alone, prompt
from tests.worker.rig import Rig


class CountingRunner(NullRunner):
    """Quick enough for hundreds of long sequences."""

    def __init__(self, num_blocks, **declared):
        self.traits = RunnerTraits(
            backend="null",
            arithmetic="none",
            vocab_size=64,
            context_length=8192,
            block_size=16,
            num_blocks=num_blocks,
            context_per_token=3000,
            **declared,
        )
        self.step_sizes = []

    def forward(self, plan):
        self.step_sizes.append(len(plan.token_ids))


def counting_rig(num_blocks, tokens_per_s=10_000, **declared):
    rig = Rig(runner=CountingRunner(num_blocks, **declared), speculates=False)
    rig.set_speed(tokens_per_s)
    return rig


def add_lines(rig, count, length, max_tokens):
    return [rig.add(prompt(length, 100 + n), max_tokens, is_background=True) for n in range(count)]


def run_steps(rig, count):
    for _ in range(count):
        rig.step()


def steps_to_first_token(rig, prompt_ids):
    before, attempt_id = rig.num_steps, rig.add(prompt_ids, 1)
    while not rig.outputs[attempt_id]:
        rig.step()
    return rig.num_steps - before


@pytest.mark.parametrize("takes_mixed_steps", [True, False])
@pytest.mark.parametrize("num_blocks", [512, 8192], ids=["full pool", "large pool"])
@pytest.mark.parametrize("line_length", [20, 1000])
def test_a_prompt_beside_a_batch_takes_as_many_steps_as_alone(
    line_length, num_blocks, takes_mixed_steps
):
    idle, busy = (counting_rig(num_blocks, takes_mixed_steps=takes_mixed_steps) for _ in range(2))
    add_lines(busy, 200, line_length, 600)
    run_steps(busy, 30)
    assert steps_to_first_token(idle, prompt(1500)) == 3
    assert steps_to_first_token(busy, prompt(1500)) == 3


def test_a_waiting_background_sequence_is_passed_by_an_interactive_one():
    rig = Rig(num_blocks=4)  # room for one of them at a time
    background = add_lines(rig, 2, 40, 4)
    interactive = rig.add([30] * 40)
    rig.finish()
    assert list(rig.outputs) == [interactive, *background]


@pytest.mark.parametrize("limit", [{"num_blocks": 16}, {"num_seats": 3}], ids=["blocks", "seats"])
def test_a_stream_misses_no_step_and_the_lines_that_gave_way_end_unchanged(limit):
    rig = Rig(speculates=False, **limit)
    lines = add_lines(rig, 3, 20, 150)
    run_steps(rig, 10)
    stream = rig.add(prompt(20), 100)
    run_steps(rig, 100)
    assert rig.tokens(stream) == alone(prompt(20), 100)
    assert rig.report.num_preemptions > 0
    rig.finish()
    for number, line in enumerate(lines):
        assert rig.tokens(line) == alone(prompt(20, 100 + number), 150)


def test_a_prompt_does_not_wait_for_a_background_one_with_its_prefix():
    rig = counting_rig(2048)
    rig.add(prompt(5000, 21), 1, is_background=True)
    rig.step()
    assert steps_to_first_token(rig, prompt(1500, 21)) == 2


def test_background_work_fills_a_step_only_as_far_as_keeps_it_short():
    rig = counting_rig(2048, tokens_per_s=400)  # 60 tokens in the 150 ms of a step
    lines = add_lines(rig, 200, 2, 50)
    run_steps(rig, 20)
    rig.runner.step_sizes.clear()
    rig.add(prompt(5), 20)
    run_steps(rig, 20)
    assert 50 <= min(rig.runner.step_sizes) <= max(rig.runner.step_sizes) <= 62
    rig.finish()
    assert {len(rig.tokens(line)) for line in lines} == {50}


@pytest.mark.parametrize("traits", [{}, {"takes_mixed_steps": False}, {"resume_alignment": 32}])
def test_background_work_ends_beside_a_stream_that_goes_on(traits):
    rig = Rig(step_tokens=32, speculates=False, traits=traits)
    stream, lines = rig.add(prompt(5), 1000), add_lines(rig, 3, 100, 10)
    run_steps(rig, 60)
    assert [rig.finish_reason(each) for each in (stream, *lines)] == [None, *["length"] * 3]


def test_frequent_prompts_do_not_make_background_work_compute_itself_again_and_again():
    rig, num_prompts = counting_rig(128), 0
    lines = add_lines(rig, 30, 60, 150)
    while not all(len(rig.tokens(line)) == 150 for line in lines):
        num_prompts += 1
        assert steps_to_first_token(rig, prompt(500, 1000 + num_prompts)) == 1
        run_steps(rig, 5)
    assert sum(rig.runner.step_sizes) - num_prompts * 500 < 1.5 * 30 * (60 + 150)


def test_a_background_suspect_takes_turns_with_a_stream_and_none_of_its_blocks():
    rig = Rig(num_blocks=24, step_tokens=32, speculates=False)
    stream = rig.add(prompt(5), 100)
    rig.step()
    fits = rig.add(prompt(320, 21), 1, is_background=True, is_suspect=True)
    run_steps(rig, 20)
    assert (len(rig.tokens(stream)), len(rig.tokens(fits))) == (11, 1)
    too_long = rig.add(prompt(380, 22), 1, is_background=True, is_suspect=True)
    run_steps(rig, 89)
    assert (len(rig.tokens(stream)), rig.report.num_preemptions) == (100, 0)
    rig.finish()
    assert rig.tokens(too_long) == alone(prompt(380, 22), 1)
