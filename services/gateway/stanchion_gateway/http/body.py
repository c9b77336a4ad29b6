"""Reads a request's body, whatever content type it claims."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request

from stanchion_gateway.json_input import parse_json
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import Problem, RequestError

Parsed = TypeVar("Parsed")

_INLINE_BODY_BYTES = 2**16  # a smaller body is read faster than a thread is woken


async def read_request(
    http: Request, settings: GatewaySettings, interpret: Callable[[Any], Parsed]
) -> Parsed:
    """`interpret` is given the body's JSON value, off the event loop if that is large."""
    body = await read_body(http, settings.max_body_bytes)

    def parse() -> Parsed:
        depth, values = settings.max_json_depth, settings.max_json_values
        return interpret(parse_json(body, max_depth=depth, max_values=values))

    return parse() if len(body) <= _INLINE_BODY_BYTES else await asyncio.to_thread(parse)


async def read_body(request: Request, max_bytes: int) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise _too_large(max_bytes)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise _too_large(max_bytes)
    return bytes(body)


def _too_large(max_bytes: int) -> RequestError:
    message = (
        f"The request body is larger than {max_bytes} bytes; split the request, or start the "
        "server with a larger --max-body-bytes."
    )
    return RequestError(Problem(413, "request_too_large", message))
