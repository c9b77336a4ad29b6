"""The service's handles on a fork server and on the processes that it forks."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import msgspec
import psutil

from stanchion_grammar.processes.jobs import FORK, PREPARE, Bug, Reply
from stanchion_shared.process.children import NO_DEVICE_AUTOLOAD, PYTHON_MODULE
from stanchion_shared.process.framing import frame, receive_frame

_START_TIMEOUT_S = 120
# A process that forks must have no other threads.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **NO_DEVICE_AUTOLOAD}

_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class ChildLostError(Exception):
    """The process ended, or never started, without a reply."""


class ServerLostError(ChildLostError):
    """It was the fork server itself that ended."""


class Usage(NamedTuple):
    cpu_s: float
    memory_bytes: int


class Child:
    """A process that takes one job at a time."""

    def __init__(
        self, process: psutil.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer

    async def ask(self, job: object) -> Reply:
        if self._writer.is_closing():
            raise ChildLostError
        self._writer.write(frame(job))
        reply: Reply = _decode_reply(await _read_frame(self._reader))
        return reply

    def usage(self) -> Usage:
        try:
            times = self._process.cpu_times()
            return Usage(times.user + times.system, self._process.memory_info().rss)
        except psutil.Error as error:
            raise ChildLostError from error

    def hang_up(self) -> None:
        self._writer.close()

    def kill(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.kill()
        self.hang_up()


class ForkServer:
    """Starts when first used, and again after it has died."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._lock = asyncio.Lock()
        self._running: tuple[asyncio.subprocess.Process, socket.socket] | None = None
        self._prepared: set[str] = set()

    async def prepare(
        self, name: str, make_job: Callable[[], Awaitable[object]], kept: frozenset[str]
    ) -> None:
        """Runs a job in the server itself, unless this server has run the one called `name`.

        The job undoes the earlier ones, except those that are `kept`.
        """
        if name in self._prepared:
            return
        job = await make_job()
        async with self._lock:
            if name in self._prepared:
                return
            self._prepared &= kept
            server = await self._connect(PREPARE)
            try:
                reply = await server.ask(job)
            except ChildLostError as error:
                await self.stop()
                raise ServerLostError from error
            finally:
                server.hang_up()
            if isinstance(reply, Bug):
                raise RuntimeError(f"{self._module} could not prepare {name}:\n{reply.trace}")
            self._prepared.add(name)

    async def fork(self, needs: str | None = None) -> Child:
        """`needs` names a job that was prepared, and that a restart would have undone."""
        async with self._lock:
            if needs is not None and needs not in self._prepared:
                raise ServerLostError
            return await self._connect(FORK)

    async def stop(self) -> None:
        """Ends the server and all its forks."""
        if self._running is None:
            return
        (process, control), self._running = self._running, None
        self._prepared.clear()
        control.close()
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.stdin is not None:
            process.stdin.close()
        await process.wait()

    async def _connect(self, command: bytes) -> Child:
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                if self._running is None:
                    self._running = await self._start()
                return await _open_child(self._running[1], command)
        except OSError as error:  # a timeout too
            await self.stop()
            raise ServerLostError from error
        except (psutil.Error, ChildLostError) as error:
            # It may be only the fork that died, and a new server would take seconds.
            if self._running is not None and _has_hung_up(self._running[1]):
                await self.stop()
                raise ServerLostError from error
            raise ChildLostError from error

    async def _start(self) -> tuple[asyncio.subprocess.Process, socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            process = await asyncio.create_subprocess_exec(
                *(*PYTHON_MODULE, "stanchion_grammar.processes.fork_server"),
                *(self._module, str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,  # never written: its closing ends the children
                stdout=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
            on_failure.pop_all()
        ours.setblocking(False)
        return process, ours


async def _open_child(control: socket.socket, command: bytes) -> Child:
    ours, theirs = socket.socketpair()
    with contextlib.ExitStack() as on_failure:
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 20)
            on_failure.callback(writer.close)
            socket.send_fds(control, [command], [theirs.fileno()])
        process = psutil.Process(msgspec.msgpack.decode(await _read_frame(reader), type=int))
        on_failure.pop_all()
    return Child(process, reader, writer)


def _has_hung_up(control: socket.socket) -> bool:
    try:
        return not control.recv(1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    if (body := await receive_frame(reader)) is None:
        raise ChildLostError
    return body
