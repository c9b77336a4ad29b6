"""Runs jobs in child processes, under limits, and keeps slow ones out of the way of quick ones.

Nobody can tell a slow job by looking at it. So every job starts at once, and one that outlasts
`_QUICK_CPU_S` needs one of a few slots to go on. If none is free it is killed, which frees its
memory, and starts over when its turn comes.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from stanchion_grammar.processes.handles import Child, ChildLostError
from stanchion_grammar.processes.jobs import Reply

_QUICK_CPU_S = 0.3
_NUM_QUICK_SLOTS = 8
_NUM_TRIES = 3
_POLL_S = 0.05


@dataclass(frozen=True)
class Limits:
    cpu_s: float  # not wall time, or a busy machine would refuse what an idle one accepts
    memory_bytes: int
    num_slow_jobs: int


class OverLimitError(Exception):
    def __init__(self, resource: Literal["time", "memory"]) -> None:
        super().__init__(resource)
        self.resource = resource


class Pool:
    def __init__(self, limits: Limits, *, num_spares: int) -> None:
        """Up to `num_spares` children are kept for later jobs, which then need no fork."""
        self._limits = limits
        self._quick_slots = asyncio.Semaphore(_NUM_QUICK_SLOTS)
        self._slow_slots = asyncio.Semaphore(limits.num_slow_jobs)
        self._num_spares = num_spares
        self._spares: list[Child] = []

    async def run(self, job: object, fork: Callable[[], Awaitable[Child]]) -> Reply:
        """Raises `OverLimitError`, or `ChildLostError` if one process after another dies."""
        # One kill can take a child and its fork server, so each kind of loss has its own tries.
        losses: Counter[type[ChildLostError]] = Counter()
        while True:
            try:
                return await self._run(job, fork)
            except ChildLostError as error:
                self.dismiss_spares()  # whatever killed one child may have killed them too
                losses[type(error)] += 1
                if losses[type(error)] == _NUM_TRIES:
                    raise

    def dismiss_spares(self) -> None:
        while self._spares:
            self._spares.pop().kill()

    async def _run(self, job: object, fork: Callable[[], Awaitable[Child]]) -> Reply:
        async with contextlib.AsyncExitStack() as slot:
            await slot.enter_async_context(self._quick_slots)
            run = _Run(self._spares.pop() if self._spares else await fork(), job, self._limits)
            try:
                if (reply := await run.wait(until_cpu_s=_QUICK_CPU_S)) is not None:
                    if len(self._spares) < self._num_spares:
                        self._spares.append(run.detach())
                    return reply
                await slot.aclose()
                must_queue = self._slow_slots.locked()
                if must_queue:
                    run.end()
                await slot.enter_async_context(self._slow_slots)
                if must_queue:
                    run = _Run(await fork(), job, self._limits)
                return await run.finish()
            finally:
                run.end()


class _Run:
    """One job in one child."""

    def __init__(self, child: Child, job: object, limits: Limits) -> None:
        try:
            self._at_start = child.usage()
        except ChildLostError:
            child.hang_up()
            raise
        self._child = child
        self._limits = limits
        self._reply = asyncio.create_task(child.ask(job))
        self._owns_child = True

    async def wait(self, until_cpu_s: float) -> Reply | None:
        while True:
            await asyncio.wait([self._reply], timeout=_POLL_S)
            if self._reply.done():
                return self._reply.result()
            usage = self._child.usage()
            cpu_s = usage.cpu_s - self._at_start.cpu_s
            if usage.memory_bytes - self._at_start.memory_bytes > self._limits.memory_bytes:
                raise OverLimitError("memory")
            if cpu_s > self._limits.cpu_s:
                raise OverLimitError("time")
            if cpu_s > until_cpu_s:
                return None

    async def finish(self) -> Reply:
        reply = await self.wait(until_cpu_s=self._limits.cpu_s)
        if reply is None:
            raise OverLimitError("time")
        return reply

    def detach(self) -> Child:
        self._owns_child = False
        return self._child

    def end(self) -> None:
        self._reply.cancel()
        if self._owns_child:
            self.detach().kill()
