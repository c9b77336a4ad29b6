"""From a machine's description to each process's threads, nodes and memory."""

from collections import Counter
from functools import partial

import pytest

from stanchion_shared.process.binding import Binding, choose_binding, describe
from stanchion_shared.process.topology import Core, NumaNode, Topology, read_topology
from tests.shared.process.described_hosts import describe_host, write_files

ANYWHERE = UNSET = ()


@pytest.fixture
def host(tmp_path):
    return partial(describe_host, tmp_path)


@pytest.fixture(scope="module")
def two_sockets(tmp_path_factory):
    return describe_host(tmp_path_factory.mktemp("x86"), [16, 16], hyperthreads=2)


def summary(binding):
    return binding.num_threads, tuple(node.number for node in binding.nodes), binding.memory_nodes


def places(topology, num_processes, num_threads=None):
    return [
        summary(choose_binding(topology, num_processes, index, num_threads))
        for index in range(num_processes)
    ]


def test_a_lone_worker_takes_every_core_once_and_interleaves_its_memory(two_sockets):
    assert places(two_sockets, 1) == [(32, ANYWHERE, (0, 1))]


def test_workers_are_bound_to_their_nodes_with_all_hyperthreads(two_sockets):
    assert places(two_sockets, 2) == [(16, (0,), (0,)), (16, (1,), (1,))]
    assert places(two_sockets, 4) == [(8, (0,), (0,))] * 2 + [(8, (1,), (1,))] * 2
    assert choose_binding(two_sockets, 2, 1).cpus == {*range(16, 32), *range(48, 64)}


def test_an_odd_worker_lies_across_the_nodes(two_sockets):
    assert places(two_sockets, 3) == [(10, (0,), (0,)), (10, ANYWHERE, (0, 1)), (10, (1,), (1,))]


