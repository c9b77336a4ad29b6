"""Wires services to a bus, hints and a port, and runs them until a signal.

Each command imports its own service: the others' dependencies may not be installed.
"""

from __future__ import annotations

import asyncio
import gc
import json
import logging
import shlex
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from stanchion.shutdown import run_until_signal
from stanchion_shared.bus import Bus
from stanchion_shared.errors import StartupError
from stanchion_shared.hints import Hints
from stanchion_shared.process.imports import collector_paused
from stanchion_shared.service.base import Service
from stanchion_shared.service.connections import open_bus, open_hints
from stanchion_shared.service.http import HttpServer, listen, url_of
from stanchion_shared.service.metrics_page import (
    RenderMetrics,
    offer_metrics,
    render_gathered,
    render_local,
)
from stanchion_shared.service.probes import Probes
from stanchion_shared.settings import ServiceSettings
from stanchion_shared.wire.cards import Card

if TYPE_CHECKING:
    from stanchion.settings import ServeSettings
    from stanchion_gateway.dispatch.service import GatewayService
    from stanchion_gateway.settings import GatewaySettings
    from stanchion_grammar.settings import GrammarSettings
    from stanchion_scheduler.settings import SchedulerSettings
    from stanchion_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


def services_behind(bus: Bus, hints: Hints, settings: ServeSettings) -> list[Service]:
    from stanchion_grammar.service import GrammarService
    from stanchion_scheduler.service import SchedulerService
    from stanchion_worker.service.worker import WorkerService

    workers = [
        WorkerService(bus, settings.model_copy(update={"worker_index": index}))
        for index in range(settings.workers)
    ]
    return [*workers, SchedulerService(bus, hints, settings), GrammarService(bus, hints, settings)]


async def serve(settings: ServeSettings) -> None:
    """All four on one event loop. Engines and compilers are child processes all the same."""
    async with _connect(settings) as (bus, hints):
        await _run_gateway(bus, hints, services_behind(bus, hints, settings), settings)


async def gateway(settings: GatewaySettings) -> None:
    async with _connect(_with_nats(settings)) as (bus, hints):
        await _run_gateway(bus, hints, [], settings)


async def scheduler(settings: SchedulerSettings) -> None:
    from stanchion_scheduler.service import SchedulerService

    async with _connect(_with_nats(settings)) as (bus, hints):
        await _run_alone(SchedulerService(bus, hints, settings), settings)


async def worker(settings: WorkerSettings) -> None:
    from stanchion_worker.service.worker import WorkerService

    async with _connect(_with_nats(settings)) as (bus, _):
        await _run_alone(WorkerService(bus, settings), settings)


async def node(settings: WorkerSettings) -> None:
    """What `serve` and `worker` do on a group's other hosts."""
    from stanchion_worker.ranks.node import Node

    host = Node(settings)
    probes = Probes("node", host, partial(render_local, []))  # the first host has the metrics
    http = HttpServer(probes.app(), listen(settings.host, settings.probe_port, "--probe-port"))
    try:
        # Nothing to drain: the first host hands the streams back when a rank goes.
        await run_until_signal([host.keep_ranks_alive()], partial(asyncio.sleep, 0), 0)
    finally:
        await http.stop()


async def grammar(settings: GrammarSettings) -> None:
    from stanchion_grammar.service import GrammarService

    async with _connect(_with_nats(settings)) as (bus, hints):
        await _run_alone(GrammarService(bus, hints, settings), settings)


def _with_nats(settings: ServiceSettings) -> ServiceSettings:
    if settings.nats_url is None:
        raise StartupError(
            "A single service needs --nats-url to reach the others; `stanchion serve` needs nothing"
        )
    return settings


@asynccontextmanager
async def _connect(settings: ServiceSettings) -> AsyncIterator[tuple[Bus, Hints]]:
    hints, bus = open_hints(settings), open_bus(settings)
    try:
        yield bus, hints
    finally:
        await bus.close()
        await hints.close()


def _serve_probes(
    service: Service, metrics: RenderMetrics, settings: ServiceSettings
) -> HttpServer:
    listener = listen(settings.host, settings.probe_port, "--probe-port")
    log.info("Probes and metrics are at %s", url_of(listener))
    return HttpServer(Probes(service.role, service, metrics).app(), listener)


