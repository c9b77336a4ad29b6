"""What a worker and its image process say to each other. A job is just the bytes of a file."""

import msgspec

from stanchion_shared.errors import Problem
from stanchion_shared.wire.images import ImageLayout


class Setup(msgspec.Struct, frozen=True):
    settings_json: str
    folder: str


class Ready(msgspec.Struct, frozen=True, tag=True):
    pass


class Prepared(msgspec.Struct, frozen=True, tag=True):
    layout: ImageLayout
    tensors: bytes  # what `VisionTower.encode` takes


class Rejected(msgspec.Struct, frozen=True, tag=True):
    problem: Problem


Reply = Ready | Prepared | Rejected
