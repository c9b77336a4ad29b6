"""Every tenant's files and batches, and their expiry."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress

from stanchion_gateway.batches.records import Batch, File, Records, now, split_key, tenant_token
from stanchion_gateway.storage.base import ABSENT, Storage, read_blob, write_blob
from stanchion_shared.errors import Problem, RequestError


class Archive:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.files = Records(storage, File)
        self.batches = Records(storage, Batch)

    # Files.

    async def write_content(self, file: File, pieces: AsyncIterable[bytes]) -> None:
        """The file stays hidden until its record is added again, now with a size."""
        # First, so that whatever a crash leaves behind expires. Only if it is new, or a gateway
        # that has lost its batch could hide the results that its successor published.
        await self.files.replace(file, ABSENT)
        file.num_bytes = await write_blob(self.storage, f"content.{file.id}", pieces)

    def read_content(self, file: File) -> AsyncIterator[bytes]:
        return read_blob(self.storage, f"content.{file.id}", file.num_bytes or 0)

    async def visible_file(self, tenant: str, file_id: str) -> File:
        file = await self.files.get(tenant, file_id)
        if file.num_bytes is None or file.expires_at <= now():
            raise self.files.not_found(file_id)
        return file

    async def delete_file(self, file: File) -> None:
        for tenant, batch_id in await self.unfinished(file.tenant):
            batch = await self.batches.get(tenant, batch_id)
            if batch.input_file_id == file.id and not batch.has_ended:
                message = f"{batch.id} still reads this file; cancel it, or wait for it to end."
                raise RequestError(Problem(409, "file_in_use", message))
        file.num_bytes, file.expires_at = None, 0  # if we die below, expiry does the rest
        await self.files.add(file)
        await self.storage.delete_under(f"content.{file.id}")
        await self.files.remove(file)

    # Batches.

    async def add_batch(self, batch: Batch) -> None:
        await self.batches.add(batch)
        await self.storage.put(_marker(batch), b"{}")

    async def unfinished(self, tenant: str | None = None) -> list[tuple[str, str]]:
        """The tenant and id of each batch that is running, waiting or being cleared up."""
        prefix = "unfinished" if tenant is None else f"unfinished.{tenant_token(tenant)}"
        return [split_key(key) for key in await self.storage.keys(prefix)]

    async def retire(self, batch: Batch) -> None:
        await self.storage.delete_under(f"work.{batch.id}")
        await self.storage.delete(_marker(batch))

    async def expire(self) -> None:
        """What cannot be read or deleted now is met again next time."""
        for tenant, batch_id in await self.batches.everyones():
            with suppress(RequestError):
                batch = await self.batches.get(tenant, batch_id)
                if not batch.has_ended:  # in case its gateway died between the two writes
                    await self.storage.put(_marker(batch), b"{}")
                elif batch.entered_at[batch.status] + batch.output_ttl_s <= now():
                    await self.retire(batch)
                    await self.batches.remove(batch)
        for tenant, file_id in await self.files.everyones():
            with suppress(RequestError):
                if (file := await self.files.get(tenant, file_id)).expires_at <= now():
                    await self.delete_file(file)


def _marker(batch: Batch) -> str:
    return f"unfinished.{tenant_token(batch.tenant)}.{batch.id}"
