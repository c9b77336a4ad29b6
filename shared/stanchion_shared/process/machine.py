"""How much of this machine the process may use, container limits included."""

import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_memory_bytes(root: Path = Path("/")) -> int:
    available = int(psutil.virtual_memory().available)
    for folder in _control_groups(root, "memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        used = _numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes")
        if limit and used:
            available = min(available, limit[0] - used[0] + _reclaimable_bytes(folder))
    return max(available, 0)


def available_cores(root: Path = Path("/")) -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for folder in _control_groups(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            # Rounded down: threads that outrun the quota are all stopped until the next period.
            cores = min(cores, max(1, math.floor(quota[0] / quota[1])))
    return cores


def boot_id() -> str:
    """The same in all containers on a machine, until it is restarted."""
    return _read(Path("/proc/sys/kernel/random/boot_id")).strip() or socket.gethostname()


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


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and "-1", which both mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
