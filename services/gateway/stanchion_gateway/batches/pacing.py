"""How bulk work is fed to a server: a bounded window, and patience with one that is busy."""

import asyncio
import random
from collections.abc import AsyncIterable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")

BUSY_STATUSES = frozenset({429, 502, 503, 504})  # these say nothing about the request itself
_MAX_PAUSE_S = 5.0


def pauses() -> Iterator[float]:
    """Seconds between tries, jittered so that a whole window does not come back at once."""
    pause_s = 0.1
    while True:
        yield pause_s * random.uniform(0.5, 1)
        pause_s = min(2 * pause_s, _MAX_PAUSE_S)


async def run_windowed(
    items: AsyncIterable[Item], work: Callable[[Item], Coroutine[Any, Any, None]], width: int
) -> None:
    """Starts the items in order, `width` at a time. The first exception ends them all."""
    room = asyncio.Semaphore(width)
    try:
        async with asyncio.TaskGroup() as group:
            async for item in items:
                await room.acquire()
                group.create_task(work(item)).add_done_callback(lambda _: room.release())
                await asyncio.sleep(0)  # or filling the window would hold up every stream
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
