"""What both kinds of storage offer: small values under dotted keys, and compare-and-set."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import NamedTuple, Protocol

from stanchion_shared.errors import RequestError, unavailable

ABSENT = 0  # the revision of a key that has no value
CHUNK_BYTES = 128 * 1024  # far below NATS's limit, and quick to pass on a connection with tokens


class Entry(NamedTuple):
    value: bytes
    revision: int


class ConflictError(Exception):
    """Someone else wrote the key first."""


class MissingDataError(Exception):
    """A blob was deleted while it was needed."""


def storage_unavailable(cause: str) -> RequestError:
    return unavailable(f"Files and batches are unavailable: {cause}.", code="storage_unavailable")


class Storage(Protocol):
    """Any method may raise `storage_unavailable`. A write that did so may still have happened."""

    async def get(self, key: str) -> Entry | None: ...

    async def put(self, key: str, value: bytes, *, revision: int | None = None) -> None:
        """With a `revision`, raises `ConflictError` unless the key is still at it."""

    async def keys(self, prefix: str) -> list[str]:
        """Those that begin with `prefix` and a dot, sorted."""

    async def delete(self, key: str) -> None: ...

    async def delete_under(self, prefix: str) -> None: ...

    async def close(self) -> None: ...


async def write_blob(storage: Storage, prefix: str, pieces: AsyncIterable[bytes]) -> int:
    """Returns the size. Equal content gives equal chunks, so it is safe to write twice."""
    buffer, num_chunks = bytearray(), 0
    async for piece in pieces:
        buffer += piece
        while len(buffer) >= CHUNK_BYTES:
            await storage.put(f"{prefix}.{num_chunks}", bytes(buffer[:CHUNK_BYTES]))
            del buffer[:CHUNK_BYTES]
            num_chunks += 1
    if buffer:
        await storage.put(f"{prefix}.{num_chunks}", bytes(buffer))
    return num_chunks * CHUNK_BYTES + len(buffer)


async def read_blob(storage: Storage, prefix: str, num_bytes: int) -> AsyncIterator[bytes]:
    for start in range(0, num_bytes, CHUNK_BYTES):
        if (entry := await storage.get(f"{prefix}.{start // CHUNK_BYTES}")) is None:
            raise MissingDataError(prefix)
        yield entry.value
