"""Gets a line's result, and spells it as OpenAI does."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec

from stanchion_gateway.batches.lines import BrokenLine, Line, RequestLine
from stanchion_gateway.batches.pacing import BUSY_STATUSES, pauses


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    request_id: str
    body: bytes  # JSON, on one line


@dataclass(frozen=True, slots=True)
class Result:
    key: int  # of the input line
    text: bytes  # with its newline
    has_failed: bool


Post = Callable[[RequestLine], Awaitable[Reply]]


async def settle(line: Line, post: Post) -> Result:
    """A busy server is asked again for as long as it takes."""
    if isinstance(line, BrokenLine):
        return unanswered(line, line.code, line.message)
    pause = pauses()
    while (reply := await post(line)).status in BUSY_STATUSES:  # noqa: ASYNC110
        await asyncio.sleep(next(pause))
    response = {
        "status_code": reply.status,
        "request_id": reply.request_id,
        "body": msgspec.Raw(reply.body),
    }
    return Result(line.key, _spell(line, response, None), reply.status != 200)


def unanswered(line: Line, code: str, message: str) -> Result:
    error = {"code": code, "message": message, "line": line.number}
    return Result(line.key, _spell(line, None, error), has_failed=True)


def _spell(line: Line, response: object, error: object) -> bytes:
    fields = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
    return msgspec.json.encode(fields) + b"\n"
