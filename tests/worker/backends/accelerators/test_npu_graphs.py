"""Decoding in torch-npu's graphs, alone and in groups."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.builtin import choose_npu
from stanchion_worker.plan import Chunk, StepPlan, Window
from stanchion_worker.ranks import collectives
from stanchion_worker.runner import DeviceError
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.accelerators.adapter_steps import AdaptedPair, mix_adapters
from tests.worker.backends.accelerators.npu_attention_models import heads, latents, load_pair
from tests.worker.backends.accelerators.npu_parts import relative_error, write_deepseek
from tests.worker.backends.hand_cache import Pool, Sequence
from tests.worker.backends.stepping import logits_of, random_tokens
from tests.worker.ranks.threaded_group import ThreadedGroup

TOKENS = random_tokens(270)
GRAPHS = {"enforce_eager": False, "max_step_tokens": 16}


@pytest.mark.parametrize(
    ("layers", "traits"),
    [
        ([heads(window=Window(70)), heads(), heads(window=Window(128, True))], ("shared",)),
        ([heads(window=Window(70)), heads()], ("sinks",)),
        ([latents(3)] * 2, ()),
    ],
    ids=["windows", "sinks", "latents"],
)
def test_padded_steps_with_drafts_cross_pages_and_windows(npu, replayed, caplog, layers, traits):
    runner, reference = load_pair(npu, layers, traits=traits, **GRAPHS)
    assert not caplog.messages
    expected, pool = logits_of(reference, TOKENS, chunk_size=16), Pool(runner)
    sequences = [Sequence(pool) for _ in range(3)]
    for sequence, length in zip(sequences, (250, 124, 1), strict=True):
        while ids := TOKENS[sequence.length : length][:16]:
            pool.step(ids, [sequence.chunk(len(ids))], [])
    replayed.clear()
    for counts in [(1, 1, 1), (1, 4, 1), (8,), (1, 1), (1,), (3, 3, 3)]:
        pairs = list(zip(sequences, counts, strict=False))
        positions = [p for x, count in pairs for p in range(x.length, x.length + count)]
        chunks = [x.chunk(count) for x, count in pairs]
        logits = pool.step([TOKENS[p] for p in positions], chunks, range(len(positions)))
        assert relative_error(logits, expected[positions]) < 0.03
    assert replayed == [3, 6, 8, 2, 1, 9]


@pytest.mark.parametrize("layers", [[heads(16, 1, 1)], [latents(1)]], ids=["heads", "latents"])
def test_the_largest_graph_is_padded_within_the_pool(npu, replayed, caplog, layers):
    pool = {"kv_cache_bytes": 260 * 128 * 2 * layers[0].cached_values_per_token}
    runner, _ = load_pair(npu, layers, **GRAPHS | pool | {"max_step_tokens": 256})
    assert not caplog.messages
    rows = list(range(193))
    runner.forward(StepPlan(rows, [Chunk(0, 1, [row]) for row in rows], [], rows))
    assert replayed[-1] == 193
    assert runner.logits.isfinite().all()


def test_a_context_beyond_the_documented_limit_is_eager(npu, replayed, monkeypatch):
    monkeypatch.setattr("stanchion_worker.backends.npu.graphs.MAX_LONE_CONTEXT", 2)
    runner, _ = load_pair(npu, [heads()], **GRAPHS)
    replayed.clear()
    logits_of(runner, TOKENS[:4], chunk_size=1)
    assert replayed == [1, 1]


def test_a_step_that_lists_more_pages_than_the_pool_has_is_eager(npu, replayed):
    runners = load_pair(npu, [heads()], kv_cache_bytes=3 * 128 * 2 * 2 * 64 * 2, **GRAPHS)
    for runner in runners:
        logits_of(runner, TOKENS[:140], chunk_size=14)
    for count in (2, 3):
        replayed.clear()
        logits = (logits_of(runner, TOKENS[: 140 + count], start=140) for runner in runners)
        assert relative_error(*logits) < 0.03
        assert replayed == ([2] if count == 2 else [])


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ([heads()], {"enforce_eager": True}),
        ([heads()], {"traits": ("state",)}),
        ([heads(), heads(score_cap=5.0)], {}),
    ],
    ids=["--enforce-eager", "a state", "portable attention"],
)
def test_there_are_none_with(npu, replayed, caplog, layers, options):
    runner, _ = load_pair(npu, layers, **GRAPHS | options)
    logits_of(runner, TOKENS[:3], chunk_size=1)
    assert not replayed
    assert not caplog.messages


def test_each_row_of_a_graph_gets_what_its_adapters_slot_now_holds(npu, replayed, tmp_path):
    mix_adapters(AdaptedPair(choose_npu, npu, tmp_path))
    assert replayed[-3:] == [3] * 3


def keep_the_captured_lengths(graph, given):
    graph._meet("update")


def refuse_updates(graph, given):
    raise RuntimeError("error 207008")


@scenarios.on_the_npu_stand_in
@pytest.mark.parametrize(
    ("update", "reason"), [(keep_the_captured_lengths, "differs"), (refuse_updates, "207008")]
)
def test_graphs_that_fail_are_given_up_once(npu, replayed, monkeypatch, caplog, update, reason):
    monkeypatch.setattr("torch_npu.npu.NPUGraph.update", update)
    runner, reference = load_pair(npu, [heads()], **GRAPHS)
    assert [reason in message for message in caplog.messages] == [True]
    logits = (logits_of(each, TOKENS[:3], chunk_size=1) for each in (runner, reference))
    assert relative_error(*logits) < 0.03
    assert not replayed


@scenarios.on_the_npu_stand_in
def test_a_capture_that_cannot_be_ended_stops_the_start(npu, monkeypatch):
    @contextmanager
    def graph(*_, **__):
        yield
        raise RuntimeError("error 207008")

    monkeypatch.setattr("torch_npu.npu.graph", graph)
    with pytest.raises(StartupError, match=r"207008.*give --enforce-eager"):
        load_pair(npu, [heads()], **GRAPHS)


@scenarios.on_the_npu_stand_in
def test_nothing_waits_for_a_replay_whose_update_failed(npu, monkeypatch):
    runner, _ = load_pair(npu, [heads()], **GRAPHS)
    waits = []
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: waits.append(True))
    monkeypatch.setattr("torch_npu.npu.NPUGraph.update", refuse_updates)
    with pytest.raises(DeviceError, match="207008"):
        logits_of(runner, TOKENS[:1])
    assert len(waits) == 1  # before the replay


def serve(runner, folder):
    rig, prompts = scenarios.rig_for(runner, step_tokens=8, speculates=False), {}
    for seed, count in enumerate([5, 3, 4]):
        ids = random_tokens(2, seed)
        prompts[rig.add(ids, count, sampling=Sampling(seed, num_top_logprobs=0))] = ids
    rig.finish()
    scenarios.check_against_portable(rig, folder, prompts, 0.03)


OPTIONS = {"dtype": "float16", "kv_cache_bytes": 2**23, "max_step_tokens": 8}


def test_latents_and_experts_decode_in_graphs(npu, replayed, tmp_path, caplog):
    folder = write_deepseek(tmp_path)
    runner = scenarios.load_on(choose_npu, npu, folder, **OPTIONS)
    assert not caplog.messages
    assert "by torch" not in runner.traits.arithmetic
    replayed.clear()
    serve(runner, folder)
    assert replayed == [3, 3, 2, 1]


@scenarios.on_the_npu_stand_in
@pytest.mark.parametrize(
    ("num_ranks", "layout"),
    [(2, {"has_whole_experts": True}), pytest.param(4, {"num_stages": 2}, marks=pytest.mark.slow)],
    ids=["experts", "stages of two ranks"],
)
def test_all_ranks_replay_their_exchanges(npu, replayed, tmp_path, monkeypatch, num_ranks, layout):
    monkeypatch.setattr(collectives, "_PATIENCE", timedelta(minutes=2))
    folder = write_deepseek(tmp_path)

    def load(choose, folder, **options):
        return scenarios.load_on(choose, npu, folder, **options)

    group = ThreadedGroup(choose_npu, folder, num_ranks, load=load, **layout | OPTIONS)
    replayed.clear()
    serve(group, folder)
    assert replayed == [rows for rows in (3, 3, 2, 1) for _ in range(num_ranks)]


def decode_as_a_rank(rank, port, folder, num_stages, has_whole_experts):
    """Every rank makes the same plans. Eager steps of the prompt come between graphs."""
    from dataclasses import replace

    import torch_npu

    from stanchion_worker.ranks.link import LOOPBACK
    from tests.worker.backends.stepping import load

    torch_npu.npu.set_device(device := torch.device("npu", rank))
    store = collectives.reach_store(LOOPBACK, port)
    shard = collectives.join(store, rank, 2, LOOPBACK, device, num_stages)
    options = OPTIONS | {"shard": replace(shard, has_whole_experts=has_whole_experts)}
    runner = scenarios.load_on(choose_npu, device, folder, **options | {"max_step_tokens": 32})
    assert runner._backend._captures_graphs
    expected, start = logits_of(load("portable", folder, kv_cache_bytes=2**23), TOKENS[:37]), 0
    for count in (20, 1, 3, 12, 1):
        rows = slice(start, start := start + count)
        runner.forward(StepPlan(TOKENS[rows], [Chunk(rows.start, count, [1])], [], [*range(count)]))
        assert rank or relative_error(runner.logits, expected[rows]) < 0.03


@pytest.mark.parametrize(
    "layout", [(1, False), (1, True), (2, False)], ids=["tensors", "experts", "stages"]
)
def test_two_cards_replay_their_exchanges(npu, tmp_path, layout):
    if npu.type != "npu" or torch.npu.device_count() < 2:
        pytest.skip("it needs two cards")
    store = collectives.host_store("127.0.0.1")
    arguments = store.port, write_deepseek(tmp_path), *layout
    torch.multiprocessing.spawn(decode_as_a_rank, arguments, nprocs=2)
