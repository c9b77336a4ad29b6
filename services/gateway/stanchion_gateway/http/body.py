"""A request's body, whatever content type it claims, and a response's."""

from collections.abc import Mapping

from fastapi import Request, Response

from stanchion_gateway.json_input import SPLIT_BODY, too_large
from stanchion_gateway.protocols.adapter import encode


async def read_body(request: Request, max_bytes: int, remedy: str = SPLIT_BODY) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > max_bytes:
        raise too_large(max_bytes, remedy)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large(max_bytes, remedy)
    return bytes(body)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, "application/json")
