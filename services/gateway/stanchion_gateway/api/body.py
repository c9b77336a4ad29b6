"""Reads a request's body, whatever content type it claims."""

from fastapi import Request

from stanchion_shared.errors import Problem, RequestError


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
