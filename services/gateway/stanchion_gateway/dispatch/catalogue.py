"""The models that the gateway offers, and the names by which they are called."""

import math
from collections.abc import Callable, Collection

from stanchion_gateway.dispatch.loaded_adapters import Adapters, Changes, changed
from stanchion_shared.errors import Problem, RequestError, bad_request
from stanchion_shared.wire.adapters import ADAPTERS, NamedAdapter
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.messages import Heartbeat, Load

_REMEMBERED_S = 600.0
_MAX_LISTED = 20  # adapters, in an error


class Catalogue:
    """A model whose workers die stays listed for a while, so that requests wait for the next.

    One whose workers were told to stop goes at once, unless it is `expected` back.
    """

    def __init__(self, clock: Callable[[], float], expected: Collection[str] = ()) -> None:
        self._clock = clock
        self._expected = frozenset(expected)
        self._seen_at: dict[str, float] = {}
        self._aliases: dict[str, tuple[str, ...]] = {}  # by model, of every one that is known
        self._stopped: set[str] = set()
        self._staying: dict[str, str] = {}  # the model of each worker that was not told to stop
        self._lost_at: dict[str, float] = {}  # by model, until a new worker comes
        self._adapters: dict[str, Adapters] = {}  # of --lora-modules, by each model that takes any
        self._coming_adapters: set[str] = set()  # the names of those, while their workers load
        self.withdrawn: set[str] = set()  # by the process that is about to stop their workers
        self.cards: dict[str, Card] = {}  # also of those that only finish their work
        self.loading: set[str] = set()
        self.ready: set[tuple[str, str]] = set()  # the model and assets of each worker that is

    def note_stop(self, worker: Heartbeat) -> None:
        """Given its last heartbeat before it said so. `update` must follow."""
        self._staying.pop(worker.sender, None)
        if (model := worker.model) is None:
            return
        may_return = model in self._expected or worker.state == "failed" or self._lacks_one(model)
        if model in self.withdrawn or not may_return:
            self._stopped.add(model)

    def update(self, workers: list[Heartbeat]) -> None:
        self.loading = {w.model for w in workers if w.model and w.state == "loading"}
        ready = [w.card for w in workers if w.card and w.state == "ready"]
        self.ready = {(card.model, card.assets_id) for card in ready}
        # Last wins: the longest sequences, and among equals the same card in every gateway.
        ready.sort(key=lambda card: (card.max_sequence_tokens, card.boot_id))
        for card in ready:
            self.cards[card.model] = card
        present: dict[str, dict[str, None]] = {}
        self._note_losses(workers)
        for worker in workers:
            if worker.state == "draining":
                self.note_stop(worker)
            if worker.model:
                present.setdefault(worker.model, {}).update(dict.fromkeys(worker.aliases))
        self._stopped -= {w.model for w in workers if w.state != "draining"}
        for model, aliases in present.items():
            self._seen_at[model], self._aliases[model] = self._clock(), tuple(aliases)
        for model in self._seen_at.keys() - present.keys():
            is_remembered = self._clock() - self._seen_at[model] <= _REMEMBERED_S
            if self.is_stopped(model) or model not in self.cards or not is_remembered:
                del self._seen_at[model], self._aliases[model]
                self.cards.pop(model, None)
        self._update_adapters(ready)
        loading = (worker for worker in workers if worker.state == "loading")
        self._coming_adapters = {name for worker in loading for name in worker.adapter_names}

    def is_stopped(self, model: str) -> bool:
        return model in self._stopped

    def offered(self, allowed: Collection[str] | None = None) -> dict[str, tuple[str, ...]]:
        """Each model's aliases, even while it loads. `allowed` may have any of its names."""
        return {
            model: aliases
            for model, aliases in self._aliases.items()
            if model not in self._stopped and model not in self.withdrawn
            if allowed is None or any(name in allowed for name in (model, *aliases))
        }

    def is_model(self, name: str) -> bool:
        return any(name in (model, *aliases) for model, aliases in self.offered().items())

    def takes_adapters(self, model: str) -> bool:
        return model in self._adapters

    def configured_adapters(self) -> Adapters:
        """Those of `--lora-modules`. Of models that share a name for one, the first has it."""
        models = sorted(self._adapters.keys() & self.offered().keys(), reverse=True)
        return {name: each for model in models for name, each in self._adapters[model].items()}

    def adapters(self, changes: Changes, allowed: Collection[str] | None = None) -> Adapters:
        """Those that take requests. `allowed` must name one itself: it may be someone's own."""
        offered = self.offered()
        taken = {name for model, aliases in offered.items() for name in (model, *aliases)}
        return {
            name: each
            for name, each in changed(self.configured_adapters(), changes).items()
            if name not in taken and each.base in offered and self.takes_adapters(each.base)
            if allowed is None or name in allowed
        }

    def is_loading_adapter(self, name: str, changes: Changes) -> bool:
        """Whether it names an adapter of a model that is loading."""
        if (change := changes.get(name)) and change.loaded:
            return change.loaded.base in self.loading
        return name in self._coming_adapters

    def resolve(
        self,
        name: str | None,
        allowed: Collection[str] | None,
        has_heard_all: bool,
        adapters: Collection[str] = (),
    ) -> str | None:
        """The model's own name. None means that it may yet come: services start in any order.

        `adapters` are only for an error to list.
        """
        offered = self.offered(allowed)
        if name in offered:
            return name
        matches = [model for model, aliases in offered.items() if name is None or name in aliases]
        if len(matches) == 1 or (matches and name is not None):
            return min(matches)
        if not has_heard_all or not (self._aliases or self._stopped):
            return None
        if name in self._expected and (allowed is None or name in allowed):
            return None
        listed = ", ".join([*sorted(offered), *sorted(adapters)[:_MAX_LISTED]]) or "none"
        served = f"this server has {listed}" if allowed is None else f"this key may use {listed}"
        if matches or (name is None and adapters):
            raise bad_request(f"model is required; {served}", param="model")
        if name is None:
            raise RequestError(Problem(404, "model_not_found", f"No model is served; {served}"))
        if allowed is not None and name not in allowed:  # whether or not there is such a model
            message = f"The model {name[:200]!r} is not allowed; {served}"
            raise RequestError(Problem(403, "model_not_allowed", message, "model"))
        if name in self._stopped or name in self.withdrawn:
            raise RequestError(stopped(name))
        raise RequestError(_not_found(f"The model {name[:200]!r} does not exist; {served}"))

    def _update_adapters(self, ready: list[Card]) -> None:
        """A model keeps those that it had while a worker that may bring them back is away."""
        settled = {card.model for card in ready} - self.loading
        self._adapters = {
            model: adapters
            for model, adapters in self._adapters.items()
            if model in self.cards and (model not in settled or self._lacks_one(model))
        }
        for card in ready:
            if ADAPTERS in card.features:
                own = {n: NamedAdapter(n, card.model, each) for n, each in card.adapters.items()}
                self._adapters[card.model] = {**self._adapters.get(card.model, {}), **own}

    def _lacks_one(self, model: str) -> bool:
        return self._clock() - self._lost_at.get(model, -math.inf) <= _REMEMBERED_S

    def _note_losses(self, workers: list[Heartbeat]) -> None:
        """A worker that died is likely to be replaced, even if the others are told to stop."""
        staying = {w.sender: w.model for w in workers if w.model and w.state != "draining"}
        for sender in self._staying.keys() - {worker.sender for worker in workers}:
            self._lost_at[self._staying[sender]] = self._clock()
        for sender in staying.keys() - self._staying.keys():
            self._lost_at.pop(staying[sender], None)
        self._staying = staying


def stopped(model: str) -> Problem:
    return _not_found(f"The model {model!r} has been stopped; /v1/models lists those that run")


def _not_found(message: str) -> Problem:
    return Problem(404, "model_not_found", message, "model")


def total_load(loads: list[Load]) -> Load:
    return Load(
        **{name: sum(getattr(load, name) for load in loads) for name in Load.__struct_fields__}
    )
