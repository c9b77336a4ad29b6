"""Gets a line's result, and renders it as OpenAI does."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from stanchion_gateway.batches.lines import BrokenLine, Line, RequestLine
from stanchion_gateway.batches.pacing import BUSY_STATUSES, pauses
from stanchion_gateway.batches.usage import TokenCounts, count_tokens
from stanchion_gateway.conversations.requests import Conversations
from stanchion_gateway.pipeline.observation import Observer, current_observation
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_gateway.protocols.adapter import Reply
from stanchion_gateway.protocols.errors import INTERNAL_ERROR
from stanchion_gateway.protocols.registry import BY_PATH
from stanchion_shared.errors import RequestError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Result:
    key: int  # of the input line
    text: bytes  # with its newline
    has_failed: bool
    usage: TokenCounts = field(default_factory=TokenCounts)


Post = Callable[[RequestLine], Awaitable[Reply]]


async def answer_line(
    pipeline: Pipeline, tenant: str, line: RequestLine, conversations: Conversations | None = None
) -> Reply:
    """What the line's endpoint would reply to its body, as background work."""
    endpoint, caller = BY_PATH[line.url], Caller(tenant, is_background=True, pins=line.pins)
    try:
        if conversations:
            work = await conversations.read_line(endpoint, line.body, caller)
        else:
            work = await endpoint.read(line.body, pipeline.settings)
        return await work.reply(pipeline, caller)
    except RequestError as error:
        problem = error.problem
    except Exception:
        log.exception("%s of a batch failed", line.name)
        problem = INTERNAL_ERROR
    current_observation().problem = problem
    return Reply(problem.status, "", msgspec.json.encode(endpoint.error_body(problem)))


async def answer_observed(
    observer: Observer, conversations: Conversations, tenant: str, line: RequestLine
) -> Reply:
    with observer.observe(line.url, {}) as seen:
        reply = await answer_line(conversations.pipeline, tenant, line, conversations)
        seen.status, seen.is_complete = reply.status, True
    return reply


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
    text = _render(line, response, None)
    if reply.status != 200:
        return Result(line.key, text, has_failed=True)
    return Result(line.key, text, has_failed=False, usage=count_tokens(reply.body))


def unanswered(line: Line, code: str, message: str) -> Result:
    error = {"code": code, "message": message, "line": line.number}
    return Result(line.key, _render(line, None, error), has_failed=True)


def _render(line: Line, response: object, error: object) -> bytes:
    fields = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
    return msgspec.json.encode(fields) + b"\n"
