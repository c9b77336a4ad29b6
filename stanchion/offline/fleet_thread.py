"""Keeps a local fleet on a thread of its own, for callers that are not asynchronous."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

from stanchion.offline.local_fleet import local_fleet
from stanchion.settings import ServeSettings
from stanchion_gateway.pipeline.stages import Pipeline

Result = TypeVar("Result")


class FleetThread:
    """One thread for the fleet's whole life: a child dies with the thread that started it."""

    def __init__(self, settings: ServeSettings) -> None:
        self._loop = uvloop.new_event_loop()
        self._started: concurrent.futures.Future[Pipeline] = concurrent.futures.Future()
        self._life = self._loop.create_task(self._live(settings))
        self._thread = threading.Thread(target=self._run, name="stanchion", daemon=True)
        self._thread.start()
        try:
            self.pipeline = self._started.result()
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Ctrl-C cancels the work and leaves the fleet running."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        if not self._life.done():
            self._loop.call_soon_threadsafe(self._life.cancel)
        if threading.current_thread() is not self._thread:  # the collector runs on any thread
            self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._life]))

    async def _live(self, settings: ServeSettings) -> None:
        try:
            async with local_fleet(settings) as pipeline:
                self._started.set_result(pipeline)
                await asyncio.Event().wait()
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
