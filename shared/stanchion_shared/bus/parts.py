"""Splits a payload into parts that fit a transport's limit, and joins them again."""

import os
import struct
from collections.abc import Iterator

_WHOLE = b"\0"
_PART = b"\1"
_HEADER = struct.Struct("<c8sII")  # marker, payload id, index, count
_MAX_UNFINISHED = 64


def split(payload: bytes, max_bytes: int) -> Iterator[bytes]:
    if len(payload) < max_bytes:
        yield _WHOLE + payload
        return
    payload_id = os.urandom(8)
    size = max_bytes - _HEADER.size
    starts = range(0, len(payload), size)
    for index, start in enumerate(starts):
        yield _HEADER.pack(_PART, payload_id, index, len(starts)) + payload[start : start + size]


class Joiner:
    """Parts of different payloads may interleave. A payload that lacks one is dropped whole."""

    def __init__(self) -> None:
        self._unfinished: dict[bytes, list[bytes]] = {}

    def add(self, part: bytes) -> bytes | None:
        if part.startswith(_WHOLE):
            return part[1:]
        if not part.startswith(_PART) or len(part) < _HEADER.size:
            return None
        _, payload_id, index, count = _HEADER.unpack_from(part)
        pieces = self._unfinished.pop(payload_id, [])
        if index != len(pieces):
            return None
        pieces.append(part[_HEADER.size :])
        if len(pieces) == count:
            return b"".join(pieces)
        self._unfinished[payload_id] = pieces
        if len(self._unfinished) > _MAX_UNFINISHED:
            del self._unfinished[next(iter(self._unfinished))]
        return None
