"""A host other than the first. It keeps its ranks' processes alive, and is not on the bus."""

import asyncio
import logging
import signal
import socket
import time

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from stanchion_shared.errors import StartupError
from stanchion_shared.process.children import (
    RestartDelay,
    describe_exit,
    is_frozen,
    signal_child,
    start_child,
)
from stanchion_worker.ranks.launch import EXIT_CANNOT_START, FROZEN_S, RANK_MODULE, rank_variables
from stanchion_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


class Node:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._loaded: set[int] = set()

    async def keep_ranks_alive(self) -> None:
        """Runs until cancelled, or until a rank's first start shows that it cannot work."""
        try:
            async with asyncio.TaskGroup() as keepers:
                for rank in self._settings.local_ranks:
                    keepers.create_task(self._keep_alive(rank))
        except* StartupError as errors:
            raise errors.exceptions[0] from None

    def probe_app(self) -> Starlette:
        """Ready only within a whole group, so that a rolling update takes one group at a time."""

        async def ready(_: Request) -> Response:
            is_ready = len(self._loaded) == len(self._settings.local_ranks)
            status, code = ("ready", 200) if is_ready else ("loading", 503)
            return JSONResponse({"status": status}, code)

        async def live(_: Request) -> Response:
            return JSONResponse({"status": "ok"})

        async def metrics(_: Request) -> Response:
            return PlainTextResponse()  # the first host has the group's

        routes = {"/health": ready, "/ready": ready, "/live": live, "/metrics": metrics}
        return Starlette(routes=[Route(path, answer) for path, answer in routes.items()])

    async def _keep_alive(self, rank: int) -> None:
        delay, is_first_start = RestartDelay(), True
        while True:
            started_at = time.monotonic()
            code = await self._run(rank)
            if code == EXIT_CANNOT_START and is_first_start:
                raise StartupError(f"Rank {rank} cannot start, for the reason logged above")
            is_first_start = False
            fate = describe_exit(code) if code else "ended with its group"
            log.warning("Rank %d %s; starting another", rank, fate)
            await asyncio.sleep(delay.after(time.monotonic() - started_at))

    async def _run(self, rank: int) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await start_child(
                *(RANK_MODULE, str(rank), str(theirs.fileno())),
                env=rank_variables(self._settings),
                pass_fds=[theirs.fileno()],
            )
        noting = asyncio.create_task(self._note_loaded(rank, ours))
        try:
            return await _exit_of(process, rank)
        finally:
            signal_child(process, signal.SIGKILL)
            noting.cancel()
            self._loaded.discard(rank)

    async def _note_loaded(self, rank: int, connection: socket.socket) -> None:
        with connection:
            connection.setblocking(False)
            if await asyncio.get_running_loop().sock_recv(connection, 1):
                self._loaded.add(rank)


async def _exit_of(process: asyncio.subprocess.Process, rank: int) -> int:
    was_frozen = False
    while True:
        try:
            return await asyncio.wait_for(process.wait(), FROZEN_S)
        except TimeoutError:
            if (is_frozen_now := is_frozen(process)) and was_frozen:
                log.error("Rank %d is frozen", rank)
                signal_child(process, signal.SIGKILL)
            was_frozen = is_frozen_now
