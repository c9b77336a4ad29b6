"""Messages over a socket between processes: each is its length, and then MessagePack."""

import asyncio
import struct
from typing import BinaryIO

import msgspec

_HEADER = struct.Struct("<I")

_encode = msgspec.msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return _HEADER.pack(len(body)) + body


def read_frame(incoming: BinaryIO, max_bytes: int = 2**32) -> bytes | None:
    """None once the other side has gone, or if it announces more than `max_bytes`."""
    try:
        (size,) = _HEADER.unpack(incoming.read(_HEADER.size))
        return body if size <= max_bytes and len(body := incoming.read(size)) == size else None
    except (struct.error, OSError):
        return None


async def receive_frame(incoming: asyncio.StreamReader) -> bytes | None:
    """None once the other side has gone."""
    try:
        return await incoming.readexactly(*_HEADER.unpack(await incoming.readexactly(_HEADER.size)))
    except (asyncio.IncompleteReadError, OSError):
        return None
