"""Graphs in a group of ranks: as threads on the stand-in, and as processes over NCCL."""

import os
import sys
import threading
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import torch

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends import accelerator
from stanchion_worker.backends.builtin import choose_cuda
from stanchion_worker.backends.cuda import graphs
from stanchion_worker.backends.cuda.backend import CudaBackend
from stanchion_worker.plan import Chunk, Draw, StepPlan
from stanchion_worker.ranks import collectives
from stanchion_worker.ranks.link import LOOPBACK
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.shard import Shard
from tests.architectures import write_model
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.stepping import load, logits_of, random_tokens
from tests.worker.models.families.tiny_experts import write_variant
from tests.worker.models.families.tiny_hybrids import write_hybrid
from tests.worker.ranks.threaded_group import ThreadedGroup

as_threads = pytest.mark.skipif(not scenarios.IS_INTERPRETED, reason="it runs on the stand-in")
slow = pytest.mark.slow
own = threading.local()  # the rank that a thread is loading
# In float32 no rounding tips a router or an indexer.
OPTIONS = {"dtype": "float32", "kv_cache_bytes": 2**22, "max_step_tokens": 2}
WRITERS = {
    "llama": partial(write_model, model_type="llama", num_hidden_layers=1),
    "deepseek": partial(write_variant, name="deepseek-v3.2", num_hidden_layers=2, index_topk=3),
    "windows": partial(write_model, model_type="gemma2", num_hidden_layers=2, sliding_window=3),
    # The first stage has only a state, and the second only attention.
    "hybrid": partial(write_hybrid, name="nemotron", hybrid_override_pattern="M-*-"),
}


@pytest.fixture
def make_group(gpu, monkeypatch):
    """A rank that is left waiting fails the test, where it would wait for a day."""
    monkeypatch.setattr(collectives, "_PATIENCE", timedelta(minutes=2))
    monkeypatch.setattr(accelerator, "find_faults", lambda *_: {})

    def load_rank(choose, folder, **options):
        own.rank = options["shard"].group_rank
        return scenarios.load_on(choose, gpu, folder, **options)

    return partial(ThreadedGroup, choose_cuda, load=load_rank)


@pytest.fixture
def replayed(monkeypatch):
    """For each rank's graphs, the rows of each step that they served."""
    replay, seen = graphs.DecodeGraphs.replay, defaultdict(list)

    def watched(self, plan, token_ids=None):
        assert token_ids is None  # nothing runs ahead
        seen[id(self)].append(len(plan.token_ids))
        return replay(self, plan)

    monkeypatch.setattr(graphs.DecodeGraphs, "replay", watched)
    return seen


def serve(group, folder, lengths):
    rig, prompts = scenarios.rig_for(group, step_tokens=group.runners[0]._max_step_tokens), {}
    for seed, count in enumerate(lengths):
        ids = random_tokens(1, seed)
        prompts[rig.add(ids, count, sampling=Sampling(seed, num_top_logprobs=0))] = ids
    rig.finish()
    scenarios.check_against_portable(rig, folder, prompts, 0.002)


@as_threads
@pytest.mark.parametrize(
    ("name", "num_ranks", "layout"),
    [
        ("llama", 2, {}),
        pytest.param("deepseek", 2, {"has_whole_experts": True}, marks=slow),
        pytest.param("windows", 4, {"num_stages": 2}, marks=slow),
        pytest.param("hybrid", 2, {"num_stages": 2}, marks=slow),
    ],
    ids=["tensors", "experts", "stages of two ranks", "unlike stages"],
)
def test_all_ranks_replay_the_same_steps(
    make_group, replayed, tmp_path, caplog, name, num_ranks, layout
):
    folder = WRITERS[name](tmp_path)
    caplog.clear()
    group = make_group(folder, num_ranks, **layout | OPTIONS | {"max_step_tokens": 4})
    assert not caplog.messages
    assert "by torch" not in group.traits.arithmetic
    replayed.clear()  # the profiling step's
    serve(group, folder, [5, 3, 4] if layout else [1, 2, 2])
    first, *others = replayed.values()
    assert 3 in first  # which is padded
    assert others == [first] * (num_ranks - 1)


