"""How much of this machine the process may use, container limits included."""

import os
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_NODES = "sys/devices/system/node"


def available_memory_bytes(root: Path = Path("/")) -> int:
    available = int(psutil.virtual_memory().available)
    for folder in _control_groups(root, "memory"):
        limit = read_numbers(folder / "memory.max") or read_numbers(
            folder / "memory.limit_in_bytes"
        )
        used = read_numbers(folder / "memory.current") or read_numbers(
            folder / "memory.usage_in_bytes"
        )
        if limit and used:
            available = min(available, limit[0] - used[0] + _reclaimable_bytes(folder))
    nodes = usable_memory_nodes(root)
    if nodes and nodes != read_list(root / _NODES / "has_memory"):
        available = min(available, sum(_available_on_node(root, node) for node in nodes))
    return max(available, 0)


def usable_memory_nodes(root: Path = Path("/")) -> frozenset[int]:
    """The NUMA nodes that have memory, less those that a cpuset forbids."""
    nodes = read_list(root / _NODES / "has_memory")
    allowed = re.search(r"^Mems_allowed_list:(.*)", _read(root / "proc/self/status"), re.MULTILINE)
    return nodes & _parse_list(allowed[1]) if allowed else nodes


def available_cores(root: Path = Path("/")) -> int:
    """Hyperthreads count as cores here."""
    count = len(usable_cpus())
    return min(count, cpu_quota(root) or count)


def usable_cpus() -> frozenset[int]:
    """The affinity mask, which the kernel keeps within the cpuset."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return frozenset(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


def cpu_quota(root: Path = Path("/")) -> int | None:
    limits = []
    for folder in _control_groups(root, "cpu"):
        quota = read_numbers(folder / "cpu.max") or (
            read_numbers(folder / "cpu.cfs_quota_us") + read_numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            # Rounded down: threads that outrun the quota are all stopped until the next period.
            limits.append(max(1, quota[0] // quota[1]))
    return min(limits, default=None)


def boot_id() -> str:
    """The same in all containers on a machine, until it is restarted."""
    return _read(Path("/proc/sys/kernel/random/boot_id")).strip() or socket.gethostname()


def read_numbers(path: Path) -> list[int]:
    """Leaves out "max" and "-1", which both mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def read_list(path: Path) -> frozenset[int]:
    """Of CPUs or nodes, such as 0-15,32-47. Empty if there is no such file."""
    return _parse_list(_read(path))


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, under cgroup v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _reclaimable_bytes(folder: Path) -> int:
    """File pages count as used, a freshly read checkpoint among them, but give way on demand."""
    stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
    names = ("inactive_file", "active_file")
    return sum(int(stats.get(f"total_{name}", stats.get(name, 0))) for name in names)


def _available_on_node(root: Path, node: int) -> int:
    text = _read(root / _NODES / f"node{node}/meminfo")
    sizes = re.findall(r"(?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+) kB", text)
    return 1024 * sum(map(int, sizes)) if sizes else sys.maxsize


def _parse_list(text: str) -> frozenset[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return frozenset(n for first, last in spans for n in range(int(first), int(last or first) + 1))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
