"""Linux's calls that keep a process on some CPUs, and its memory near them.

Both raise `OSError` where they are refused. libnuma would do the second, but few images have it.
"""

import contextlib
import ctypes
import errno
import os
import platform
from collections.abc import Sequence, Set
from pathlib import Path

_SYSTEM_CALLS = {
    "x86_64": {"set_mempolicy": 238, "get_mempolicy": 239},
    "aarch64": {"set_mempolicy": 237, "get_mempolicy": 236},
}
# Unlike MPOL_BIND, these two fall back on other nodes when theirs are full.
_MPOL_DEFAULT, _MPOL_PREFERRED, _MPOL_INTERLEAVE = 0, 1, 3
_WORD_BITS = 64


def run_on(cpus: Set[int]) -> None:
    """For every thread, since libraries start theirs on import."""
    os.sched_setaffinity(0, cpus)
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)


def has_memory_policy() -> bool:
    """As under `numactl --membind`."""
    mode = ctypes.c_int()
    _call("get_mempolicy", ctypes.addressof(mode), 0, 0, 0, 0)
    return mode.value != _MPOL_DEFAULT


def prefer_memory_of(nodes: Sequence[int]) -> None:
    """For the pages that this thread touches from now on, and any thread that it starts."""
    mask = (ctypes.c_uint64 * (max(nodes) // _WORD_BITS + 1))()
    for node in nodes:
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    mode = _MPOL_INTERLEAVE if len(nodes) > 1 else _MPOL_PREFERRED
    # The kernel reads one bit less than it is told.
    _call("set_mempolicy", mode, ctypes.addressof(mask), len(mask) * _WORD_BITS + 1)


def _call(name: str, *arguments: int) -> None:
    if (numbers := _SYSTEM_CALLS.get(platform.machine())) is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    words = map(ctypes.c_long, (numbers[name], *arguments))
    if ctypes.CDLL(None, use_errno=True).syscall(*words):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
