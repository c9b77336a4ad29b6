"""The handle on a running request that the pipeline reads from."""

from stanchion_gateway.dispatch.ledger import Ledger
from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.dispatch.tracking import Request


class Generation:
    """Failures behind the gateway show only as pauses."""

    def __init__(self, ledger: Ledger, request: Request, warm_up: Request) -> None:
        self._ledger = ledger
        self._request = request
        self._warm_up = warm_up

    @property
    def is_finished(self) -> bool:
        """Whether every sequence has been read to its end, or stopped."""
        return not self._request.sequences and self._request.mailbox.is_empty

    async def read(self) -> list[Update]:
        """Waits for news, or a few quiet seconds. Raises `RequestError` if the request failed."""
        mailbox = self._request.mailbox
        if self._request.sequences:
            await mailbox.wait()
        was_full = mailbox.is_full
        updates = mailbox.take()
        if was_full:
            self._ledger.unpause(self._request)
        return updates

    def stop(self, index: int) -> None:
        """Ends one sequence early, as at a stop string. It yields no further update."""
        self._request.mailbox.discard(index)
        if sequence := self._request.sequences.get(index):
            self._ledger.end([sequence], "stop")

    def close(self) -> None:
        """Frees whatever still runs. Must be called, and may be called twice."""
        for request in (self._request, self._warm_up):
            self._ledger.end(request.sequences.values(), "abort")
