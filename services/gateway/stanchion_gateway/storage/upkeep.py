"""The rounds that every gateway makes of the storage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from stanchion_shared.errors import RequestError

log = logging.getLogger(__name__)

EXPIRY_S = 600.0


async def repeat(work: Callable[[], Awaitable[None]], interval_s: float) -> None:
    while True:
        try:
            await work()
        except RequestError as error:
            log.debug("%s", error)  # a server without storage is fine until someone wants it
        except Exception:
            log.exception("Looking after the storage failed")
        await asyncio.sleep(interval_s)
