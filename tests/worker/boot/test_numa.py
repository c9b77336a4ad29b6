"""Binding, with the kernel's real calls on whatever CPUs and nodes are at hand."""

import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stanchion.settings import ServeSettings
from stanchion_shared.errors import StartupError
from stanchion_shared.process import affinity, machine
from stanchion_shared.process.topology import Core, NumaNode, Topology
from stanchion_worker import settings as settings_module
from stanchion_worker.boot import numa, worker_index
from stanchion_worker.settings import WorkerSettings
from tests.shared.process.described_hosts import describe_host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds")

CPUS = sorted(machine.usable_cpus())
NODE = min(machine.usable_memory_nodes(), default=0)
ABSENT_NODE, ABSENT_CPU = 700, 9000


def worker(**given):
    return WorkerSettings(**{"model": "m", "device": "cpu"} | given)


def node_of(number, cpu):
    return NumaNode(number, (Core(frozenset({cpu})),))


def memory_policy():
    return Path("/proc/thread-self/numa_maps").read_text().split()[1]


def on_new_thread(function):
    """A memory policy ends with its thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@pytest.fixture
def pretend(monkeypatch, tmp_path, caplog):
    def use(topology):
        for module in (numa, settings_module):
            monkeypatch.setattr(module, "topology_at_start", lambda: topology)

    caplog.set_level(logging.INFO)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr(worker_index, "_locked", [])
    yield use
    affinity.run_on(set(CPUS))
    for record in worker_index._locked:
        record.close()


@pytest.fixture
def policies():
    try:
        if affinity.has_memory_policy():
            pytest.skip("the tests run under a memory policy")
    except OSError as error:
        pytest.skip(f"memory policies are refused here: {error}")


def test_serve_refuses_a_worker_index():
    with pytest.raises(StartupError, match="--worker-index is for `stanchion worker`"):
        ServeSettings(model="any", workers=2, worker_index=1)


@pytest.mark.usefixtures("policies")
def test_a_worker_binds_its_old_and_new_threads_and_prefers_its_node(pretend, caplog):
    pretend(Topology((node_of(ABSENT_NODE, ABSENT_CPU), node_of(NODE, CPUS[-1]))))

    def start():
        numa.bind(worker(workers=2, worker_index=1), 0)
        return on_new_thread(lambda: (os.sched_getaffinity(0), memory_policy()))

    assert on_new_thread(start) == ({CPUS[-1]}, f"prefer:{NODE}")
    assert os.sched_getaffinity(threading.get_native_id()) == {CPUS[-1]}
    place = f"1 thread on 1 core of NUMA node {NODE}, with memory preferably on node {NODE}"
    assert caplog.messages == [f"Computing with {place}"]


@pytest.mark.usefixtures("policies")
@pytest.mark.parametrize(
    ("given", "policy"),
    [
        ({}, f"interleave:{NODE}"),  # the kernel drops the node that it does not have
        ({"numa_bind": False}, "default"),
        ({"device": "cuda"}, "default"),
        ({"device": "auto", "backend": "a-plug-in"}, "default"),
    ],
)
def test_only_a_cpu_worker_that_may_interleaves(pretend, given, policy):
    pretend(Topology((node_of(NODE, CPUS[0]), node_of(ABSENT_NODE, ABSENT_CPU))))
    assert on_new_thread(lambda: numa.bind(worker(**given), 0) or memory_policy()) == policy
    assert os.sched_getaffinity(0) == set(CPUS)


@pytest.mark.usefixtures("policies")
def test_the_policy_of_numactl_stays(pretend, caplog):
    pretend(Topology((node_of(NODE, CPUS[0]), node_of(ABSENT_NODE, ABSENT_CPU))))

    def start():
        affinity.prefer_memory_of([NODE])
        numa.bind(worker(), 0)
        return memory_policy()

    assert on_new_thread(start) == f"prefer:{NODE}"
    assert "started with stays" in caplog.text


@pytest.mark.parametrize(
    ("cpu", "remark"), [(ABSENT_CPU, "binding to a node was refused"), (CPUS[0], "memory policy")]
)
def test_a_refused_call_is_logged_and_stops_nothing(pretend, caplog, cpu, remark):
    pretend(Topology((node_of(ABSENT_NODE, cpu), node_of(NODE, ABSENT_CPU + 1))))
    on_new_thread(lambda: numa.bind(worker(workers=2, worker_index=0), 0))
    assert remark in caplog.text
    assert "preferably" not in caplog.text


def test_a_groups_ranks_are_neighbours_and_each_host_counts_its_own(pretend, tmp_path):
    pretend(describe_host(tmp_path, [16] * 4, hyperthreads=2))

    def nodes(settings):
        return [[x.number for x in settings.binding(rank).nodes] for rank in settings.local_ranks]

    assert nodes(worker(tensor_parallel_size=2, workers=2, worker_index=1)) == [[2], [3]]
    second_host = worker(tensor_parallel_size=4, nnodes=2, node_rank=1, master_addr="first")
    assert nodes(second_host) == [[0, 1], [2, 3]]
    assert second_host.runner_options(tmp_path).num_threads == 32
    assert nodes(worker(tensor_parallel_size=2, pipeline_parallel_size=2)) == [[0], [1], [2], [3]]
    assert nodes(worker(tensor_parallel_size=2, numa_bind=False)) == [[], []]
    assert worker(workers=2, threads=5).runner_options(tmp_path).num_threads == 5


def test_separate_workers_settle_their_indices_and_a_replacement_gets_the_same(pretend, tmp_path):
    pretend(describe_host(tmp_path, [4, 4]))

    def start():
        return numa.with_worker_index(worker(workers=3)).worker_index

    assert worker_index.claim_index(3, [[0, 1, 2, 3], [4, 5, 6, 7]], patience_s=0) is None
    assert [start(), start(), start()] == [1, 2, None]
    for index, record in enumerate(worker_index._locked.copy()):
        record.close()  # as the end of its process does
        assert start() == index


def test_workers_that_share_no_cache_do_not_all_take_the_first_node(pretend, caplog):
    assert worker_index.claim_index(2, patience_s=0) is None
    assert "--worker-index" in caplog.text


def test_a_cache_that_cannot_be_written_leaves_a_worker_unbound(pretend, tmp_path):
    (tmp_path / "assets").touch()
    assert worker_index.claim_index(2) is None


def test_an_index_beyond_the_workers_is_refused():
    with pytest.raises(StartupError, match=r"--worker-index must be less than --workers \(2\)"):
        worker(workers=2, worker_index=2)
