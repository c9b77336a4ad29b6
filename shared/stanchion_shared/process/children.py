"""Child processes that never outlive their parent."""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

# Without it, a torch-npu that lacks its toolkit breaks `import torch`.
NO_DEVICE_AUTOLOAD = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
PYTHON_MODULE = (sys.executable, "-P", "-m")

Child = asyncio.subprocess.Process | subprocess.Popen[bytes]
Linked = tuple[asyncio.subprocess.Process, asyncio.StreamReader, asyncio.StreamWriter]

_PARENT_VARIABLE = "STANCHION_PARENT_PID"
_PR_SET_PDEATHSIG = 1
_BUFFER_BYTES = 1 << 22  # more than a socket holds

_started_ahead: dict[tuple[str, ...], Linked] = {}  # by module and arguments


class _ReadToTheEnd(asyncio.StreamReaderProtocol):
    """A write to a child that has died ends the connection, and would lose its last messages."""

    def __init__(self, reader: asyncio.StreamReader, duplicate: socket.socket) -> None:
        super().__init__(reader)
        self._duplicate = duplicate

    def connection_lost(self, exc: Exception | None) -> None:
        with self._duplicate, contextlib.suppress(OSError):
            if rest := self._duplicate.recv(_BUFFER_BYTES, socket.MSG_DONTWAIT):
                self.data_received(rest)
        super().connection_lost(None)  # an error would hide what the reader holds


async def start_child(
    module: str, *arguments: str, env: Mapping[str, str] = {}, pass_fds: Sequence[int] = ()
) -> asyncio.subprocess.Process:
    """The child has a session of its own, so Ctrl-C reaches only the parent, which ends it."""
    return await asyncio.create_subprocess_exec(
        *(*PYTHON_MODULE, module, *arguments),
        env=_environment(env),
        stdin=asyncio.subprocess.DEVNULL,
        pass_fds=pass_fds,
        start_new_session=True,
    )


async def start_linked_child(module: str, *arguments: str) -> Linked:
    """With a socket between the two, whose other end the child gets from `link_to_parent`."""
    if linked := _started_ahead.pop((module, *arguments), None):
        return linked
    ours, theirs = socket.socketpair()
    with theirs:
        fd = theirs.fileno()
        child = await start_child(module, *arguments, str(fd), pass_fds=[fd])
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_BUFFER_BYTES)
    protocol = _ReadToTheEnd(reader, ours.dup())
    transport, _ = await loop.create_connection(lambda: protocol, sock=ours)
    return child, reader, asyncio.StreamWriter(transport, protocol, reader, loop)


async def start_ahead(*command: str) -> None:
    """Starts the child that `start_linked_child` is about to be asked for, on the same loop."""
    _started_ahead[command] = await start_linked_child(*command)


async def end_unclaimed() -> None:
    """Ends those that were started ahead in vain."""
    while _started_ahead:
        _, (child, _, writer) = _started_ahead.popitem()
        signal_child(child, signal.SIGKILL)
        writer.close()
        await child.wait()


def start_blocking_child(
    module: str, *arguments: str
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """The same without an event loop. On Linux the child ends with the calling thread."""
    ours, theirs = socket.socketpair()
    with theirs:
        fd = theirs.fileno()
        command = [*PYTHON_MODULE, module, *arguments, str(fd)]
        child = subprocess.Popen(
            command, env=_environment({}), stdin=subprocess.DEVNULL, pass_fds=[fd]
        )
    return child, ours


def _environment(additions: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, **NO_DEVICE_AUTOLOAD, **additions, _PARENT_VARIABLE: str(os.getpid())}


def link_to_parent() -> socket.socket:
    follow_parent()
    return socket.socket(fileno=int(sys.argv[-1]))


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


def signal_child(child: asyncio.subprocess.Process, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        child.send_signal(number)


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
