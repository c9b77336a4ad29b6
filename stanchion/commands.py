"""Wires services to a bus, a store and a port, and runs them until a signal."""

import asyncio
import gc
import json
import logging
import shlex
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from stanchion.bench.settings import BenchSettings
from stanchion.settings import ServeSettings
from stanchion.shutdown import run_until_signal
from stanchion_gateway.api.app import create_app
from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.settings import GatewaySettings
from stanchion_grammar.service import GrammarService
from stanchion_grammar.settings import GrammarSettings
from stanchion_scheduler.service import SchedulerService
from stanchion_scheduler.settings import SchedulerSettings
from stanchion_shared.bus import Bus
from stanchion_shared.connections import open_bus, open_store
from stanchion_shared.errors import StartupError
from stanchion_shared.http import HttpServer, listen, url_of
from stanchion_shared.probes import probe_app, render_metrics
from stanchion_shared.service import Service
from stanchion_shared.settings import ServiceSettings
from stanchion_shared.store import Store
from stanchion_worker.service import WorkerService
from stanchion_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


async def serve(settings: ServeSettings) -> None:
    """All four on one event loop. Engines and compilers are child processes all the same."""
    async with _connect(settings) as (bus, store):
        behind: list[Service] = [WorkerService(bus, settings) for _ in range(settings.workers)]
        behind += [SchedulerService(bus, store, settings), GrammarService(bus, store, settings)]
        await _run_gateway(GatewayService(bus, settings), behind, settings)


async def gateway(settings: GatewaySettings) -> None:
    async with _connect(_with_nats(settings)) as (bus, _):
        await _run_gateway(GatewayService(bus, settings), [], settings)


async def scheduler(settings: SchedulerSettings) -> None:
    async with _connect(_with_nats(settings)) as (bus, store):
        await _run_alone(SchedulerService(bus, store, settings), settings)


async def worker(settings: WorkerSettings) -> None:
    async with _connect(_with_nats(settings)) as (bus, _):
        await _run_alone(WorkerService(bus, settings), settings)


async def grammar(settings: GrammarSettings) -> None:
    async with _connect(_with_nats(settings)) as (bus, store):
        await _run_alone(GrammarService(bus, store, settings), settings)


async def bench(settings: BenchSettings) -> None:
    # Imported here, so that no service pays for it at its start.
    from stanchion.bench.command import run_bench

    if not await run_bench(settings):
        raise SystemExit(1)


def _with_nats(settings: ServiceSettings) -> ServiceSettings:
    if settings.nats_url is None:
        raise StartupError(
            "A single service needs --nats-url to reach the others; `stanchion serve` needs nothing"
        )
    return settings


@asynccontextmanager
async def _connect(settings: ServiceSettings) -> AsyncIterator[tuple[Bus, Store]]:
    store, bus = open_store(settings), open_bus(settings)
    try:
        yield bus, store
    finally:
        await bus.close()
        await store.close()


async def _run_alone(service: Service, settings: ServiceSettings) -> None:
    listener = listen(settings.host, settings.probe_port, "--probe-port")
    log.info("Probes and metrics are at %s", url_of(listener))
    http = HttpServer(probe_app(service), listener)
    try:
        await service.start()
        gc.freeze()
        await run_until_signal([service.wait_for_failure()], service.drain, settings.drain_timeout)
    finally:
        await service.stop()
        await http.stop()


async def _run_gateway(
    gateway: GatewayService, behind: Sequence[Service], settings: GatewaySettings
) -> None:
    listener = listen(settings.host, settings.port, "--port")
    log.info("Listening on %s", url_of(listener))
    services = [*behind, gateway]
    http = HttpServer(create_app(gateway, settings, partial(render_metrics, services)), listener)

    async def drain() -> None:
        await gateway.drain()
        await http.drain()

    try:
        for service in services:
            await service.start()
        gateway.spawn(_announce(gateway, listener, needs_key=bool(settings.api_key)))
        gc.freeze()  # or every full collection would walk all that was imported, stalling streams
        failures = [service.wait_for_failure() for service in services]
        await run_until_signal(failures, drain, settings.drain_timeout)
    finally:
        for service in reversed(services):
            await service.stop()
        await http.stop()


async def _announce(gateway: GatewayService, listener: socket.socket, *, needs_key: bool) -> None:
    while gateway.missing():  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    model, url = gateway.cards()[0].model, url_of(listener)
    body = {"model": model, "messages": [{"role": "user", "content": "Tell me a joke"}]}
    key = ' -H "Authorization: Bearer $API_KEY"' if needs_key else ""
    print(
        f"\nServing {model} at {url}/v1. Try:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(json.dumps(body))}\n",
        flush=True,
    )
