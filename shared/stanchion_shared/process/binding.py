"""Decides how many threads each of a host's model processes gets, and on which NUMA nodes.

The cores are laid end to end, node by node, and cut into equal shares. A process is bound to the
nodes that its share lies in, and never to single cores. So every node gets work in proportion to
its size, and containers that know nothing of each other still spread over the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from stanchion_shared.process.topology import NumaNode, Topology

# So few threads cannot use up the memory's bandwidth, and a core's second one hides some waiting.
_MAX_CPUS_WITH_HYPERTHREADS = 4


@dataclass(frozen=True)
class Binding:
    num_threads: int
    nodes: tuple[NumaNode, ...] = ()  # where it runs; with none, wherever it may
    memory_nodes: tuple[int, ...] = ()  # one is preferred, and several are interleaved

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for node in self.nodes for cpu in node.cpus)


def choose_binding(
    topology: Topology,
    num_processes: int = 1,
    index: int | None = 0,
    num_threads: int | None = None,
) -> Binding:
    """`index` says which of the processes this is. One that does not know is bound to no node."""
    sizes = _useful_threads(topology, num_processes)
    total = sum(sizes.values())
    own = sizes if index is None else _share(sizes, num_processes, index)
    if num_threads is None:
        usable = min(total, topology.quota or total)
        num_threads = max(1, min(usable // num_processes, sum(own.values())))
    elif num_threads > sum(len(node.cpus) for node in own):
        own = sizes
    if len(topology.nodes) == 1:
        return Binding(num_threads)
    # Threads that fit in one node are left to the kernel, which gathers them and their pages.
    is_spread = num_threads * num_processes > max(sizes.values())
    with_memory = tuple(node.number for node in own if node.has_memory)
    return Binding(
        num_threads,
        nodes=tuple(own) if len(own) < len(topology.nodes) else (),
        memory_nodes=with_memory if len(own) == 1 or is_spread else (),
    )


def describe(binding: Binding, topology: Topology) -> str:
    cores = [core for node in binding.nodes or topology.nodes for core in node.cores]
    num_cpus = sum(len(core.cpus) for core in cores)
    text = f"{_counted(binding.num_threads, 'thread')} on {_counted(len(cores), 'core')}"
    if num_cpus > len(cores):
        text += f" ({num_cpus} hyperthreads)"
    if binding.nodes:
        text += f" of NUMA {_named([node.number for node in binding.nodes])}"
    elif len(topology.nodes) > 1:
        text += f" of {len(topology.nodes)} NUMA nodes"
    if topology.quota:
        text += f", within a quota of {_counted(topology.quota, 'CPU')}"
    if numbers := binding.memory_nodes:
        how = "interleaved over" if len(numbers) > 1 else "preferably on"
        text += f", with memory {how} {_named(numbers)}"
    return text


def _useful_threads(topology: Topology, num_processes: int) -> dict[NumaNode, int]:
    """One for each core, but for those so slow that every loop would wait for their last task."""
    fastest = max(core.capacity for node in topology.nodes for core in node.cores)
    fast = {
        node: [core for core in node.cores if 2 * core.capacity >= fastest]
        for node in topology.nodes
    }
    by_core = {node: len(cores) for node, cores in fast.items()}
    by_cpu = {node: sum(len(core.cpus) for core in cores) for node, cores in fast.items()}
    is_small = sum(by_cpu.values()) <= _MAX_CPUS_WITH_HYPERTHREADS
    return by_cpu if is_small or num_processes > sum(by_core.values()) else by_core


def _share(sizes: dict[NumaNode, int], num_processes: int, index: int) -> dict[NumaNode, int]:
    """Leaves out a node that it barely touches, which interleaving would give a full share."""
    total = sum(sizes.values())
    begin, end = index * total, (index + 1) * total  # in cores times processes, to stay whole
    overlaps, node_end = {}, 0
    for node, size in sizes.items():
        node_begin, node_end = node_end, node_end + size * num_processes
        overlaps[node] = min(end, node_end) - max(begin, node_begin)
    largest = max(overlaps.values())
    return {node: sizes[node] for node, overlap in overlaps.items() if 4 * overlap > largest}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _named(numbers: Sequence[int]) -> str:
    return f"node{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
