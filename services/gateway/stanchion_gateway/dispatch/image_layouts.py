"""Asks the workers what their processor makes of an image, and remembers it."""

import asyncio
import hashlib
from weakref import WeakValueDictionary

from stanchion_gateway.dispatch.catalogue import stopped
from stanchion_gateway.dispatch.service import GatewayService
from stanchion_shared.byte_cache import ByteCache
from stanchion_shared.errors import RequestError, unavailable
from stanchion_shared.service.roster import TICK_S
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.images import ImageLayout
from stanchion_shared.wire.messages import DescribeImage, ImageDescribed

_CACHE_BYTES = 32 * 2**20
_ENTRY_BYTES = 512  # apart from the layout's text
_LAST_RESORT_S = 600.0  # a worker has a deadline of its own for each image
# Questions at a time, for one model. One that waits at a worker is sent again, file and all.
_MAX_ASKED = 16
_MAX_ASKED_IN_BULK = 2


class ImageLayouts:
    def __init__(self, fleet: GatewayService, queue_timeout_s: float) -> None:
        self._fleet = fleet
        self._queue_timeout_s = queue_timeout_s
        self._known = ByteCache[ImageLayout](_CACHE_BYTES)
        self._turns = WeakValueDictionary[tuple[str, bool], asyncio.Semaphore]()

    async def get(self, card: Card, digest: str, data: bytes, is_background: bool) -> ImageLayout:
        """Raises `RequestError` if a worker refuses the file, or none comes."""
        key = f"{card.assets_id}/{digest}"
        if layout := self._known.get(key):
            return layout
        question = DescribeImage(card.assets_id, digest, data)
        asking = asyncio.create_task(self._ask(key, question, is_background))
        try:
            await self._wait(asking, card)
            return asking.result()
        finally:
            asking.cancel()

    async def _ask(self, key: str, question: DescribeImage, is_background: bool) -> ImageLayout:
        def rank(worker: str) -> bytes:
            return hashlib.sha256((worker + question.digest).encode()).digest()

        def choose() -> str | None:
            return max(self._workers_with(question.assets_id), key=rank, default=None)

        most = _MAX_ASKED_IN_BULK if is_background else _MAX_ASKED
        # Of many requests with one file, the first asks and the others find its answer.
        of_file = self._turns.setdefault((key, is_background), asyncio.Semaphore())
        seats = self._turns.setdefault((question.assets_id, is_background), asyncio.Semaphore(most))
        async with of_file:
            if layout := self._known.get(key):
                return layout
            try:
                async with seats, asyncio.timeout(_LAST_RESORT_S):
                    layout = (await self._fleet.ask(choose, question, ImageDescribed)).layout
            except TimeoutError:
                raise unavailable("No worker read the image in time", code="unavailable") from None
            self._known.put(key, layout, _ENTRY_BYTES + len(layout.text))
            return layout

    async def _wait(self, asking: asyncio.Task[ImageLayout], card: Card) -> None:
        """As a sequence does: without limit while a worker is there or loading."""
        fleet, absent_s = self._fleet, 0.0
        while not (await asyncio.wait([asking], timeout=TICK_S))[0]:
            if fleet.state == "stopped":
                raise unavailable("The server is shutting down", code="shutting_down")
            if card.model not in fleet.offered():
                raise RequestError(stopped(card.model))
            workers = fleet.roster.members("worker")
            is_loading = any(w.model == card.model and w.state == "loading" for w in workers)
            if not (fleet.bus.is_connected and (is_loading or self._workers_with(card.assets_id))):
                absent_s += TICK_S
            if absent_s > self._queue_timeout_s:
                cause = "; ".join(fleet.missing()) or "every worker that could read it is gone"
                message = f"No worker took the image within {self._queue_timeout_s:g} s: {cause}"
                raise unavailable(message, code="queue_timeout")

    def _workers_with(self, assets_id: str) -> list[str]:
        ready = (w for w in self._fleet.roster.members("worker") if w.state == "ready")
        return [w.sender for w in ready if w.card and w.card.assets_id == assets_id]
