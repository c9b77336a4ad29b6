"""The bus of `stanchion serve` without NATS: the services share one event loop."""

import asyncio
from collections.abc import Callable
from contextvars import Context

from stanchion_shared.bus.base import Bus, Receiver
from stanchion_shared.telemetry.tracing import Headers


class EmbeddedBus(Bus):
    def __init__(self) -> None:
        super().__init__()
        self._receivers: dict[str, list[Receiver]] = {}

    @property
    def is_connected(self) -> bool:
        return True

    def _send(self, subject: str, payload: bytes, headers: Headers = None) -> None:
        # Deferred, as over a network, so that a handler never runs inside its publisher, and
        # in a context of its own, so that it does not take on its publisher's request id.
        for receiver in self._receivers.get(subject, ()):
            asyncio.get_running_loop().call_soon(
                self._hand_over, subject, receiver, payload, headers, context=Context()
            )

    def _hand_over(
        self, subject: str, receiver: Receiver, payload: bytes, headers: Headers
    ) -> None:
        if receiver in self._receivers.get(subject, ()):
            receiver(payload, headers)

    def _listen(self, subject: str, receiver: Receiver) -> Callable[[], None]:
        receivers = self._receivers.setdefault(subject, [])
        receivers.append(receiver)
        return lambda: receivers.remove(receiver)

    async def close(self) -> None:
        await asyncio.sleep(0)
        for receivers in self._receivers.values():
            receivers.clear()
