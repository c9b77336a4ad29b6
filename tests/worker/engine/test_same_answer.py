"""On the cpu backend, nothing that the engine does changes a bit of the answer."""

import pytest

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.builtin import load_runner
from stanchion_worker.checkpoint import model_files
from stanchion_worker.checkpoint.assets import read_assets
from stanchion_worker.runner import RunnerOptions
from tests.harness.servers import MODEL
from tests.worker.rig import Rig

PROMPT = [1000 + (index * 37) % 13 for index in range(75)]  # repetitive, so that drafts are made
SAMPLING = Sampling(
    seed=11, temperature=0.9, top_p=0.9, repetition_penalty=1.02, num_top_logprobs=5
)
NUM_TOKENS = 40


@pytest.fixture(scope="module")
def make_rig():
    folder = model_files.locate(MODEL, None)
    runner = load_runner(
        "cpu", RunnerOptions(folder=folder, kv_cache_bytes=23040 * 16 * 20, num_threads=2)
    )
    assets = read_assets(folder, runner.traits.vocab_size, None)
    return lambda **options: Rig(runner=runner, assets=assets, **options)


@pytest.fixture(scope="module")
def alone(make_rig):
    rig = make_rig(caches=False, speculates=False)
    return answer(rig, rig.run(PROMPT, NUM_TOKENS, sampling=SAMPLING))


def answer(rig, attempt_id):
    return list(zip(rig.tokens(attempt_id), rig.logprobs(attempt_id), strict=True))


def test_batched(make_rig, alone):
    rig = make_rig(speculates=False)
    for length in (1, 9, 17):
        rig.add(range(500, 500 + length), 20)
    assert answer(rig, rig.run(PROMPT, NUM_TOKENS, sampling=SAMPLING)) == alone


@pytest.mark.parametrize("num_cached", [7, 32, 74])
def test_cached(make_rig, alone, num_cached):
    rig = make_rig(speculates=False)
    rig.run([*PROMPT[:num_cached], 99], 1)
    attempt_id = rig.run(PROMPT, NUM_TOKENS, sampling=SAMPLING)
    assert (rig.cached(attempt_id), answer(rig, attempt_id)) == (num_cached, alone)


@pytest.mark.parametrize("step_tokens", [3, 29])
def test_chunked(make_rig, alone, step_tokens):
    rig = make_rig(step_tokens=step_tokens, speculates=False)
    assert answer(rig, rig.run(PROMPT, NUM_TOKENS, sampling=SAMPLING)) == alone


def test_preempted(make_rig, alone):
    rig = make_rig(speculates=False)
    rig.add(range(500, 690), 60)
    rig.step()
    assert answer(rig, rig.run(PROMPT, NUM_TOKENS, sampling=SAMPLING)) == alone
    assert rig.report.num_preemptions > 0


def test_speculated(make_rig, alone):
    rig = make_rig()
    assert answer(rig, rig.run(PROMPT, NUM_TOKENS, sampling=SAMPLING)) == alone
    assert rig.num_steps < NUM_TOKENS


def test_resumed(make_rig, alone):
    rig, delivered = make_rig(), [token_id for token_id, _ in alone[:15]]
    assert (
        answer(rig, rig.run(PROMPT, NUM_TOKENS, sampling=SAMPLING, output_ids=delivered))
        == alone[15:]
    )
