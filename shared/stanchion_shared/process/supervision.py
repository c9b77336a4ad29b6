"""Replaces a child that has died, and ends one that has frozen."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Awaitable, Callable

import psutil

from stanchion_shared.process.children import Child, describe_exit

log = logging.getLogger(__name__)

EXIT_CANNOT_START = 2  # the settings cannot work, so another try would not either

_STEADY_S = 20.0
_MAX_DELAY_S = 10.0
_NUM_LOOKS = 4


async def keep_alive(name: str, run: Callable[[bool], Awaitable[str | None]]) -> None:
    """Calls `run` again and again, telling it whether that is the first time.

    It returns what became of its child, or None if no other is wanted. A child that had been
    running well is replaced at once, and one that keeps dying after a delay that doubles.
    """
    delay_s, is_first = 0.0, True
    while True:
        started_at = time.monotonic()
        if (fate := await run(is_first)) is None:
            return
        log.error("%s %s; starting another", name, fate)
        if time.monotonic() - started_at >= _STEADY_S:
            delay_s = 0.0
        await asyncio.sleep(delay_s)
        delay_s, is_first = min(max(2 * delay_s, 0.25), _MAX_DELAY_S), False


class Watchdog:
    """Watches a child to its end, on a thread, and kills it if it stays stopped for `limit_s`."""

    def __init__(self, child: Child, limit_s: float = 2.0) -> None:
        self._child = child
        self.kill_reason: str | None = None
        threading.Thread(target=self._watch, args=(limit_s,), daemon=True).start()

    def fate(self, code: int) -> str:
        return self.kill_reason or describe_exit(code)

    def _watch(self, limit_s: float) -> None:
        # Looks are counted, not seconds: the time in which both were stopped is not the child's.
        num_frozen = 0
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(self._child.pid)
            while child.is_running():
                num_frozen = num_frozen + 1 if child.status() == psutil.STATUS_STOPPED else 0
                if num_frozen > _NUM_LOOKS:
                    self.kill_reason = "was frozen"
                    child.kill()
                    return
                time.sleep(limit_s / _NUM_LOOKS)
