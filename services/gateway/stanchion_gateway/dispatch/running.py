"""The handle on a running request that the HTTP side reads from."""

from stanchion_gateway.dispatch.fleet import Update
from stanchion_gateway.dispatch.ledger import Ledger
from stanchion_gateway.dispatch.tracking import Request


class RunningRequest:
    """Implements `Generation`."""

    def __init__(self, ledger: Ledger, request: Request, warm_up: Request | None) -> None:
        self._ledger = ledger
        self._request = request
        self._warm_up = warm_up

    @property
    def is_finished(self) -> bool:
        return not self._request.flights and self._request.mailbox.is_empty

    async def read(self) -> list[Update]:
        mailbox = self._request.mailbox
        if self._request.flights:
            await mailbox.wait()
        was_full = mailbox.is_full
        updates = mailbox.take()
        if was_full:
            self._ledger.unpause(self._request)
        return updates

    def stop(self, index: int) -> None:
        self._request.mailbox.discard(index)
        if flight := self._request.flights.get(index):
            self._ledger.end([flight], "stop")

    def close(self) -> None:
        for request in (self._request, self._warm_up):
            if request is not None:
                self._ledger.end(request.flights.values(), "abort")
