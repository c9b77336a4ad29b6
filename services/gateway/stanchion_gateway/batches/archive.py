"""Every tenant's files and batches, and their expiry."""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from stanchion_gateway.batches.records import Batch, File
from stanchion_gateway.storage.base import ABSENT, Storage, StorageFullError
from stanchion_gateway.storage.blobs import join_blobs, read_blob, write_blob
from stanchion_gateway.storage.quota import Quota
from stanchion_gateway.storage.records import Records, now, split_key, tenant_token
from stanchion_shared.errors import Problem, RequestError

# An upload's record is rewritten as it arrives, for the quota and to show that it is alive.
_REPORT_BYTES = 8 * 2**20
_REPORT_S = 60
_STALLED_S = 600
_ABANDONED_S = 900  # later, since clocks differ
_STALLED = Problem(408, "upload_stalled", "The upload was silent for ten minutes; send it again.")


class Archive:
    def __init__(self, storage: Storage, max_stored_bytes: int) -> None:
        self.storage = storage
        self.files = Records(storage, File)
        self.batches = Records(storage, Batch)
        self.quota = Quota(storage, [self.files, self.batches], max_stored_bytes)

    # Files. Each has a record before its content, so that whatever a crash leaves behind expires,
    # and stays hidden until that record has a size.

    @asynccontextmanager
    async def receiving(self, file: File, pieces: AsyncIterable[bytes]) -> AsyncIterator[None]:
        """Stores an upload. It appears if the block succeeds, and otherwise leaves nothing."""
        try:
            await self.files.add(file, is_bulk=True)
            size = await write_blob(self.storage, _content(file), self._metered(file, pieces))
            yield
            file.num_bytes = size
            await self.files.add(file)
        except BaseException:
            with suppress(RequestError):  # then it is found abandoned
                await self._erase(file)
            raise

    async def publish(self, file: File, sources: Sequence[tuple[str, int]]) -> None:
        """Makes a file of these blobs, which it may use up. It is safe to do twice."""
        found = await self.files.find(file.tenant, file.id)
        if found and found[0].num_bytes is not None:
            return
        # Only if it is new, or a gateway that lost its batch could hide its successor's results.
        await self.files.replace(file, ABSENT)
        file.num_bytes = await join_blobs(self.storage, _content(file), sources)
        await self.files.add(file)

    def read_content(self, file: File) -> AsyncIterator[bytes]:
        return read_blob(self.storage, _content(file), file.num_bytes or 0)

    async def visible_file(self, tenant: str, file_id: str) -> File:
        file = await self.files.get(tenant, file_id)
        if file.num_bytes is None or file.expires_at <= now():
            raise self.files.not_found(file_id)
        return file

    async def read_file(self, tenant: str, file_id: str, max_bytes: int) -> bytes | None:
        """None if it has more."""
        file = await self.visible_file(tenant, file_id)
        if (file.num_bytes or 0) > max_bytes:
            return None
        return b"".join([piece async for piece in self.read_content(file)])

    async def delete_file(self, file: File) -> None:
        for key in await self.unfinished(file.tenant):
            if (found := await self.batches.find(*key)) is None or (batch := found[0]).has_ended:
                continue
            if file.id in (batch.input_file_id, batch.output_file_id, batch.error_file_id):
                use = "reads" if file.id == batch.input_file_id else "writes"
                message = f"{batch.id} still {use} this file; cancel it, or wait for it to end."
                raise RequestError(Problem(409, "file_in_use", message))
        await self._erase(file)

    async def _erase(self, file: File) -> None:
        file.num_bytes, file.expires_at = None, 0  # if we die below, expiry does the rest
        with suppress(StorageFullError):
            await self.files.add(file)
        await self.storage.delete_under(_content(file))
        await self.files.remove(file.tenant, file.id)

    async def _metered(self, file: File, pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        async def report() -> int:
            if now() - (file.received_at or file.created_at) > _STALLED_S:
                raise RequestError(_STALLED)
            file.num_received_bytes, file.received_at = num_bytes, now()
            await self.files.add(file)  # first, so that of two uploads one at least sees the other
            return num_bytes + min(await self.quota.require_room(file.tenant), _REPORT_BYTES)

        num_bytes = 0
        next_report = await report()
        async for piece in pieces:
            num_bytes += len(piece)
            if num_bytes > next_report or now() - file.received_at > _REPORT_S:
                next_report = await report()
            yield piece
        await report()

    # Batches.

    async def add_batch(self, batch: Batch) -> None:
        await self.quota.require_room(batch.tenant)
        try:
            await self.batches.add(batch, is_bulk=True)
            await self.storage.put(_marker(batch), b"{}")
        except RequestError:
            with suppress(RequestError):  # or a batch that was refused would run all the same
                await self.batches.remove(batch.tenant, batch.id)
                await self.storage.delete(_marker(batch))
            raise

    async def unfinished(self, tenant: str | None = None) -> list[tuple[str, str]]:
        """The tenant and id of each batch that is running, waiting or being cleared up."""
        prefix = "unfinished" if tenant is None else f"unfinished.{tenant_token(tenant)}"
        return [split_key(key) for key in await self.storage.keys(prefix)]

    async def retire(self, batch: Batch) -> None:
        await self.storage.delete_under(f"work.{batch.id}")
        await self.storage.delete(_marker(batch))

    async def expire(self) -> None:
        """What cannot be read or deleted now is met again next time."""
        for tenant, file_id in await self.files.ids_of_all_tenants():
            with suppress(RequestError):
                file = await self.files.get(tenant, file_id)
                if file.expires_at <= now() or _is_abandoned(file):
                    await self.delete_file(file)
        for tenant, batch_id in await self.batches.ids_of_all_tenants():
            with suppress(RequestError):
                batch = await self.batches.get(tenant, batch_id)
                if not batch.has_ended:  # in case its gateway died between the two writes
                    await self.storage.put(_marker(batch), b"{}")
                elif batch.entered_at[batch.status] + batch.output_ttl_s <= now():
                    await self.retire(batch)
                    await self.batches.remove(batch.tenant, batch.id)


def _is_abandoned(file: File) -> bool:
    is_arriving = file.purpose == "batch" and file.num_bytes is None
    return is_arriving and now() - (file.received_at or file.created_at) > _ABANDONED_S


def _content(file: File) -> str:
    return f"content.{file.id}"


def _marker(batch: Batch) -> str:
    return f"unfinished.{tenant_token(batch.tenant)}.{batch.id}"
