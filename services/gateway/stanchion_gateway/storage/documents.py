"""JSON values of any size that are written once. Of two writers, the first wins."""

import secrets
from functools import partial
from typing import TypeVar

import msgspec
import zstandard

from stanchion_gateway.storage.base import (
    ABSENT,
    ConflictError,
    MissingDataError,
    Storage,
    StorageFullError,
)
from stanchion_gateway.storage.blobs import CHUNK_BYTES, read_blob, write_whole_blob

Value = TypeVar("Value")


class _Head(msgspec.Struct, omit_defaults=True):
    """Holds a small document itself, and names the blob of a large one."""

    data: bytes = b""
    blob: str = ""
    num_bytes: int = 0


def pack(value: object) -> bytes:
    return zstandard.compress(msgspec.json.encode(value))


def unpack(packed: bytes, kind: type[Value]) -> Value:
    return msgspec.json.decode(zstandard.decompress(packed), type=kind)


def unpacked_size(packed: bytes) -> int:
    return zstandard.frame_content_size(packed)


async def write_document(
    storage: Storage, key: str, packed: bytes, *, is_bulk: bool = True
) -> None:
    """Raises `ConflictError` if the key has one. A blob's chunks lie under the key."""
    put = partial(storage.put, key, revision=ABSENT, is_bulk=is_bulk)
    if len(packed) <= CHUNK_BYTES // 2:
        return await put(msgspec.json.encode(_Head(packed)))
    name = secrets.token_hex(8)  # its own, so that a rival cannot overwrite it
    try:
        await write_whole_blob(storage, f"{key}.{name}", packed, is_bulk=is_bulk)
        return await put(msgspec.json.encode(_Head(blob=name, num_bytes=len(packed))))
    except (ConflictError, StorageFullError):  # or each try would take up more of what is freed
        await storage.delete_under(f"{key}.{name}")
        raise


async def read_document(storage: Storage, key: str) -> bytes | None:
    if (entry := await storage.get(key)) is None:
        return None
    head = msgspec.json.decode(entry.value, type=_Head)
    try:
        chunks = read_blob(storage, f"{key}.{head.blob}", head.num_bytes)
        return head.data or b"".join([chunk async for chunk in chunks])
    except MissingDataError:  # it is being deleted
        return None
