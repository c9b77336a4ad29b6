"""What signals mean: SIGTERM finishes the work in hand, Ctrl-C or a second signal does not."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

log = logging.getLogger(__name__)

Work = Coroutine[Any, Any, None]


async def run_until_signal(
    failures: Sequence[Work], drain: Callable[[], Work], drain_timeout_s: float
) -> None:
    """Returns when it is time to stop, or raises what one of `failures` raises."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)

    if await first_of([signals.get(), *failures], None) == signal.SIGTERM:
        log.info("Finishing the work in hand; signal again to stop at once")
        await first_of([signals.get(), drain()], drain_timeout_s)


async def first_of(work: Sequence[Coroutine[Any, Any, object]], timeout_s: float | None) -> object:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, timeout=timeout_s, return_when="FIRST_COMPLETED")
        return done.pop().result() if done else None
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
