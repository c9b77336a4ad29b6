import pytest

from stanchion_shared.wire.hashing import PrefixKey, routing_hashes
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.runner import DeviceError
from tests.harness import builders
from tests.harness.plugins.fake_backend import NAN, RAISE
from tests.worker.rig import Rig


def prompt(length, first=20):
    return [first] + [17 + (index * index) % 47 for index in range(length - 1)]


def alone(prompt_ids, max_tokens, **fields):
    rig = Rig(caches=False, speculates=False)
    return rig.tokens(rig.run(prompt_ids, max_tokens, **fields))


def test_requests_that_arrive_together_compute_their_prefix_once():
    rig = Rig(step_tokens=96, speculates=False)
    ids = [rig.add([*prompt(403), 17 + index, 30], 1) for index in range(8)]
    rig.finish()
    assert [rig.cached(id_) for id_ in ids] == [0] + [403] * 7
    assert rig.runner.num_computed_tokens == 403 + 8 * 2


def test_salts_keep_prefixes_apart():
    rig = Rig()
    rig.run(prompt(40), cache_salt="a")
    assert rig.cached(rig.run(prompt(40), cache_salt="b")) == 0
    assert rig.cached(rig.run(prompt(40), cache_salt="a")) == 39


def test_without_prefix_caching_nothing_is_reused():
    rig = Rig(caches=False)
    rig.run(prompt(40))
    assert rig.cached(rig.run(prompt(40))) == 0


def test_the_least_recently_used_prefix_is_evicted_first():
    rig = Rig(num_blocks=7)
    old, recent = prompt(33, first=20), prompt(33, first=21)
    for prompt_ids in (recent, old, recent, prompt(64, first=22)):
        rig.run(prompt_ids, 1)
    assert rig.cached(rig.run(recent, 1)) == 32
    assert rig.cached(rig.run(old, 1)) == 0


@pytest.mark.parametrize("block_size", [16, 128])
def test_the_cache_announces_the_hashes_that_the_scheduler_computes(block_size):
    rig = Rig(block_size=block_size)
    rig.run(prompt(200), 1, cache_salt="s")
    assert rig.hashes == set(routing_hashes(PrefixKey("model", "s"), prompt(200)))


def test_a_full_pool_preempts_and_changes_no_token():
    rig = Rig(num_blocks=8)
    ids = {rig.add(prompt(20, first), 80): first for first in (20, 21, 22)}
    rig.finish()
    assert rig.report.num_preemptions > 0
    for attempt_id, first in ids.items():
        assert rig.tokens(attempt_id) == alone(prompt(20, first), 80)
        assert rig.cached(attempt_id) == 0


def test_a_sequence_ends_where_the_pool_does():
    rig = Rig(num_blocks=2)
    attempt_id = rig.run(prompt(20), 1000)
    assert (len(rig.tokens(attempt_id)), rig.finish_reason(attempt_id)) == (12, "length")
    assert rig.failures[rig.run(prompt(33))].status == 400


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill():
    rig = Rig(num_blocks=1024, speculates=False)
    stream = rig.add(prompt(5), 500)
    rig.step()
    long = rig.add(prompt(6000, first=21), 1)
    while not rig.outputs[long]:
        rig.step()
    assert rig.num_steps > 6000 // 512
    assert len(rig.tokens(stream)) == rig.num_steps


def test_a_short_prompt_passes_a_long_one():
    rig = Rig(num_blocks=1024)
    long = rig.add(prompt(6000), 1)
    rig.step()
    short = rig.add(prompt(30, first=21), 1)
    rig.step()
    assert rig.outputs[short]
    assert not rig.outputs[long]


def test_a_resumed_sequence_continues_with_its_penalties():
    sampling = Sampling(seed=5, frequency_penalty=0.5)
    whole = alone(prompt(10), 30, sampling=sampling)
    rig = Rig()
    attempt_id = rig.run(prompt(10), 30, sampling=sampling, output_ids=whole[:12])
    assert rig.outputs[attempt_id][0].position == 12
    assert rig.tokens(attempt_id) == whole[12:]


def test_min_tokens_holds_a_stop_token_back():
    rig = Rig()
    fields = {"sampling": Sampling(logit_bias={2: 100}), "stop_token_ids": (2,)}
    assert rig.tokens(rig.run(prompt(5), 20, **fields)) == [2]
    attempt_id = rig.run(prompt(5), 20, min_tokens=6, **fields)
    assert rig.tokens(attempt_id).index(2) == 6
    assert rig.finish_reason(attempt_id) == "stop"


def test_padding_ids_are_never_drawn():
    rig = Rig(assets=builders.assets(num_tokens=3, vocab_size=64))
    assert max(rig.tokens(rig.run(prompt(5), 50))) == 2


def test_prompt_logprobs_are_the_same_cold_and_cached():
    rig = Rig()
    cold, cached = (rig.run(prompt(300), 0, num_prompt_logprobs=0) for _ in range(2))
    assert len(rig.outputs[cold][0].prompt_logprobs) == 299
    assert rig.outputs[cold][0].prompt_logprobs == rig.outputs[cached][0].prompt_logprobs


def test_right_guesses_save_steps_and_change_no_token():
    fields = {"sampling": Sampling(logit_bias={30: 1}, presence_penalty=1)}
    rig = Rig()
    assert rig.tokens(rig.run(prompt(10), 100, **fields)) == alone(prompt(10), 100, **fields)
    assert rig.num_steps < 30


@pytest.mark.parametrize(
    ("poison", "code"), [(RAISE, "computation_failed"), (NAN, "sampling_failed")]
)
def test_a_bad_sequence_fails_alone(poison, code):
    rig = Rig()
    before = rig.add(prompt(10), 20)
    rig.step()
    bad, beside = rig.add([21, poison]), rig.add(prompt(10, first=22), 20)
    rig.finish()
    assert {id_: problem.code for id_, problem in rig.failures.items()} == {bad: code}
    assert rig.tokens(before) == alone(prompt(10), 20)
    assert rig.tokens(beside) == alone(prompt(10, first=22), 20)


def test_a_suspect_runs_alone_until_its_first_token():
    rig = Rig(step_tokens=32, speculates=False)
    other = rig.add(prompt(5), 50)
    rig.step()
    suspect = rig.add(prompt(100, first=21), 5, is_suspect=True)
    while not rig.outputs[suspect]:
        rig.step()
    assert len(rig.tokens(other)) == 1
    rig.step()
    assert (len(rig.tokens(other)), len(rig.tokens(suspect))) == (2, 2)


def test_a_device_error_ends_the_engine():
    rig = Rig()

    def fail(_):
        raise DeviceError("poisoned")

    rig.runner.forward = fail
    with pytest.raises(DeviceError):
        rig.run(prompt(5))
