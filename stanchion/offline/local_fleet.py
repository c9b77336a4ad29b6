"""The four services of `stanchion serve`, on the running event loop and without a port."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from stanchion.settings import ServeSettings
from stanchion.shutdown import first_of
from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_grammar.service import GrammarService
from stanchion_scheduler.service import SchedulerService
from stanchion_shared.bus import EmbeddedBus
from stanchion_shared.hints import MemoryHints
from stanchion_shared.service.base import Service
from stanchion_worker.service.worker import WorkerService


@asynccontextmanager
async def local_fleet(settings: ServeSettings) -> AsyncIterator[Pipeline]:
    """Enters once the model has loaded. It never joins a fleet on NATS, whatever is set."""
    bus, hints = EmbeddedBus(), MemoryHints()
    gateway = GatewayService(bus, settings)
    services: list[Service] = [gateway]
    services += [SchedulerService(bus, hints, settings), GrammarService(bus, hints, settings)]
    services += [WorkerService(bus, settings) for _ in range(settings.workers)]

    async def loaded() -> None:
        while gateway.missing():  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(hints.close)
        stack.push_async_callback(bus.close)
        for service in services:
            stack.push_async_callback(service.stop)
            await service.start()
        await first_of([loaded(), *(service.wait_for_failure() for service in services)], None)
        yield Pipeline(gateway, settings)