def fail_a_capture(monkeypatch):
    def logit_rows(self, x):
        if getattr(own, "rank", None) == 1:
            x.sum().item()
        return x[self._logit_rows]

    monkeypatch.setattr(CudaBackend, "logit_rows", logit_rows)
    return "not permitted when stream is capturing"


def spoil_a_replay(monkeypatch):
    replay = torch.cpu.CUDAGraph.replay

    def spoilt(graph):
        replay(graph)
        if own.rank == 1:
            graph.calls[-1][-1].neg_()

    monkeypatch.setattr(torch.cpu.CUDAGraph, "replay", spoilt)
    return "the graph for 2 rows differs"


@as_threads
@pytest.mark.parametrize("fault", [fail_a_capture, pytest.param(spoil_a_replay, marks=slow)])
def test_no_rank_uses_graphs_if_those_of_one_fail(
    make_group, replayed, tmp_path, monkeypatch, caplog, fault
):
    folder, reason = WRITERS["llama"](tmp_path), fault(monkeypatch)
    group = make_group(folder, 2, **OPTIONS)
    assert sorted(reason in each for each in caplog.messages) == [False, True]
    assert "another rank's have failed" in caplog.text
    serve(group, folder, [2])
    assert not replayed


@as_threads
def test_no_rank_captures_if_ones_attention_is_portable(
    make_group, replayed, tmp_path, monkeypatch
):
    faults = [{}, {"attention": "it is wrong"}]
    monkeypatch.setattr(accelerator, "find_faults", lambda *_: faults[own.rank])
    folder = WRITERS["llama"](tmp_path)
    serve(make_group(folder, 2, **OPTIONS), folder, [2])
    assert not replayed


def decode_as_a_rank(rank, port, folder, num_stages, has_whole_experts, tokens, expected):
    """Every rank makes the same plans. Eager steps of the prompt come between graphs."""
    collectives._PATIENCE = timedelta(minutes=10)
    device, replay, sizes = torch.device("cuda", rank), graphs.DecodeGraphs.replay, []
    torch.cuda.set_device(device)
    store = collectives.reach_store(LOOPBACK, port)
    shard = collectives.join(store, rank, 2, LOOPBACK, device, num_stages)
    options = OPTIONS | {"shard": replace(shard, has_whole_experts=has_whole_experts)}
    runner = scenarios.load_on(choose_cuda, device, folder, **options | {"max_step_tokens": 32})

    def watched(self, plan):
        sizes.append(len(plan.token_ids))
        return replay(self, plan)

    graphs.DecodeGraphs.replay, start = watched, 0
    for count in (20, 1, 3, 12, 1):
        chunk = Chunk(start, count, [2, 0, 1])
        runner.forward(StepPlan(tokens[start : start + count], [chunk], [], list(range(count))))
        wanted, start = expected[start : start + count], start + count
        if rank == 0:
            torch.testing.assert_close(runner.logits.cpu(), wanted, atol=0.002, rtol=0)
            (sample,) = runner.sample([Draw(0, Sampling(temperature=0))])
            assert sample.token_id == wanted[0].argmax()
    assert sizes == [1, 3, 1]
    shard.least(0)  # so that neither leaves while the other still exchanges
    os._exit(0)  # as a rank does: NCCL's teardown waits for ever while graphs hold its calls


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize(
    "layout", [(1, False), (1, True), (2, False)], ids=["tensors", "experts", "stages"]
)
def test_two_gpus_replay_their_exchanges(gpu, tmp_path, layout):
    folder, tokens = WRITERS["deepseek"](tmp_path), random_tokens(37)
    expected = logits_of(load("portable", folder, kv_cache_bytes=2**22), tokens)
    store = collectives.host_store(LOOPBACK)
    arguments = store.port, folder, *layout, tokens, expected
    torch.multiprocessing.spawn(decode_as_a_rank, arguments, nprocs=2)


def test_a_rank_without_triton_refuses_to_start(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "stanchion_worker.backends.cuda.backend", None)
    options = RunnerOptions(folder=tmp_path, shard=Shard(0, 2, collectives=object()))
    with pytest.raises(StartupError, match="give every host --backend portable"):
        choose_cuda(options, torch.device("cpu"))
