"""Carries a task's answer to its client, and ends the task when the client leaves."""

import asyncio
import logging
import re
import time
from abc import ABC, abstractmethod

from fastapi import Response
from starlette.types import Receive, Scope, Send

from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.events import Run
from stanchion_gateway.pipeline.observation import current_observation
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_gateway.protocols.adapter import Generate, Work, Writer
from stanchion_gateway.protocols.errors import INTERNAL_ERROR
from stanchion_shared.errors import Problem, RequestError

log = logging.getLogger(__name__)

_UNPRINTABLE = re.compile("[^ -~]")
_MAX_WARNING = 2000
MAX_SILENCE_S = 3.0  # while tokens come that show nothing, as hidden thinking does
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


class UntilDisconnect(Response, ABC):
    """A response that does all its waiting as it is sent, where a disconnect interrupts it."""

    @abstractmethod
    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        delivery = asyncio.create_task(self.deliver(scope, receive, send))
        watch = asyncio.create_task(_wait_for_disconnect(receive))
        watch.add_done_callback(lambda _: delivery.cancel())
        try:
            await delivery  # which is cancelled too, if this task is
        except asyncio.CancelledError:
            if not watch.done():
                raise
        finally:
            watch.cancel()


class Delivery(UntilDisconnect):
    def __init__(self, pipeline: Pipeline, work: Work, caller: Caller, id_header: str) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._work = work
        self._caller = caller
        self._id_header = id_header

    async def deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        pipeline, work = self._pipeline, self._work
        if isinstance(work, Generate) and work.task.is_streamed:
            writer = work.writer(await pipeline.plan(work.task, self._caller))
            async with pipeline.start(writer.plan, writer.id) as run:
                await _stream(run, writer, send, self._headers_of(writer.id, run.warning))
        else:
            status, request_id, body, warning = await work.reply(pipeline, self._caller)
            response = Response(
                body, status, self._headers_of(request_id, warning), "application/json"
            )
            await response(scope, receive, send)

    def _headers_of(self, request_id: str, warning: str) -> dict[str, str]:
        own = {self._id_header: request_id} if request_id else {}
        return reply_headers(request_id, warning) | own


def reply_headers(request_id: str, warning: str) -> dict[str, str]:
    # It quotes the request, and proxies bound a reply's headers.
    warning = _UNPRINTABLE.sub(lambda char: ascii(char[0])[1:-1], warning)[:_MAX_WARNING].strip()
    named = {"x-request-id": request_id, "x-stanchion-warning": warning}
    return {name: value for name, value in named.items() if value}


async def begin_stream(send: Send, headers: dict[str, str]) -> None:
    raw = [(name.encode(), value.encode()) for name, value in (STREAM_HEADERS | headers).items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


def failure_in_stream(error: Exception) -> Problem:
    """Notes it, since the status has already been sent."""
    if not isinstance(error, RequestError):
        log.error("A request failed in mid-stream", exc_info=error)
    problem = error.problem if isinstance(error, RequestError) else INTERNAL_ERROR
    current_observation().problem = problem
    return problem


async def _stream(run: Run, writer: Writer, send: Send, headers: dict[str, str]) -> None:
    # The status waits for the first news, so that an early failure still gets its own.
    deltas = await run.read()
    await begin_stream(send, headers)
    events, sent_at = b"", time.monotonic()  # the events are those that have yet to be sent
    try:
        while not run.is_finished:
            events = await _render(deltas, run, writer) if deltas else writer.keep_alive
            if events or time.monotonic() - sent_at > MAX_SILENCE_S:
                body, events, sent_at = events or writer.keep_alive, b"", time.monotonic()
                await send({"type": "http.response.body", "body": body, "more_body": True})
            deltas = await run.read()
        events = await _render(deltas, run, writer)
        await writer.save(run.usage())
        events += writer.last_events(run.usage())
    except Exception as error:
        events += writer.error_events(failure_in_stream(error))
    await send({"type": "http.response.body", "body": events})


async def _render(deltas: list[Delta], run: Run, writer: Writer) -> bytes:
    if any(delta.prompt_logprobs for delta in deltas):  # a whole prompt's, at once
        return await asyncio.to_thread(writer.events, deltas, run.usage)
    return writer.events(deltas, run.usage)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
