"""What the rest of the gateway needs from the side that faces the bus."""

from collections.abc import Sequence
from typing import Protocol

from stanchion_gateway.dispatch.generation import Generation
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import Heartbeat, Load, State
from stanchion_shared.wire.sequences import GrammarSpec, SequenceSpec


class Fleet(Protocol):
    """Everything behind the gateway. Any coroutine here may raise `RequestError`."""

    state: State  # the gateway's own

    def missing(self) -> list[str]:
        """What keeps a request from being served now. Empty means healthy."""

    def cards(self) -> list[Card]:
        """For each model, that of the worker that takes the longest sequences."""

    def members(self) -> list[Heartbeat]:
        """The latest word from every service that is alive."""

    def loads(self) -> dict[str, Load]:
        """By model, summed over its workers and its queue."""

    async def model(self, name: str | None) -> tuple[Card, ModelAssets]:
        """None names the only model. Waits while a worker loads; an unknown name is a 404."""

    async def generate(
        self, card: Card, specs: Sequence[SequenceSpec], id_: str, tenant: str, is_background: bool
    ) -> Generation:
        """Returns once the grammar, which all the specs share, has compiled and they are admitted.

        So a refused schema or a full queue is raised here, before a response has begun.
        """

    async def check_answer(self, spec: GrammarSpec, text: str) -> str | None:
        """How a finished answer violates its JSON schema, or None if it is valid."""
