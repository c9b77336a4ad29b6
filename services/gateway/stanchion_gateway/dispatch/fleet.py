"""What the HTTP side of the gateway needs from the side that faces the bus."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import Heartbeat, Load
from stanchion_shared.wire.sequences import FinishReason, GrammarSpec, SequenceSpec, TokenLogprobs

# What is started while this is set gives way to other requests, and may wait without limit.
in_background: ContextVar[bool] = ContextVar("in_background", default=False)


@dataclass(frozen=True)
class ServedModel:
    card: Card  # of the worker that takes the longest sequences
    assets: ModelAssets


@dataclass(slots=True)
class Update:
    """What a sequence has yielded since it was last read. Nothing is ever repeated."""

    index: int  # into the specs that the generation was started with
    token_ids: list[int]  # a final stop token included
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one per token, if asked for
    prompt_logprobs: list[TokenLogprobs] | None = None  # in the first update; from token 1 on
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    vector: bytes = b""  # an encoder's result, in the sequence's only update
    fingerprints: frozenset[str] = frozenset()  # of the workers that computed it


class Generation(Protocol):
    """The running sequences of one request. Failures behind the gateway show only as pauses."""

    @property
    def is_finished(self) -> bool:
        """Whether every sequence has been read to its end, or stopped."""

    async def read(self) -> list[Update]:
        """Waits for news, and raises `RequestError` if the request has failed.

        Returns an empty list after a few quiet seconds, which is the time for a keep-alive.
        """

    def stop(self, index: int) -> None:
        """Ends one sequence early, as at a stop string. It yields no further update."""

    def close(self) -> None:
        """Frees whatever still runs. Must be called, and may be called twice."""


class Fleet(Protocol):
    """Everything behind the gateway. Any coroutine here may raise `RequestError`."""

    @property
    def is_ready(self) -> bool:
        """Started, and not draining."""

    def missing(self) -> list[str]:
        """What keeps a request from being served now. Empty means healthy."""

    def cards(self) -> list[Card]:
        """One for each model that is served."""

    def members(self) -> list[Heartbeat]:
        """The latest word from every service that is alive."""

    def loads(self) -> dict[str, Load]:
        """By model, summed over its workers and its queue."""

    async def model(self, name: str | None) -> ServedModel:
        """None names the only model. Waits while a worker loads; an unknown name is a 404."""

    async def generate(
        self, model: ServedModel, specs: Sequence[SequenceSpec], *, tenant: str, request_id: str
    ) -> Generation:
        """Returns once the grammar has compiled and the request is admitted.

        So a refused schema or a full queue is raised here, before a response has begun. All the
        specs have the same grammar. `tenant` is an opaque name for the API key, or empty.
        """

    async def check_answer(self, spec: GrammarSpec, text: str) -> str | None:
        """How a finished answer violates its JSON schema, or None if it is valid."""
