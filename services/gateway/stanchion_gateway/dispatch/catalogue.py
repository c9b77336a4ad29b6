"""The models that the gateway offers."""

from collections.abc import Callable

from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.messages import Heartbeat, Load

_REMEMBERED_S = 600.0


class Catalogue:
    """A model stays listed for a while after its last worker, so requests wait for the next."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._seen_at: dict[str, float] = {}
        self.cards: dict[str, Card] = {}
        self.loading: set[str] = set()
        self.ready: set[tuple[str, str]] = set()  # the model and assets of each worker that is

    def update(self, workers: list[Heartbeat]) -> None:
        self.loading = {w.model for w in workers if w.model and w.state == "loading"}
        ready = [w.card for w in workers if w.card and w.state == "ready"]
        self.ready = {(card.model, card.assets_id) for card in ready}
        # Last wins: the longest sequences, and among equals the same card in every gateway.
        for card in sorted(ready, key=lambda card: (card.max_sequence_tokens, card.boot_id)):
            self.cards[card.model] = card
        for worker in workers:
            if worker.model in self.cards:
                self._seen_at[worker.model] = self._clock()
        for model in [m for m, at in self._seen_at.items() if self._clock() - at > _REMEMBERED_S]:
            del self._seen_at[model], self.cards[model]


def total_load(loads: list[Load]) -> Load:
    return Load(
        **{name: sum(getattr(load, name) for load in loads) for name in Load.__struct_fields__}
    )
