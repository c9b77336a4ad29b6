"""/v1/responses/ID: the responses that are kept, and the streams of those in the background."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from stanchion_gateway.conversations.requests import Conversations, Queued
from stanchion_gateway.conversations.stored import StoredResponse
from stanchion_gateway.http.access import tenant_of
from stanchion_gateway.http.body import json_response
from stanchion_gateway.http.delivery import MAX_SILENCE_S, STREAM_HEADERS, reply_headers
from stanchion_gateway.http.listing import list_items
from stanchion_gateway.protocols.adapter import Writer
from stanchion_gateway.protocols.responses.event_stream import EventStream
from stanchion_gateway.protocols.responses.ids import not_found
from stanchion_gateway.protocols.shapes import Shape, validate
from stanchion_shared.errors import RequestError, unavailable

_LEAVING = "This gateway is shutting down. The response goes on; resume it with starting_after."


class _Query(Shape):
    stream: bool = False
    starting_after: Annotated[int, Field(ge=-1, lt=2**63)] = -1


def response_routes(conversations: Conversations) -> APIRouter:
    router = APIRouter(tags=["Responses"])

    @router.get("/v1/responses/{response_id}")
    async def get_response(http: Request, response_id: str) -> Response:
        """With `stream`, a background response's events, after the number `starting_after`."""
        kept, query = conversations.of(tenant_of(http)), validate(_Query, dict(http.query_params))
        if not query.stream:
            return json_response(await kept.get(response_id))
        record = await kept.background(response_id, "streamed again")
        return _stream(conversations, record, query.starting_after + 1)

    @router.delete("/v1/responses/{response_id}")
    async def delete_response(http: Request, response_id: str) -> Response:
        await conversations.of(tenant_of(http)).delete(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    @router.post("/v1/responses/{response_id}/cancel")
    async def cancel_response(http: Request, response_id: str) -> Response:
        """One that has ended is returned as it is."""
        return json_response(await conversations.of(tenant_of(http)).cancel(response_id))

    @router.get("/v1/responses/{response_id}/input_items")
    async def list_input_items(http: Request, response_id: str) -> Response:
        if (items := await conversations.of(tenant_of(http)).input_items(response_id)) is None:
            raise not_found("response", response_id)
        return list_items(http, items, default_limit=20)

    return router


def queued_response(conversations: Conversations, queued: Queued) -> Response:
    if queued.is_streamed:
        return _stream(conversations, queued.record, 0, queued.warning)
    return json_response(queued.response, headers=reply_headers(queued.record.id, queued.warning))


def _stream(
    conversations: Conversations, record: StoredResponse, num_seen: int, warning: str = ""
) -> Response:
    headers = STREAM_HEADERS | reply_headers(record.id, warning)
    return StreamingResponse(_follow(conversations, record, num_seen), headers=headers)


async def _follow(
    conversations: Conversations, record: StoredResponse, num_seen: int
) -> AsyncIterator[bytes]:
    patience_s, sent_at = conversations.pipeline.settings.queue_timeout, time.monotonic()
    news = conversations.of(record.tenant).events(record, num_seen, patience_s)
    try:
        async with aclosing(news):
            async for events in news:
                if conversations.background.is_stopped:
                    raise unavailable(_LEAVING, code="shutting_down")
                if events or time.monotonic() - sent_at > MAX_SILENCE_S:
                    yield "".join(events).encode() or Writer.keep_alive
                    num_seen, sent_at = num_seen + len(events), time.monotonic()
    except RequestError as error:
        # It is the stream's and not the response's, so it repeats the number to resume after.
        stream = EventStream(num_seen - 1)
        stream.emit_error(error.problem)
        yield stream.take()
