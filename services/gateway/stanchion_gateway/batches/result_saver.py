"""Saves a running batch's results, and holds its lines back while they cannot be saved."""

import asyncio
import logging

from stanchion_gateway.batches.quota import Quota
from stanchion_gateway.batches.records import Batch
from stanchion_gateway.batches.result_log import ResultLog
from stanchion_gateway.batches.results import Result
from stanchion_shared.errors import Problem, RequestError

log = logging.getLogger(__name__)

_SHARE_OF_ROOM = 8  # the key's other batches fill it too, so it is counted again after this part


class ResultSaver:
    def __init__(self, results: ResultLog, quota: Quota, batch: Batch) -> None:
        self.log = results
        self.obstacle: Problem | None = None
        self._quota = quota
        self._batch = batch
        self._next_count_at = 0  # in bytes of results
        self._has_room = asyncio.Event()

    async def wait_for_room(self) -> None:
        await self._has_room.wait()

    async def add(self, result: Result) -> None:
        self.log.add(result)
        if self.log.is_due and self._has_room.is_set():
            await self.save()

    async def save(self) -> bool:
        """Returns whether all results so far are stored."""
        is_stored = False
        try:
            await self.log.commit()
            is_stored = True
            if self.log.num_bytes >= self._next_count_at:
                latest = {self._batch.id: self.log.num_bytes}  # its record lags behind
                room = await self._quota.require_room(self._batch.tenant, latest)
                self._next_count_at = self.log.num_bytes + room // _SHARE_OF_ROOM
        except RequestError as error:
            if self.obstacle is None:
                log.warning("%s is paused. %s", self._batch.id, error)
            self.obstacle = error.problem
            self._has_room.clear()
        else:
            self.obstacle = None
            self._has_room.set()
        return is_stored
