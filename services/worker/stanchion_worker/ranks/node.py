"""A host other than the first. It keeps its ranks' processes alive, and is not on the bus."""

import asyncio
import logging
import signal
import time

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stanchion_shared.children import (
    RestartDelay,
    describe_exit,
    is_frozen,
    signal_child,
    start_child,
)
from stanchion_shared.errors import StartupError
from stanchion_worker.ranks.launch import EXIT_CANNOT_START, FROZEN_S, RANK_MODULE, rank_variables
from stanchion_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


async def keep_ranks_alive(settings: WorkerSettings) -> None:
    """Runs until cancelled, or until a rank's first start shows that the settings cannot work."""
    try:
        async with asyncio.TaskGroup() as keepers:
            for rank in settings.local_ranks:
                keepers.create_task(_keep_alive(settings, rank))
    except* StartupError as errors:
        raise errors.exceptions[0] from None


def node_probe_app() -> Starlette:
    """Says only that this process runs. The first host's worker answers for the group."""

    async def running(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    return Starlette(routes=[Route(path, running) for path in ("/health", "/ready", "/live")])


async def _keep_alive(settings: WorkerSettings, rank: int) -> None:
    delay, is_first_start = RestartDelay(), True
    while True:
        started_at = time.monotonic()
        process = await start_child(RANK_MODULE, str(rank), env=rank_variables(settings))
        try:
            code = await _exit_of(process, rank)
        finally:
            signal_child(process, signal.SIGKILL)
        if code == EXIT_CANNOT_START and is_first_start:
            raise StartupError(f"Rank {rank} cannot start, for the reason logged above")
        is_first_start = False
        fate = describe_exit(code) if code else "ended with its group"
        log.warning("Rank %d %s; starting another", rank, fate)
        await asyncio.sleep(delay.after(time.monotonic() - started_at))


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
