"""Carries a job's answers to its client, and ends the job when the client leaves."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from stanchion_gateway.dispatch.fleet import Fleet
from stanchion_gateway.http.errors import INTERNAL_ERROR
from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.generation import Run, start
from stanchion_gateway.pipeline.observation import current_exchange
from stanchion_gateway.protocols.openai.choices import Writer, encode
from stanchion_shared.errors import RequestError
from stanchion_shared.telemetry.logs import current_request_id

logger = logging.getLogger(__name__)

_KEEP_ALIVE = b": keep-alive\n\n"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


class WhileConnected(Response, ABC):
    """A response that does its work as it is sent, where a disconnect interrupts it."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._deliver(scope, receive, send))
        watch = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    @abstractmethod
    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class Delivery(WhileConnected):
    """All the waiting, from `prepare` on, happens in here."""

    def __init__(self, fleet: Fleet, prepare: Callable[[], Awaitable[Writer]]) -> None:
        super().__init__()
        self._fleet = fleet
        self._prepare = prepare

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = await self._prepare()
        exchange, job = current_exchange(), writer.job
        exchange.job, exchange.request_id = job, writer.id
        current_request_id.set(writer.id)
        headers = {"x-request-id": writer.id}
        if job.warnings:
            headers["x-stanchion-warning"] = " ".join(job.warnings)
        try:
            async with start(self._fleet, job, writer.id) as run:
                exchange.run = run
                if job.request.stream:
                    return await _stream(run, writer, headers, send)
                answers = await run.read_all()
        except RequestError as error:
            raise RequestError(writer.explain(error.problem)) from None

        def spell() -> bytes:
            return encode(writer.reply(answers, run.usage()))

        # The logprobs of a batch of long prompts take too long to spell on the event loop.
        has_logprobs = job.specs[0].sampling.num_top_logprobs is not None
        body = await asyncio.to_thread(spell) if has_logprobs else spell()
        return await Response(body, 200, headers, "application/json")(scope, receive, send)


async def _stream(run: Run, writer: Writer, headers: dict[str, str], send: Send) -> None:
    # The status waits for the first news, so that an early failure still gets its own.
    deltas = await run.read()
    raw_headers = [(k.encode(), v.encode()) for k, v in (_STREAM_HEADERS | headers).items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
    try:
        while not run.is_finished:
            if events := await _spell(deltas, run, writer) if deltas else _KEEP_ALIVE:
                await send({"type": "http.response.body", "body": events, "more_body": True})
            deltas = await run.read()
        events = await _spell(deltas, run, writer) + writer.last_events(run.usage())
    except RequestError as error:
        current_exchange().problem = error.problem
        events = writer.error_events(writer.explain(error.problem))
    except Exception:
        logger.exception("A request failed in mid-stream")
        current_exchange().problem = INTERNAL_ERROR
        events = writer.error_events(INTERNAL_ERROR)
    await send({"type": "http.response.body", "body": events})


async def _spell(deltas: list[Delta], run: Run, writer: Writer) -> bytes:
    if any(delta.prompt_logprobs for delta in deltas):  # a whole prompt's, at once
        return await asyncio.to_thread(writer.events, deltas, run.usage)
    return writer.events(deltas, run.usage)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
