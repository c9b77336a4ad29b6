"""One key's view of the responses that are kept, in memory or on disk."""

import asyncio
from collections.abc import AsyncGenerator
from typing import TypeVar

from stanchion_gateway.conversations.background_job import COMMIT_S
from stanchion_gateway.conversations.commit_log import CommitLog, read_commit
from stanchion_gateway.conversations.recent import RecentResponses
from stanchion_gateway.conversations.stored import StoredResponse, StoredResponses
from stanchion_gateway.pipeline.stages import offload
from stanchion_gateway.protocols.adapter import Json
from stanchion_gateway.protocols.responses import ids
from stanchion_gateway.protocols.responses.event_stream import response_in
from stanchion_gateway.storage.documents import unpack, unpacked_size
from stanchion_shared.errors import RequestError, bad_request

Value = TypeVar("Value")

_INLINE_BYTES = 2**18


class KeptResponses:
    """An id may be anything that a client sent."""

    def __init__(self, recent: RecentResponses, stored: StoredResponses, tenant: str) -> None:
        self._recent = recent
        self._stored = stored
        self._tenant = tenant

    async def find(self, response_id: str) -> Json | None:
        if ended := await self._document(response_id, "output", Json):
            return ended
        if (record := await self._record(response_id)) is None:
            return None
        first, second = [await read_commit(self._stored, record, number) for number in (0, 1)]
        # It may have ended since, and these would then have been cleared away.
        if (ended := await self._document(response_id, "output", Json)) or first is None:
            return ended
        return response_in(first.events[0]) | {"status": "in_progress" if second else "queued"}

    async def get(self, response_id: str) -> Json:
        if (response := await self.find(response_id)) is None:
            raise ids.not_found("response", response_id)
        return response

    async def input_items(self, response_id: str) -> list[Json] | None:
        """With those of the responses before it."""
        return await self._document(response_id, "input", list[Json])

    async def delete(self, response_id: str) -> None:
        if record := await self._record(response_id):
            return await self._stored.erase(record.key)
        await self.get(response_id)
        return await self._recent.erase(self._tenant, response_id)

    async def cancel(self, response_id: str) -> Json:
        record = await self.background(response_id, "cancelled")
        log = CommitLog(self._stored, record)
        await log.interrupt(None)
        await log.close()
        return await self.get(response_id)

    async def background(self, response_id: str, purpose: str) -> StoredResponse:
        if (record := await self._record(response_id)) and record.is_background:
            return record
        await self.get(response_id)
        raise bad_request(f"Only a response that was made with background can be {purpose}.")

    async def events(
        self, record: StoredResponse, num_seen: int, patience_s: float
    ) -> AsyncGenerator[list[str], None]:
        """Those after the first `num_seen`, as they come, and an empty list while none does."""
        number, num_read, failed_s = 0, 0, 0.0
        while True:
            try:
                commit = await read_commit(self._stored, record, number)
                if await self._stored.has_ended(record):  # asked second, to vouch for the commit
                    break
                if commit:
                    yield commit.events[max(num_seen - num_read, 0) :]
                    if commit.is_last:
                        return
                    number, num_read, failed_s = number + 1, num_read + len(commit.events), 0
                    continue
                if await self._stored.claimant(record.key) is None:
                    break
                failed_s = 0
            except RequestError:
                if (failed_s := failed_s + COMMIT_S) > patience_s:
                    raise
            yield []
            await asyncio.sleep(COMMIT_S)
        if (events := await self._document(record.id, "events", list[str])) is None:
            raise ids.not_found("response", record.id)
        yield events[max(num_seen, num_read) :]

    async def _record(self, response_id: str) -> StoredResponse | None:
        return await self._stored.find((self._tenant, response_id))

    async def _document(self, response_id: str, name: str, kind: type[Value]) -> Value | None:
        packed = None
        if ids.is_recent(response_id):
            packed = await self._recent.read(self._tenant, response_id, name)
        elif record := await self._record(response_id):
            packed = await self._stored.read(record, name)
        if packed is None:
            return None
        return await offload(lambda: unpack(packed, kind), unpacked_size(packed) > _INLINE_BYTES)
