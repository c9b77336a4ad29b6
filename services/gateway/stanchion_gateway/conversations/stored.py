"""Responses on disk. docs/responses.md gives the format."""

from collections.abc import Mapping
from contextlib import suppress

from stanchion_gateway.storage.base import ConflictError, Entry, Storage
from stanchion_gateway.storage.documents import read_document, write_document
from stanchion_gateway.storage.quota import Quota, Receipt
from stanchion_gateway.storage.records import Record, Records, now, split_key, tenant_token
from stanchion_shared.errors import RequestError

Key = tuple[str, str]  # a tenant and a response's id


class StoredResponse(Record, kw_only=True):
    """It never changes. The response has ended once it has the document `output`."""

    kind = "response"
    id_prefix = "resp_"

    expires_at: int
    is_background: bool = False

    @property
    def key(self) -> Key:
        return self.tenant, self.id


class StoredResponses:
    def __init__(self, storage: Storage, quota: Quota) -> None:
        self._storage = storage
        self._records = Records(storage, StoredResponse)
        self.quota = quota

    async def add(
        self,
        record: StoredResponse,
        documents: Mapping[str, bytes],
        num_required_bytes: int,
        runner: str | None = None,
    ) -> None:
        """It appears whole or not at all. `runner` is the gateway that is to finish it."""
        try:
            await self.quota.add_receipt(_receipt(record, documents), num_required_bytes)
            for name, packed in documents.items():
                await self.write(record, name, packed)
            await self._records.add(record)
            if runner is not None:
                await self.claim(record.key, runner)
        except BaseException:
            with suppress(RequestError):  # then it expires
                await self.erase(record.key)
            raise

    async def finish(self, record: StoredResponse, documents: Mapping[str, bytes]) -> None:
        """Adds the last documents of a background response. It is safe to do twice."""
        if not await self.has_ended(record):
            await self.quota.add_receipt(_receipt(record, documents))
            for name, packed in documents.items():
                with suppress(ConflictError):
                    await self.write(record, name, packed, is_bulk=False)
        await self.tidy(record.key)

    async def tidy(self, key: Key) -> None:
        """Removes what was needed only while it ran, or all, if it was deleted meanwhile."""
        if (record := await self.find(key)) is None:
            await self.erase(key)
        elif await self.has_ended(record):
            await self._storage.delete_under(f"{_documents(record.id)}.work")
            await self._storage.delete(_claim(key))

    async def find(self, key: Key) -> StoredResponse | None:
        found = await self._records.find(*key)
        return found[0] if found and found[0].expires_at > now() else None

    async def has_ended(self, record: StoredResponse) -> bool:
        """From then on its commits are being deleted, and any that is found means nothing."""
        return await self._storage.get(f"{_documents(record.id)}.output") is not None

    async def read(self, record: StoredResponse, name: str) -> bytes | None:
        return await read_document(self._storage, f"{_documents(record.id)}.{name}")

    async def write(
        self, record: StoredResponse, name: str, packed: bytes, *, is_bulk: bool = True
    ) -> None:
        key = f"{_documents(record.id)}.{name}"
        await write_document(self._storage, key, packed, is_bulk=is_bulk)

    async def erase(self, key: Key) -> None:
        """The key must be one that was stored, since documents are found by the id alone."""
        await self._storage.delete(_claim(key))
        # While the record is there, a deletion that failed can be asked for again.
        await self._storage.delete_under(_documents(key[1]))
        await self._records.remove(*key)
        await self._storage.delete_under(_documents(key[1]))  # what its runner added meanwhile
        await self.quota.remove_receipts(*key)

    async def expire(self) -> None:
        for key in await self.quota.expired():
            with suppress(RequestError):  # it is met again next time, or is of another version
                await self._records.find(*key)
                await self.erase(key)

    # Each unfinished response has a claim, which names the gateway that runs it.

    async def unfinished(self, tenant: str | None = None) -> list[Key]:
        prefix = "claim" if tenant is None else f"claim.{tenant_token(tenant)}"
        return [split_key(key) for key in await self._storage.keys(prefix)]

    async def claimant(self, key: Key) -> Entry | None:
        return await self._storage.get(_claim(key))

    async def claim(self, key: Key, runner: str, revision: int | None = None) -> None:
        await self._storage.put(_claim(key), runner.encode(), revision=revision)


def _receipt(record: StoredResponse, documents: Mapping[str, bytes]) -> Receipt:
    return Receipt(*record.key, record.expires_at, sum(map(len, documents.values())))


def _documents(response_id: str) -> str:
    return f"document.{response_id}"


def _claim(key: Key) -> str:
    return f"claim.{tenant_token(key[0])}.{key[1]}"
