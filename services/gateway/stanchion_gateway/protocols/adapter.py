"""What a protocol provides: bodies that become tasks, and writers of what those yield."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import msgspec

from stanchion_gateway.json_input import parse_json, too_large
from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.encoder_plan import EncoderPlan, Vectors
from stanchion_gateway.pipeline.events import Usage
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.plan import Plan
from stanchion_gateway.pipeline.tasks import GenerationTask, PoolingTask, PromptTask, ScoreTask
from stanchion_gateway.protocols.errors import error_body
from stanchion_gateway.protocols.validation import Shape, validate
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import Problem

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode


class Writer(ABC):
    """Renders one task's events, as a whole reply or as server-sent events."""

    id_prefix: ClassVar[str]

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


class Generate(NamedTuple):
    task: GenerationTask
    writer: Callable[[Plan], Writer]


class Encode(NamedTuple):
    task: PoolingTask | ScoreTask
    write: Callable[[str, EncoderPlan, Vectors], Json]  # given the request's id


class Tokenize(NamedTuple):
    task: PromptTask
    write: Callable[[Model, list[int]], Json]


Work = Generate | Encode | Tokenize  # a task, with the way back into its protocol


class Body(Shape):
    @abstractmethod
    def translate(self, max_depth: int) -> Work:
        """`max_depth` is for JSON that a field holds as text."""


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    paths: list[str]
    bodies: list[type[Body]]  # of two, the first is for a body that has `messages`
    in_batches: bool = False
    error_body: Callable[[Problem], Json] = error_body
    # For /docs.
    name: str
    tag: str = "Text"
    description: str = ""

    def read(self, source: bytes, settings: GatewaySettings) -> Work:
        if len(source) > settings.max_body_bytes:
            raise too_large(settings.max_body_bytes)
        max_depth = settings.max_json_depth
        value = parse_json(source, max_depth=max_depth, max_values=settings.max_json_values)
        is_chat = isinstance(value, dict) and value.get("messages") is not None
        return validate(self.bodies[0 if is_chat else -1], value).translate(max_depth)