async def _run_alone(service: Service, settings: ServiceSettings) -> None:
    http = _serve_probes(service, partial(render_local, [service]), settings)
    offer_metrics(service)
    try:
        await service.start()
        gc.freeze()
        await run_until_signal([service.wait_for_failure()], service.drain, settings.drain_timeout)
    finally:
        await service.stop()
        await http.stop()


async def _run_gateway(
    bus: Bus, hints: Hints, behind: Sequence[Service], settings: GatewaySettings
) -> None:
    """The others start first, so that their engines load while the gateway is imported."""
    listener = listen(settings.host, settings.port, "--port")
    async with AsyncExitStack() as stack:
        for service in behind:
            stack.push_async_callback(service.stop)
            await service.start()
        await _serve_api(bus, hints, behind, listener, settings)


async def _serve_api(
    bus: Bus,
    hints: Hints,
    behind: Sequence[Service],
    listener: socket.socket,
    settings: GatewaySettings,
) -> None:
    with collector_paused():
        from stanchion_gateway.batches.archive import Archive
        from stanchion_gateway.batches.results import answer_observed
        from stanchion_gateway.batches.runner import BatchRunner
        from stanchion_gateway.conversations.requests import Conversations
        from stanchion_gateway.dispatch.service import GatewayService
        from stanchion_gateway.http.access import tenants_of
        from stanchion_gateway.http.app import create_app, observed
        from stanchion_gateway.pipeline.observation import Observer
        from stanchion_gateway.pipeline.stages import Pipeline
        from stanchion_gateway.storage.choice import open_storage

    gateway = GatewayService(bus, settings)
    log.info("Listening on %s", url_of(listener))
    services = [*behind, gateway]
    metrics: RenderMetrics = partial(render_local, services)
    if settings.gather_metrics and not behind:
        metrics = partial(render_gathered, gateway)
    # Unlike the API's port, this one needs no key and stays open to the end of a drain.
    probes = _serve_probes(gateway, metrics, settings) if settings.probe_port else None
    archive = Archive(open_storage(bus, settings), settings.max_stored_bytes)
    pipeline, observer = Pipeline(gateway, settings), Observer(gateway.tracer, gateway.registry)
    conversations = Conversations(pipeline, observer, hints, archive.storage, archive.quota)
    app = create_app(pipeline, metrics, archive, conversations)
    http, tenants = HttpServer(observed(app, observer), listener), tenants_of(settings.api_key)
    post = partial(answer_observed, observer, conversations)
    batches = BatchRunner(archive, post, settings, tenants)
    conversations.background.watch(tenants)

    async def stop_stored_work() -> None:
        """Another gateway, or the next start, carries on with it."""
        await conversations.background.stop()
        await batches.stop()

    async def drain() -> None:
        await gateway.drain()
        await stop_stored_work()
        await http.drain()

    try:
        await gateway.start()
        gateway.spawn(_announce(gateway, listener, settings))
        gc.freeze()  # or every full collection would walk all that was imported, stalling streams
        failures = [service.wait_for_failure() for service in services]
        await run_until_signal(failures, drain, settings.drain_timeout)
    finally:
        await stop_stored_work()
        await gateway.stop()
        await http.stop()
        await archive.storage.close()
        if probes:
            await probes.stop()


def _first_request(card: Card) -> tuple[str, dict[str, object]]:
    if card.encoder is None:
        # Left to its defaults, a small model may ramble until its context is full.
        limits = {"temperature": 0.3, "max_tokens": 100}
        messages = [{"role": "user", "content": "Tell me a joke"}]
        return "/v1/chat/completions", {"messages": messages, **limits}
    if card.encoder.task == "embed":
        return "/v1/embeddings", {"input": "Hello"}
    if card.encoder.width > 1:
        return "/classify", {"input": "Hello"}
    return "/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats purr", "In France"]}


async def _announce(
    gateway: GatewayService, listener: socket.socket, settings: GatewaySettings
) -> None:
    while gateway.missing():  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    card, url = gateway.cards()[0], url_of(listener)
    model = card.model
    if settings.log_format == "json":
        log.info("Serving %s at %s/v1", model, url)
        return
    route, body = _first_request(card)
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    print(
        f"\nServing {model} at {url}/v1. Open {url}/ in a browser, or try:\n\n"
        f"  curl {url}{route} -H 'Content-Type: application/json'{key} "
        f"-d {shlex.quote(json.dumps({'model': model, **body}))}\n",
        flush=True,
    )
