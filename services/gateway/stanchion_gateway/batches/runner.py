"""Finds the batches that no gateway is running, and runs them here.

A gateway computes only for the keys that it lets in. It leaves other batches to a gateway that has
their key, but ends those that are cancelled or out of time, which needs no computing.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from dataclasses import replace
from functools import partial

from stanchion_gateway.batches.archive import Archive
from stanchion_gateway.batches.job import BatchJob
from stanchion_gateway.batches.lines import RequestLine
from stanchion_gateway.batches.records import Batch
from stanchion_gateway.dispatch.adapter_pins import AdapterPins
from stanchion_gateway.protocols.adapter import Reply
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.storage.base import ConflictError
from stanchion_gateway.storage.upkeep import EXPIRY_S, repeat
from stanchion_shared.errors import RequestError
from stanchion_shared.wire import subjects
from stanchion_shared.wire.adapters import NamedAdapter

log = logging.getLogger(__name__)

PostAs = Callable[[str, RequestLine], Awaitable[Reply]]

_SWEEP_S = 0.5
_MODEL_POLL_S = 1.0
_LEASE_SWEEPS = 12  # counted, not timed, so that clocks need not agree and an outage stops it
_MAX_JOBS_PER_TENANT = 4
_PAUSE_AFTER_BUG_S = 30.0


class BatchRunner:
    def __init__(
        self, archive: Archive, post: PostAs, settings: GatewaySettings, tenants: Container[str]
    ) -> None:
        self._id = subjects.new_id()
        self._archive = archive
        self._post = post
        self._settings = settings
        self._tenants = tenants
        self._jobs: dict[tuple[str, str], asyncio.Task[None]] = {}  # by tenant and batch id
        self._stalled: set[tuple[str, str]] = set()  # they wait for a model, and take no seat
        self._silences: dict[tuple[str, str], tuple[int, int]] = {}  # revision, and sweeps at it
        self._loops = [
            asyncio.create_task(repeat(self._sweep, _SWEEP_S)),
            asyncio.create_task(repeat(archive.expire, EXPIRY_S)),
        ]

    async def stop(self) -> None:
        """Gives its batches up, so that another gateway need not wait for their leases."""

        def release(batch: Batch) -> None:
            batch.runner = None if batch.runner == self._id else batch.runner

        held, tasks = list(self._jobs), [*self._loops, *self._jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        with suppress(RequestError, TimeoutError):
            async with asyncio.timeout(2):
                for tenant, batch_id in held:
                    await self._archive.batches.update(tenant, batch_id, release)

    async def _sweep(self) -> None:
        unfinished = await self._archive.unfinished()
        self._silences = {key: self._silences[key] for key in unfinished if key in self._silences}
        for key in unfinished:
            with suppress(RequestError):  # one that cannot be read must not hold up the others
                if key not in self._jobs and (found := await self._archive.batches.find(*key)):
                    await self._consider(*found)

    async def _consider(self, batch: Batch, revision: int) -> None:
        key = batch.tenant, batch.id
        last_revision, num_sweeps = self._silences.get(key, (revision, 0))
        num_sweeps = num_sweeps + 1 if revision == last_revision else 0
        self._silences[key] = revision, num_sweeps
        if batch.may_compute and batch.tenant not in self._tenants:
            if num_sweeps == _LEASE_SWEEPS:
                owner = "a key that this gateway lacks" if batch.tenant else "no key"
                log.warning("%s waits for a gateway that lets it in: it has %s", batch.id, owner)
            return
        if batch.runner not in (None, self._id) and num_sweeps < _LEASE_SWEEPS:
            return
        num_jobs = sum(tenant == batch.tenant for tenant, _ in self._jobs.keys() - self._stalled)
        if num_jobs >= _MAX_JOBS_PER_TENANT and batch.may_compute:
            return
        batch.runner = self._id
        if await self._archive.batches.replace(batch, revision):
            self._jobs[key] = asyncio.create_task(self._run(batch))
            self._jobs[key].add_done_callback(lambda _: self._jobs.pop(key))

    async def _await_model(self, batch: Batch, line: RequestLine) -> Reply:
        log.warning("%s is waiting for a worker with %s", batch.id, line.model)
        self._stalled.add(key := (batch.tenant, batch.id))
        try:
            while _lacks_model(reply := await self._post(batch.tenant, line)):  # noqa: ASYNC110
                await asyncio.sleep(_MODEL_POLL_S)
        finally:
            self._stalled.discard(key)
        return reply

    async def _save_pin(self, batch: Batch, found: NamedAdapter) -> NamedAdapter:
        def pin(stored: Batch) -> None:
            stored.adapters.setdefault(found.name, found)

        stored = await self._archive.batches.update(batch.tenant, batch.id, pin)
        return stored.adapters[found.name]

    async def _run(self, batch: Batch) -> None:
        asking = asyncio.Lock()
        pins = AdapterPins(batch.adapters.values(), partial(self._save_pin, batch))

        async def post(line: RequestLine) -> Reply:
            line = replace(line, pins=pins)
            # The server may since have been given another model, or a second one.
            if not line.names_model and len(batch.models) == 1:
                line = line.addressed_to(batch.models[0])
            reply = await self._post(batch.tenant, line)
            if not _lacks_model(reply) or line.model not in (*batch.models, *batch.aliases):
                return reply
            # After a restart, or while it is unloaded, a model is unknown. One line asks for all.
            is_first = not asking.locked()
            async with asking:
                return (
                    await self._await_model(batch, line) if is_first else reply._replace(status=503)
                )

        log.info("Running %s", batch.id)
        try:
            await BatchJob(self._archive, batch, post, self._settings).run()
            log.info("%s has ended", batch.id)
        except ConflictError:
            log.info("%s has a newer claim or commit than this gateway knew of", batch.id)
        except RequestError as error:
            log.warning("%s will carry on from its last commit. %s", batch.id, error)
        except Exception:
            log.exception("%s failed, and will be tried again", batch.id)
            await asyncio.sleep(_PAUSE_AFTER_BUG_S)


def _lacks_model(reply: Reply) -> bool:
    return reply.status == 404 and b'"code":"model_not_found"' in reply.body
