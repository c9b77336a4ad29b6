"""Values of any size, kept as numbered chunks under a prefix."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import NamedTuple

from stanchion_gateway.storage.base import MissingDataError, Storage, StorageFullError

CHUNK_BYTES = 128 * 1024  # far below NATS's limit, and quick to pass on a connection with tokens


class _Span(NamedTuple):
    """A chunk of a source, and its place in the joined blob."""

    key: str
    start: int
    end: int


async def write_blob(storage: Storage, prefix: str, pieces: AsyncIterable[bytes]) -> int:
    """Returns the size. Equal content gives equal chunks, so it is safe to write twice."""
    num_bytes = 0
    async for chunk in _in_chunks(pieces):
        await storage.put(_chunk_key(prefix, num_bytes), chunk, is_bulk=True)
        num_bytes += len(chunk)
    return num_bytes


async def write_whole_blob(
    storage: Storage, prefix: str, content: bytes, *, is_bulk: bool = True
) -> None:
    for start in range(0, len(content), CHUNK_BYTES):
        chunk = content[start : start + CHUNK_BYTES]
        await storage.put(_chunk_key(prefix, start), chunk, is_bulk=is_bulk)


async def read_blob(storage: Storage, prefix: str, num_bytes: int) -> AsyncIterator[bytes]:
    for start in range(0, num_bytes, CHUNK_BYTES):
        yield await _read_chunk(storage, _chunk_key(prefix, start))


async def join_blobs(storage: Storage, prefix: str, sources: Sequence[tuple[str, int]]) -> int:
    """Copies blobs, given by prefix and size, into one, and returns its size.

    If the storage fills, it deletes what it has copied. So it carries on where an earlier call
    stopped, and does not start again.
    """
    spans: list[_Span] = []
    total = 0
    for source, size in sources:
        for start in range(0, size, CHUNK_BYTES):
            end = min(start + CHUNK_BYTES, size)
            spans.append(_Span(_chunk_key(source, start), total + start, total + end))
        total += size
    start = await _resume_at(storage, prefix)
    while True:
        try:
            await _copy(storage, prefix, spans, start)
        except MissingDataError:
            if (later := await _resume_at(storage, prefix)) <= start:
                raise
            start = later  # a rival is ahead, and has deleted behind itself
        else:
            return total


async def _resume_at(storage: Storage, prefix: str) -> int:
    """The start of the last chunk, which may be short."""
    return max(len(await storage.keys(prefix)) - 1, 0) * CHUNK_BYTES


async def _copy(storage: Storage, prefix: str, spans: list[_Span], start: int) -> None:
    async def pieces(first: int) -> AsyncIterator[bytes]:
        for span in spans:
            if span.end > first:
                yield (await _read_chunk(storage, span.key))[max(first - span.start, 0) :]

    kept = deque(spans)
    async for chunk in _in_chunks(pieces(start)):
        try:
            await storage.put(_chunk_key(prefix, start), chunk, is_bulk=True)
        except StorageFullError:
            while kept[0].end <= start - CHUNK_BYTES:
                await storage.delete(kept.popleft().key)
            await storage.put(_chunk_key(prefix, start), chunk)
        start += len(chunk)


async def _read_chunk(storage: Storage, key: str) -> bytes:
    if (entry := await storage.get(key)) is None:
        raise MissingDataError(key)
    return entry.value


async def _in_chunks(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    buffer = bytearray()
    async for piece in pieces:
        buffer += piece
        while len(buffer) >= CHUNK_BYTES:
            yield bytes(buffer[:CHUNK_BYTES])
            del buffer[:CHUNK_BYTES]
    if buffer:
        yield bytes(buffer)


def _chunk_key(prefix: str, start: int) -> str:
    return f"{prefix}.{start // CHUNK_BYTES}"
