"""What the gateway and its decoders say to each other."""

import struct
from typing import NamedTuple

import msgspec

from stanchion_shared.errors import Problem

SAMPLE_BYTES = 2  # samples are mono little-endian int16


class Order(NamedTuple):
    rate: int
    max_seconds: int
    window_samples: int
    hop: int  # between the frames of the model's spectrogram, which the next two describe
    fft_size: int
    num_mel_bins: int


PACKED_ORDER = struct.Struct(f"<{len(Order._fields)}Q")


class Survey(msgspec.Struct, tag=True):
    """Comes before the samples, once all of the file has been found to be sound."""

    num_samples: int
    peak: float | None  # as in `AudioWindow`, of a file that is longer than a window
    warnings: list[str]


class Refusal(msgspec.Struct, tag=True):
    problem: Problem


Piece = bytes | Survey | Refusal  # no bytes are a sign of life
