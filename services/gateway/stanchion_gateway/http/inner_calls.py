"""Sends a batch's line to the gateway's own app, so that it is served as any request is."""

import asyncio
import logging

import msgspec
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from stanchion_gateway.batches.lines import RequestLine
from stanchion_gateway.batches.results import Reply
from stanchion_gateway.http.access import vouch_for
from stanchion_gateway.http.errors import INTERNAL_ERROR, error_object
from stanchion_gateway.http.priority import BACKGROUND_HEADER

log = logging.getLogger(__name__)


async def post_within(app: ASGIApp, tenant: str, line: RequestLine) -> Reply:
    scope = {
        "type": "http",
        "method": "POST",
        "path": line.url,
        "query_string": b"",
        "headers": [BACKGROUND_HEADER],
    }
    vouch_for(scope, tenant)
    incoming = asyncio.Queue[Message]()
    incoming.put_nowait({"type": "http.request", "body": line.body})
    outgoing: list[Message] = []

    async def send(message: Message) -> None:
        outgoing.append(message)

    try:
        await app(scope, incoming.get, send)
        head, *parts = outgoing
    except Exception:
        log.exception("%s of a batch failed", line.name)
        return Reply(500, "", msgspec.json.encode({"error": error_object(INTERNAL_ERROR)}))
    request_id = Headers(raw=head["headers"]).get("x-request-id", "")
    return Reply(head["status"], request_id, b"".join(part["body"] for part in parts))
