"""The CPUs that this process may use, by NUMA node and by core, as Linux describes them."""

from collections.abc import Set
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from stanchion_shared.process import machine


@dataclass(frozen=True)
class Core:
    cpus: frozenset[int]  # its usable hyperthreads
    capacity: int = 1024  # Linux's measure of speed, which the fastest core has 1024 of


@dataclass(frozen=True)
class NumaNode:
    number: int
    cores: tuple[Core, ...]
    has_memory: bool = True  # that this process may use

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for core in self.cores for cpu in core.cpus)


@dataclass(frozen=True)
class Topology:
    nodes: tuple[NumaNode, ...]  # only those with a usable CPU
    quota: int | None = None  # how many CPUs may be busy at once


@cache
def topology_at_start() -> Topology:
    """Read once, since the process sees less of the machine after it is bound."""
    return read_topology(machine.usable_cpus())


def read_topology(usable: Set[int], root: Path = Path("/")) -> Topology:
    """Where nothing is described, each CPU is a core, and all are in one node."""
    system = root / "sys/devices/system"
    members: dict[int, frozenset[int]] = {}
    left = frozenset(usable)
    for number in sorted(machine.read_list(system / "node/online")):
        if cpus := left & machine.read_list(system / f"node/node{number}/cpulist"):
            members[number] = cpus
            left -= cpus
    if left:
        members = {0: frozenset(usable)}
    with_memory = machine.usable_memory_nodes(root)
    nodes = [
        NumaNode(number, _cores(cpus, system / "cpu"), number in with_memory)
        for number, cpus in members.items()
    ]
    return Topology(tuple(nodes), machine.cpu_quota(root))


def _cores(cpus: frozenset[int], folder: Path) -> tuple[Core, ...]:
    cores = []
    while cpus:
        first = min(cpus)
        siblings = machine.read_list(folder / f"cpu{first}/topology/thread_siblings_list")
        capacity = machine.read_numbers(folder / f"cpu{first}/cpu_capacity")
        cores.append(Core(cpus & (siblings | {first}), *capacity[:1]))
        cpus -= cores[-1].cpus
    return tuple(cores)
