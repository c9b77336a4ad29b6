"""The whole engine on the cuda backend: eager steps, graphs, and running ahead."""

import pytest
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.builtin import choose_cuda
from stanchion_worker.backends.cuda import run_ahead
from stanchion_worker.backends.cuda.attention import TritonAttention
from stanchion_worker.backends.cuda.kernels import attention, rowwise
from stanchion_worker.plan import BlockCopy, Chunk, Draw, StepPlan
from tests.checkpoints import write_llama
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.stepping import random_tokens
from tests.worker.weights.random_scheme import with_random_codes

NUM_LAYERS, STEP_TOKENS = (1, 12) if scenarios.IS_INTERPRETED else (3, 512)
TOLERANCE = 0.02


def write_model(folder, num_layers):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64}
    return write_llama(folder, dtype=torch.float16, num_hidden_layers=num_layers, **shape)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("cuda"), NUM_LAYERS)


@pytest.fixture(scope="module")
def load(gpu, folder):
    def load(folder=folder, **options):
        sizes = {"kv_cache_bytes": 160 * NUM_LAYERS * 2 * 32 * 2, "max_step_tokens": STEP_TOKENS}
        return scenarios.load_on(choose_cuda, gpu, folder, **sizes | options)

    return load


@pytest.fixture(scope="module")
def runner(load):
    runner = load()
    assert "by torch" not in runner.traits.arithmetic
    return runner


def test_every_turn_of_a_chat_hits_the_cache(runner, folder):
    rig = scenarios.rig_for(runner, step_tokens=STEP_TOKENS)
    scenarios.check_against_portable(rig, folder, scenarios.chat_for_six_turns(rig), TOLERANCE)


@pytest.mark.slow
def test_enforce_eager_replays_nothing_and_blocks_of_128_hit_to_the_token(load, tmp_path, replays):
    folder = write_model(tmp_path, num_layers=2)
    runner = load(
        folder, enforce_eager=True, block_size=128, max_step_tokens=32, kv_cache_bytes=2**17
    )
    rig = scenarios.rig_for(runner, step_tokens=32)
    scenarios.check_against_portable(rig, folder, scenarios.chat_for_six_turns(rig, 2), TOLERANCE)
    assert "by torch" not in runner.traits.arithmetic
    assert not replays


def test_bulk_answers_in_a_starved_pool(runner, folder):
    rig = scenarios.rig_for(runner, step_tokens=STEP_TOKENS)
    asked = scenarios.ask_yes_or_no(rig, scenarios.bulk_prompts(6, 40), 3)
    assert any(map(rig.cached, asked))
    assert rig.pool.num_blocks < sum(len(prompt_ids) for prompt_ids in asked.values()) // 16
    scenarios.check_against_portable(rig, folder, asked, TOLERANCE)


def test_steady_decoding_runs_ahead_across_blocks_and_departures(runner, folder, replays):
    rig = scenarios.rig_for(runner, step_tokens=STEP_TOKENS, speculates=False)
    prompts = {}
    for seed, count in enumerate([6, 16, 9]):
        prompt_ids = random_tokens(4, seed)
        prompts[rig.add(prompt_ids, count, sampling=Sampling(seed, num_top_logprobs=0))] = (
            prompt_ids
        )
    rig.finish()
    scenarios.check_against_portable(rig, folder, prompts, TOLERANCE)
    assert replays == [False] * 3 + [True] * 13  # and the last of these was for nothing


@pytest.mark.slow
def test_quantised_weights_decode_in_graphs(load, tmp_path, monkeypatch, caplog, replays):
    if scenarios.IS_INTERPRETED:  # where trying every type of code takes minutes
        monkeypatch.setattr("stanchion_worker.backends.accelerator.find_faults", lambda *_: {})
    folder = with_random_codes(write_model(tmp_path, NUM_LAYERS), monkeypatch)
    rig = scenarios.rig_for(load(folder, max_step_tokens=2), step_tokens=2, speculates=False)
    attempt_id = rig.run([5, 6, 7], 6, sampling=Sampling(num_top_logprobs=0))
    assert not caplog.messages
    assert any(replays)
    scenarios.check_against_portable(rig, folder, {attempt_id: [5, 6, 7]}, TOLERANCE)


@pytest.mark.parametrize("surprise", ["token", "position", "table", "copy"])
def test_a_step_that_was_not_foreseen_is_computed(runner, replays, monkeypatch, surprise):
    monkeypatch.setattr(run_ahead, "_MIN_STREAK", 0)
    runner.forward(StepPlan(list(range(8)), [Chunk(0, 4, [0]), Chunk(0, 4, [1])], [], []))
    runner.forward(StepPlan([9], [Chunk(3, 1, [0])], [], [0]))
    drawn = runner.sample([Draw(0, Sampling())])[0].token_id
    plan = StepPlan(
        [drawn ^ (surprise == "token")],
        [Chunk(4 - (surprise == "position"), 1, [int(surprise == "table")])],
        [BlockCopy(1, 0, 4)] if surprise == "copy" else [],
        [0],
    )
    runner.forward(plan)
    assert replays == [False, True, False]


def test_a_graph_that_ignores_its_step_is_not_used(load, folder, monkeypatch, caplog, replays):
    begin = TritonAttention.begin

    def begin_with_stale_tiles(self, inputs):
        stale.append(inputs.narrow_tiles.clone() if len(stale) != 2 else stale[-1])
        begin(self, inputs._replace(narrow_tiles=stale[-1]))

    stale = []
    monkeypatch.setattr("stanchion_worker.backends.accelerator.find_faults", lambda *_: {})
    monkeypatch.setattr(TritonAttention, "begin", begin_with_stale_tiles)
    rig = scenarios.rig_for(load(max_step_tokens=2), step_tokens=2)
    (warning,) = caplog.messages
    assert "Graphs cannot be used (the graph for 2 rows differs" in warning
    attempt_id = rig.run([5, 6], 2, sampling=Sampling(num_top_logprobs=0))
    scenarios.check_against_portable(rig, folder, {attempt_id: [5, 6]}, TOLERANCE)
    assert not replays


def test_kernels_that_cannot_be_launched_fall_back(load, folder, monkeypatch, caplog):
    broken = {rowwise: ["rms_norm", "activate"], attention: ["attend"]}
    for module, names in broken.items():
        for name in names:
            monkeypatch.setattr(module, name, None)
    rig = scenarios.rig_for(load(), step_tokens=STEP_TOKENS)
    assert len(caplog.messages) == 3
    scenarios.check_against_portable(rig, folder, scenarios.chat_for_six_turns(rig), TOLERANCE)