def test_192_arm_cores(host):
    assert places(host([96, 96]), 1) == [(192, ANYWHERE, (0, 1))]
    assert places(host([96, 96]), 2) == [(96, (0,), (0,)), (96, (1,), (1,))]
    quarters = host([48] * 4)
    assert places(quarters, 1) == [(192, ANYWHERE, (0, 1, 2, 3))]
    assert places(quarters, 2) == [(96, pair, pair) for pair in ((0, 1), (2, 3))]
    assert places(quarters, 3) == [(64, pair, pair) for pair in ((0, 1), (1, 2), (2, 3))]
    assert places(quarters, 8) == [(24, (index // 2,), (index // 2,)) for index in range(8)]


def test_a_given_number_of_threads_wins(two_sockets):
    assert places(two_sockets, 1, num_threads=64) == [(64, ANYWHERE, (0, 1))]
    assert places(two_sockets, 1, num_threads=4) == [(4, ANYWHERE, UNSET)]
    assert places(two_sockets, 2, num_threads=32) == [(32, (0,), (0,)), (32, (1,), (1,))]
    assert places(two_sockets, 2, num_threads=40) == [(40, ANYWHERE, (0, 1))] * 2


def test_a_worker_that_does_not_know_its_index_is_not_bound(two_sockets):
    assert summary(choose_binding(two_sockets, 2, None)) == (16, ANYWHERE, (0, 1))


def test_pods_with_a_quota_do_not_pile_on_one_node(host):
    pod = host([16, 16], hyperthreads=2, quota=8.5)
    assert places(pod, 1) == [(8, ANYWHERE, UNSET)]
    assert places(pod, 2) == [(4, (0,), (0,)), (4, (1,), (1,))]


def test_a_quota_above_the_cores_brings_no_hyperthreads_back(host):
    assert places(host([16, 16], hyperthreads=2, quota=48), 1) == [(32, ANYWHERE, (0, 1))]


def test_a_cpuset_within_one_node_needs_no_binding(host):
    pod = host([16, 16], hyperthreads=2, usable=[*range(20, 26), *range(52, 58)])
    assert [node.number for node in pod.nodes] == [1]
    assert places(pod, 2) == [(3, ANYWHERE, UNSET)] * 2


def test_a_cpuset_of_one_hyperthread_a_core_is_used_whole(host):
    assert places(host([16], hyperthreads=2, usable=range(8, 24)), 1) == [(16, ANYWHERE, UNSET)]


def test_nodes_get_workers_by_their_part_of_a_cpuset(host):
    assert places(host([16, 16], usable=range(4, 20)), 4) == [
        *[(4, (0,), (0,))] * 3,
        (4, (1,), (1,)),
    ]


def test_a_sliver_of_another_node_is_left_out(host):
    assert places(host([17, 15]), 2) == [(16, (0,), (0,)), (15, (1,), (1,))]


def test_a_node_without_cpus_gets_no_memory(host):
    assert places(host([8, 0, 8, 0]), 1) == [(16, ANYWHERE, (0, 2))]
    assert places(host([8, 0, 8, 0]), 2) == [(8, (0,), (0,)), (8, (2,), (2,))]


@pytest.mark.parametrize("lack", [{"has_memory": "0,2"}, {"mems_allowed": "0,2"}])
def test_a_node_without_memory_is_not_asked_for_any(host, lack):
    assert places(host([8] * 4, **lack), 1) == [(32, ANYWHERE, (0, 2))]
    assert places(host([8] * 4, **lack), 4)[:2] == [(8, (0,), (0,)), (8, (1,), UNSET)]


def test_hyperthreads_are_used_on_a_small_machine(host):
    counts = [choose_binding(host([n], hyperthreads=2)).num_threads for n in (1, 2, 3, 8)]
    assert counts == [2, 4, 3, 8]


def test_more_workers_than_cores_still_get_a_thread_each(two_sockets):
    assert Counter(places(two_sockets, 100)) == {(1, (0,), (0,)): 50, (1, (1,), (1,)): 50}


@pytest.mark.parametrize(("capacity", "num_threads"), [(400, 6), (700, 14)])
def test_efficiency_cores_count_unless_they_are_far_slower(host, capacity, num_threads):
    topology = host([14], capacities=[capacity] * 8 + [1024] * 6)
    assert places(topology, 1) == [(num_threads, ANYWHERE, UNSET)]


def test_without_sysfs_every_cpu_is_a_core(tmp_path):
    assert choose_binding(read_topology(set(range(12)), tmp_path), 2, 1) == Binding(6)


def test_nodes_that_leave_out_a_cpu_are_not_believed(tmp_path):
    files = {"online": "0-1", "node0/cpulist": "0-3", "node1/cpulist": "garbled"}
    write_files(tmp_path / "sys/devices/system/node", files)
    assert places(read_topology(set(range(8)), tmp_path), 2) == [(4, ANYWHERE, UNSET)] * 2


@pytest.mark.parametrize("sizes", [(16, 16), (48,) * 4, (12, 4), (7, 9, 5), (1, 30), (6,) * 8])
def test_any_number_of_processes_uses_most_cores_and_no_more_than_there_are(sizes):
    cpus = iter(range(sum(sizes)))
    nodes = [
        NumaNode(number, tuple(Core(frozenset({next(cpus)})) for _ in range(size)))
        for number, size in enumerate(sizes)
    ]
    for count in {*range(1, min(sum(sizes), 20)), sum(sizes) // 2 + 1, sum(sizes)}:
        bindings = [choose_binding(Topology(tuple(nodes)), count, i) for i in range(count)]
        assert all(1 <= x.num_threads <= (len(x.cpus) or sum(sizes)) for x in bindings)
        assert sum(sizes) / 2 < sum(x.num_threads for x in bindings) <= sum(sizes)


def test_the_choice_is_put_into_words(host, two_sockets):
    assert describe(choose_binding(two_sockets), two_sockets) == (
        "32 threads on 32 cores (64 hyperthreads) of 2 NUMA nodes, "
        "with memory interleaved over nodes 0, 1"
    )
    pod = host([8, 8], quota=2)
    assert describe(choose_binding(pod, 2, 1), pod) == (
        "1 thread on 8 cores of NUMA node 1, within a quota of 2 CPUs, "
        "with memory preferably on node 1"
    )
