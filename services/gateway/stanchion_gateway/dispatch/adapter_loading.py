"""Loads and unloads adapters for an admin, and keeps every gateway to the same ones."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from stanchion_gateway.dispatch.catalogue import Catalogue
from stanchion_gateway.dispatch.loaded_adapters import Change, Changes, LoadedAdapters, changed
from stanchion_shared.bus import Envelope
from stanchion_shared.errors import Problem, RequestError, bad_request, unavailable
from stanchion_shared.service.base import Service
from stanchion_shared.service.questions import ask_each
from stanchion_shared.service.roster import TICK_S
from stanchion_shared.wire import messages
from stanchion_shared.wire.adapters import ADAPTERS, Adapter, NamedAdapter

log = logging.getLogger(__name__)

MAX_LOADED = 512  # with the longest names and paths, they are still one message for NATS
_CHECK_S = 1800.0  # a worker may have to download it
_CONFIRMATION_S = 2.0


class AdapterLoader:
    """Any coroutine here may raise `RequestError`."""

    def __init__(
        self, gateway: Service, catalogue: Catalogue, loaded: LoadedAdapters, patience_s: float
    ) -> None:
        self._gateway = gateway
        self._catalogue = catalogue
        self._loaded = loaded
        self._patience_s = patience_s

    def bases(self) -> set[str]:
        """The models that take adapters."""
        return set(filter(self._catalogue.takes_adapters, self._catalogue.cards))

    async def check(self, base: str, source: str) -> Adapter:
        """What the folder or repository holds now, if a worker of `base` can compute it."""
        if base not in self.bases():
            message = f"The model {base} takes no adapters; serve it with --enable-lora."
            raise bad_request(message, code="lora_disabled")
        gateway = self._gateway
        seen_at = gateway.clock()

        def choose() -> str | None:
            nonlocal seen_at
            ready = (w for w in gateway.roster.members("worker") if w.state == "ready")
            able = [
                w.sender
                for w in ready
                if w.model == base and w.card and ADAPTERS in w.card.features
            ]
            if able or base in self._catalogue.loading:
                seen_at = gateway.clock()
            elif gateway.clock() - seen_at > self._patience_s:
                message = f"No worker of {base} with --enable-lora is there to read the adapter."
                raise unavailable(message, code="queue_timeout")
            return min(able, default=None)

        question = messages.CheckAdapter(source)
        try:
            async with asyncio.timeout(_CHECK_S):
                return (await gateway.ask(choose, question, messages.AdapterChecked)).adapter
        except TimeoutError:
            message = f"No worker read the adapter within {_CHECK_S:g} s; download it to a folder."
            raise unavailable(message, code="unavailable") from None

    async def load(self, name: str, base: str, source: str, *, may_replace: bool) -> None:
        """Loading again what the name already stands for changes nothing, so a retry is safe."""
        if self._catalogue.is_model(name):
            message = f"{name!r} is the name of a model; give the adapter another."
            raise bad_request(message, param="lora_name")
        named = NamedAdapter(name, base, await self.check(base, source))

        def edit(changes: Changes) -> Changes:
            if self._catalogue.adapters(changes).get(name, named) != named and not may_replace:
                message = (
                    f"The adapter {name!r} has already been loaded; set load_inplace to replace "
                    "it, or choose another name."
                )
                raise bad_request(message, param="lora_name", code="adapter_exists")
            if sum(bool(each.loaded) for n, each in changes.items() if n != name) >= MAX_LOADED:
                message = f"{MAX_LOADED} adapters are loaded, which is the limit; unload one."
                raise bad_request(message, code="too_many_adapters")
            return changes | {name: Change(named, self._configured_source(name))}

        await self._update(edit)
        log.info("Loaded the adapter %r of %s from %r", name, base, source)

    async def unload(self, name: str) -> None:
        """Also one whose model is away, and which is therefore not listed."""

        def edit(changes: Changes) -> Changes:
            if name not in changed(self._catalogue.configured_adapters(), changes):
                message = f"The adapter {name!r} cannot be found; /v1/models lists those loaded."
                raise RequestError(Problem(404, "model_not_found", message, "lora_name"))
            source = self._configured_source(name)
            others = {other: change for other, change in changes.items() if other != name}
            return others | {name: Change(None, source)} if source else others

        await self._update(edit)
        log.info("Unloaded the adapter %r", name)

    async def confirm(self, question: Envelope) -> None:
        """For another gateway's `RereadAdapters`."""
        with suppress(RequestError):
            await self._loaded.reread()
            self._gateway.bus.answer(question, messages.AdaptersReread())

    async def reread_forever(self) -> None:
        """For a gateway that starts later, or that missed another's word."""
        while True:
            if self._gateway.bus.is_connected:
                with suppress(RequestError):  # what was last read still applies
                    await self._loaded.reread()
            await asyncio.sleep(TICK_S)

    def _configured_source(self, name: str) -> str | None:
        configured = self._catalogue.configured_adapters().get(name)
        return configured.adapter.source if configured else None

    async def _update(self, edit: Callable[[Changes], Changes]) -> None:
        """Returns once the other gateways know, so that the admin's next request may go to any."""
        try:
            await self._loaded.update(edit)
        except RequestError as error:
            if error.problem.code != "storage_unavailable":
                raise
            message = (
                f"A fleet records its adapters where it keeps batches. {error.problem.message}"
            )
            raise unavailable(message, code=error.problem.code) from None
        gateway = self._gateway
        others = [g.sender for g in gateway.roster.members("gateway") if g.sender != gateway.id]
        question = messages.RereadAdapters()
        await ask_each(gateway, others, question, messages.AdaptersReread, _CONFIRMATION_S)
