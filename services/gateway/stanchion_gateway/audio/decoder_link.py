"""What the gateway and its decoders say to each other."""

import struct

import msgspec

from stanchion_shared.errors import Problem

ORDER = struct.Struct("<QQ")  # the sample rate that is wanted, and the most seconds


class End(msgspec.Struct):
    problem: Problem | None = None  # None: the file has been read to its end
    warnings: list[str] = []


Piece = bytes | End
