"""The files in which Linux would describe machines that are not at hand."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from stanchion_shared.process.topology import Topology, read_topology


def write_files(root: Path, files: Mapping[str, object]) -> None:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def describe_host(
    root: Path,
    cores_by_node: Sequence[int],
    *,
    hyperthreads: int = 1,
    capacities: Sequence[int] = (),
    has_memory: str | None = None,
    mems_allowed: str = "0-63",
    quota: float | None = None,
    usable: Sequence[int] | None = None,
) -> Topology:
    """CPUs are numbered as on most servers: the first of every core, and then their siblings."""
    total, nodes = sum(cores_by_node), f"0-{len(cores_by_node) - 1}"
    offsets = range(0, hyperthreads * total, total)
    system: dict[str, object] = {"node/online": nodes, "node/has_memory": has_memory or nodes}
    for node, count in enumerate(cores_by_node):
        first = sum(cores_by_node[:node])
        spans = [f"{first + offset}-{first + offset + count - 1}" for offset in offsets if count]
        system[f"node/node{node}/cpulist"] = ",".join(spans)
    for cpu in range(hyperthreads * total):
        siblings = ",".join(str(cpu % total + offset) for offset in offsets)
        system[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
        if capacities:
            system[f"cpu/cpu{cpu}/cpu_capacity"] = capacities[cpu % total]
    write_files(root / "sys/devices/system", system)
    process = {
        "proc/self/status": f"Name:\tpython\nMems_allowed_list:\t{mems_allowed}\nThreads:\t1",
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/cpu.max": f"{int(quota * 100_000) if quota else 'max'} 100000",
    }
    write_files(root, process)
    return read_topology(set(usable or range(hyperthreads * total)), root)
