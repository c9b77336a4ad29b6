"""Wires the gateway's parts to one another and to its socket, and runs them until a signal."""

import asyncio
import gc
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import TYPE_CHECKING

from stanchion.banner import announce
from stanchion.shutdown import first_of, run_until_signal
from stanchion_gateway.batches.archive import Archive
from stanchion_gateway.batches.results import answer_observed
from stanchion_gateway.batches.runner import BatchRunner
from stanchion_gateway.conversations.requests import Conversations
from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.dispatch.usage import usage_page
from stanchion_gateway.http.app import create_app
from stanchion_gateway.http.tls import ServerTls
from stanchion_gateway.keys.keyring import Keyring
from stanchion_gateway.keys.named_keys import NamedKeys
from stanchion_gateway.pipeline.access_log import AccessLog
from stanchion_gateway.pipeline.metering import Meter
from stanchion_gateway.pipeline.observation import Observer
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.storage.cell import StoredCell
from stanchion_gateway.storage.choice import open_storage
from stanchion_shared.bus import Bus
from stanchion_shared.hints import Hints
from stanchion_shared.service.base import Service
from stanchion_shared.service.file_watch import POLL_S
from stanchion_shared.service.http import HttpServer, url_of
from stanchion_shared.service.metrics_page import RenderMetrics, render_gathered, render_local
from stanchion_shared.service.probes import serve_probes

if TYPE_CHECKING:
    from stanchion.model_host import ModelHost

log = logging.getLogger(__name__)

_CONNECTION_S = 2.0


async def serve_api(
    bus: Bus,
    hints: Hints,
    listener: socket.socket,
    settings: GatewaySettings,
    host: "ModelHost | None" = None,
    behind: Sequence[Service] = (),
) -> None:
    """`host` and `behind` are the workers and the other services, if this process has them."""
    storage = open_storage(bus, settings)
    # With the workers in this process, a restart goes back to the flags, as it does for models.
    adapters = None if host else StoredCell(storage, "adapters.loaded")
    gateway, keyring = GatewayService(bus, settings, adapters), Keyring.of(settings)
    tls = ServerTls(settings) if settings.ssl_certfile else None
    scheme = "https" if tls else "http"
    url = f"{scheme}://localhost" if settings.uds else url_of(listener, scheme)
    log.info("Listening on %s", settings.uds or url)
    if names := keyring.plain_names:
        log.info("The keys given as flags are called, in order, %s", ", ".join(names))
    metrics = _metrics(gateway, host, behind, settings)

    async def whole_page() -> bytes:
        return await metrics() + usage_page(gateway.usage)

    async with AsyncExitStack() as stack:
        # Unlike the API's port, this one needs no key and stays open to the end of a drain.
        if settings.probe_port:
            stack.push_async_callback(serve_probes(gateway, whole_page, settings).stop)
        if access_log := AccessLog(settings.access_log) if settings.access_log else None:
            stack.callback(access_log.close)
        stack.push_async_callback(storage.close)
        refreshes = [tls.refresh] if tls else []
        if settings.keys_file:
            named_keys = NamedKeys(settings.keys_file, keyring, storage, gateway.registry)
            await first_of([_connected(bus)], _CONNECTION_S)  # for the storage, which knows them
            await named_keys.refresh()
            refreshes.append(named_keys.refresh)

        archive = Archive(storage, settings.max_stored_bytes)
        meter = Meter(keyring, hints, gateway.usage)
        pipeline = Pipeline(gateway, settings, meter, archive.read_file)
        if host:
            host.pipeline = pipeline
        observer = Observer(gateway.tracer, gateway.registry, access_log)
        conversations = Conversations(pipeline, observer, hints, storage, archive.quota)
        app = create_app(conversations, archive, observer, metrics, host)
        http = HttpServer(app, listener, tls.context if tls else None)
        stack.push_async_callback(http.stop)
        stack.push_async_callback(gateway.stop)
        post = partial(answer_observed, observer, conversations)
        batches = BatchRunner(archive, post, settings, keyring)
        conversations.background.watch(keyring)

        @stack.push_async_callback
        async def stop_stored_work() -> None:
            """Another gateway, or the next start, carries on with it."""
            await conversations.background.stop()
            await batches.stop()

        async def drain() -> None:
            await gateway.drain()
            if host:
                host.abandon_loads()
            await stop_stored_work()
            await http.drain()

        await gateway.start()
        for refresh in refreshes:
            gateway.spawn(_keep_fresh(refresh))
        gateway.spawn(announce(gateway, url + settings.root_path, settings))
        gc.freeze()  # or every full collection would walk all that was imported, stalling streams
        failures = [service.wait_for_failure() for service in (gateway, *behind)]
        failures += [host.wait_for_failure()] if host else []
        await run_until_signal(failures, drain, settings.drain_timeout)


def _metrics(
    gateway: GatewayService,
    host: "ModelHost | None",
    behind: Sequence[Service],
    settings: GatewaySettings,
) -> RenderMetrics:
    if host:
        return lambda: render_local([*host.workers, *behind, gateway])
    if settings.gather_metrics:
        return partial(render_gathered, gateway)
    return partial(render_local, [gateway])


async def _connected(bus: Bus) -> None:
    while not bus.is_connected:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def _keep_fresh(refresh: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(POLL_S)
        try:
            await refresh()
        except Exception:  # or no key could be removed again
            log.exception("Rereading a file failed")
