"""Finds where a file really ends, in the cases in which FFmpeg would take it for a shorter one."""

import math
import os
import struct
from typing import BinaryIO

from stanchion_gateway.audio.audio_errors import damaged, invalid_audio

_RIFF = struct.Struct("<4sI")
_UNKNOWN_SIZE = 0x7F00_0000  # a program that writes to a pipe announces 2 GiB or so, or 4
_MAX_MISCOUNT = 256  # and some count the header twice
_PAGE = struct.Struct("<5s21xB")  # up to the number of its segments, whose lengths follow
_PAGE_START = b"OggS\0"
_TAG_BYTES = 128
_MP3_KBITS = {  # by whether the frame is MPEG-1's
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_MP3_RATES = (44_100, 48_000, 32_000, math.inf)


def drop_tag(file: BinaryIO) -> None:
    """Taggers put ID3v1 after any file, where a decoder takes it for damage."""
    start = file.seek(max(file.seek(0, os.SEEK_END) - _TAG_BYTES, 0))
    if start and file.read(3) == b"TAG":
        file.truncate(start)


def is_cut_mp3_frame(frame: bytes) -> bool:
    header = int.from_bytes(frame[:4])
    if header & 0xFFE6_0000 != 0xFFE2_0000:  # the sync word, and layer III
        return False
    version = header >> 19 & 3  # 3 is MPEG-1, 2 has half its rates, and 0 a quarter
    rate = _MP3_RATES[header >> 10 & 3] / {3: 1, 2: 2}.get(version, 4)
    bits_per_s = 1000 * _MP3_KBITS[version == 3][header >> 12 & 15]
    return len(frame) < (1152 if version == 3 else 576) * bits_per_s // (8 * rate)


def check_end(file: BinaryIO) -> None:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(_RIFF.size).ljust(_RIFF.size)
    magic, announced = _RIFF.unpack(head)
    if magic == b"RIFF" and size + _MAX_MISCOUNT < announced < _UNKNOWN_SIZE:
        raise damaged(f"it has {size} of {announced + _RIFF.size} bytes")
    if head.startswith(_PAGE_START) and _end_of_pages(file) > size:
        raise damaged("its last page breaks off")


def outruns_header(file: BinaryIO) -> bool:
    """Whether a wav's samples go on past their stated end, as when its recorder has crashed."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if file.read(12)[:4] != b"RIFF":
        return False
    name = b""
    while name != b"data" and size - file.tell() >= _RIFF.size:
        name, length = _RIFF.unpack(file.read(_RIFF.size))
        file.seek(length, os.SEEK_CUR)
        if length % 2 and file.read(1) not in (b"", b"\0"):  # not all writers pad a chunk
            file.seek(-1, os.SEEK_CUR)
    if (rest := size - file.tell()) <= _MAX_MISCOUNT:
        return False
    name, length = _RIFF.unpack(file.read(_RIFF.size))
    if name == b"RIFF":
        raise invalid_audio("is several wav files in a row; send each alone, or export them as one")
    is_chunk = name.rstrip().replace(b"_", b"").isalnum() and length < rest
    return not (is_chunk or name.startswith(b"ID3"))


def _end_of_pages(file: BinaryIO) -> int:
    """Many recorders never mark a page as the last, so that mark is not asked for."""
    end = file.seek(0)
    while (head := file.read(_PAGE.size)) and _PAGE_START.startswith(head[: len(_PAGE_START)]):
        _, num_segments = _PAGE.unpack(head.ljust(_PAGE.size))
        end = file.seek(end + _PAGE.size + num_segments + sum(file.read(num_segments)))
    return end
