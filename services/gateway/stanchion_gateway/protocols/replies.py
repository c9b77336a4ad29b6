"""Takes a body through the pipeline to its whole reply, for a client or for a batch."""

import asyncio
import secrets
from collections.abc import Callable
from typing import NamedTuple, TypeVar, assert_never

from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_gateway.protocols.adapter import Encode, Endpoint, Generate, Tokenize, Work, encode

Result = TypeVar("Result")

# Less than these is handled faster than a thread is woken.
_INLINE_BODY_BYTES = 2**16
_INLINE_VALUES = 2**14


class Reply(NamedTuple):
    status: int
    request_id: str
    body: bytes  # JSON, on one line
    warning: str = ""


async def read_work(pipeline: Pipeline, endpoint: Endpoint, source: bytes) -> Work:
    is_slow = len(source) > _INLINE_BODY_BYTES
    return await _compute(lambda: endpoint.read(source, pipeline.settings), is_slow)


async def whole_reply(pipeline: Pipeline, work: Work, caller: Caller) -> Reply:
    match work:
        case Generate():
            return await _generate(pipeline, work, caller)
        case Encode():
            return await _encode(pipeline, work, caller)
        case Tokenize():
            model, token_ids = await pipeline.tokenize(work.task)
            is_slow = len(token_ids) > _INLINE_VALUES
            return Reply(
                200, "", await _compute(lambda: encode(work.write(model, token_ids)), is_slow)
            )
        case _:
            assert_never(work)


async def _generate(pipeline: Pipeline, work: Generate, caller: Caller) -> Reply:
    plan = await pipeline.plan(work.task, caller)
    writer = work.writer(plan)
    async with pipeline.start(plan, writer.id) as run:
        answers = await run.read_all()
    is_slow = work.task.logprobs is not None  # they may be those of many long prompts
    body = await _compute(lambda: encode(writer.reply(answers, run.usage())), is_slow)
    return Reply(200, writer.id, body, plan.warning)


async def _encode(pipeline: Pipeline, work: Encode, caller: Caller) -> Reply:
    request_id = f"{work.task.operation}-{secrets.token_hex(16)}"
    plan, rows = await pipeline.encode(work.task, caller, request_id)
    is_slow = rows.size > _INLINE_VALUES
    body = await _compute(lambda: encode(work.write(request_id, plan, plan.finish(rows))), is_slow)
    return Reply(200, request_id, body, plan.warning)


async def _compute(result: Callable[[], Result], is_slow: bool) -> Result:
    return await asyncio.to_thread(result) if is_slow else result()
