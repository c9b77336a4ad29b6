"""Child processes that never outlive their parent."""

import asyncio
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

import psutil

_PARENT_VARIABLE = "STANCHION_PARENT_PID"
_PR_SET_PDEATHSIG = 1
_PYTHON = (sys.executable, "-P", "-m")


async def start_child(
    module: str, *arguments: str, env: Mapping[str, str], pass_fds: Sequence[int] = ()
) -> asyncio.subprocess.Process:
    """The child has a session of its own, so Ctrl-C reaches only the parent, which ends it."""
    return await asyncio.create_subprocess_exec(
        *_PYTHON,
        module,
        *arguments,
        env=_environment(env),
        stdin=asyncio.subprocess.DEVNULL,
        pass_fds=pass_fds,
        start_new_session=True,
    )


def start_blocking_child(
    module: str, *arguments: str, env: Mapping[str, str], pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """For a parent without an event loop. On Linux the child ends with the calling thread."""
    command = [*_PYTHON, module, *arguments]
    return subprocess.Popen(
        command, env=_environment(env), stdin=subprocess.DEVNULL, pass_fds=pass_fds
    )


def _environment(additions: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, **additions, _PARENT_VARIABLE: str(os.getpid())}


def follow_parent() -> None:
    """In a process made by `start_child`, arranges to be killed when the parent ends."""
    parent = os.environ.pop(_PARENT_VARIABLE, None)
    if parent is None:
        return
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_exit_when_orphaned, args=(int(parent),), daemon=True).start()
    if os.getppid() != int(parent):
        os._exit(1)


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def is_frozen(child: asyncio.subprocess.Process | subprocess.Popen[bytes]) -> bool:
    try:
        return psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def signal_child(child: asyncio.subprocess.Process, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        child.send_signal(number)


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


class RestartDelay:
    """None for a child that had been running well, then doubling while it keeps dying."""

    _STEADY_S = 20.0
    _MAX_S = 10.0

    def __init__(self) -> None:
        self._next_s = 0.0

    def after(self, uptime_s: float) -> float:
        delay_s = 0.0 if uptime_s >= self._STEADY_S else self._next_s
        self._next_s = min(max(2 * delay_s, 0.25), self._MAX_S)
        return delay_s
