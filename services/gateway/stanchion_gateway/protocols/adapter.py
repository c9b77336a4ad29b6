"""What a protocol provides: bodies that become tasks, and writers of what those yield."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import msgspec
import pydantic_core

from stanchion_gateway.json_input import parse_json, too_large
from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.encoder_plan import Encoded
from stanchion_gateway.pipeline.events import Usage, list_ignored
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.plan import Plan
from stanchion_gateway.pipeline.stages import Pipeline, offload
from stanchion_gateway.pipeline.tasks import Caller, EncoderTask, GenerationTask, PromptTask
from stanchion_gateway.protocols.errors import error_body
from stanchion_gateway.protocols.shapes import Shape, validate
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import Problem, RequestError

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode

# Less than these is handled faster than a thread is woken.
INLINE_BYTES = 2**16
_INLINE_VALUES = 2**14
_MAX_ARGUMENT_DEPTH = 200


def named_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


def parsed_arguments(arguments: str) -> object:
    """For a reply that holds them as JSON. Of a call that was cut short, those that are whole."""
    with suppress(RequestError):
        return parse_json(arguments, max_depth=_MAX_ARGUMENT_DEPTH)
    with suppress(ValueError):
        return pydantic_core.from_json(arguments, allow_partial=True)
    return {}


class Writer(ABC):
    """Renders one task's events, as a whole reply or as server-sent events."""

    id_prefix: ClassVar[str]
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.id = self.id_prefix + secrets.token_hex(16)
        self.created = int(time.time())

    @abstractmethod
    def reply(self, answers: list[Delta], usage: Usage) -> Json: ...

    @abstractmethod
    def events(self, deltas: list[Delta], usage: Callable[[], Usage]) -> bytes:
        """Empty if the deltas hold nothing to send yet."""

    @abstractmethod
    def last_events(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def error_events(self, problem: Problem) -> bytes: ...

    async def save(self, usage: Usage) -> str:
        """Runs before the client learns that the answer is whole, and may return a warning."""
        return ""


class Reply(NamedTuple):
    status: int
    request_id: str
    body: bytes  # JSON, on one line
    warning: str = ""


class Generate(NamedTuple):
    task: GenerationTask
    writer: Callable[[Plan], Writer]

    async def reply(self, pipeline: Pipeline, caller: Caller) -> Reply:
        writer = self.writer(plan := await pipeline.plan(self.task, caller))
        async with pipeline.start(plan, writer.id) as run:
            answers = await run.read_all()
        # They may be those of many long prompts.
        is_slow = self.task.logprobs is not None or self.task.prompt_logprobs is not None
        usage = run.usage()
        body = await offload(lambda: encode(writer.reply(answers, usage)), is_slow)
        warning = f"{await writer.save(usage)} {run.warning}".strip()
        return Reply(200, writer.id, body, warning)


class Encode(NamedTuple):
    task: EncoderTask
    write: Callable[[str, Encoded], Json]  # given the request's id

    async def reply(self, pipeline: Pipeline, caller: Caller) -> Reply:
        id_ = f"{self.task.operation}-{secrets.token_hex(16)}"
        encoded = await pipeline.encode(self.task, caller, id_)
        is_slow = encoded.rows.size > _INLINE_VALUES
        body = await offload(lambda: encode(self.write(id_, encoded)), is_slow)
        return Reply(200, id_, body, encoded.plan.warning)


class Tokenize(NamedTuple):
    task: PromptTask
    write: Callable[[Model, list[int]], Json]

    async def reply(self, pipeline: Pipeline, caller: Caller) -> Reply:
        model, ids, ignored = await pipeline.tokenize(self.task, caller)
        body = await offload(lambda: encode(self.write(model, ids)), len(ids) > _INLINE_VALUES)
        return Reply(200, "", body, list_ignored(ignored))


Work = Generate | Encode | Tokenize  # a task, with the way back into its protocol


class Body(Shape):
    @abstractmethod
    def translate(self, max_depth: int) -> Work:
        """`max_depth` is for JSON that a field holds as text."""


class Endpoint(NamedTuple):
    name: str  # for /docs, as are the description and the tag
    paths: list[str]
    bodies: list[type[Body]]  # of two, the first is for a body that has `messages`
    description: str = ""
    tag: str = "Text"
    in_batches: bool = False
    error_body: Callable[[Problem], Json] = error_body
    id_header: str = "x-request-id"  # where its clients look, which is sent beside that one

    def parse(self, source: bytes, settings: GatewaySettings) -> tuple[Json, Body]:
        """The body as it was sent, and as it was understood."""
        if len(source) > settings.max_body_bytes:
            raise too_large(settings.max_body_bytes)
        depth, num_values = settings.max_json_depth, settings.max_json_values
        value = parse_json(source, max_depth=depth, max_values=num_values)
        is_chat = isinstance(value, dict) and value.get("messages") is not None
        return value, validate(self.bodies[0 if is_chat else -1], value)

    async def read(self, source: bytes, settings: GatewaySettings) -> Work:
        return await offload(
            lambda: self.parse(source, settings)[1].translate(settings.max_json_depth),
            len(source) > INLINE_BYTES,
        )
