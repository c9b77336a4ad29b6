"""Recognises GGUF files, and the parts of a split one, without the `gguf` package."""

import contextlib
import re
from pathlib import Path, PurePath
from typing import TypeVar

INDEX = "gguf_index.json"  # marks a folder that was derived from a GGUF file
OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")  # of GGML, which came before

_Path = TypeVar("_Path", bound=PurePath)
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)


def has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_meant_as_gguf(path: Path) -> bool:
    """Ollama and the hub's cache keep such files under their digests."""
    if not has_suffix(path.name):
        with contextlib.suppress(OSError), path.open("rb") as file:
            return file.read(4) in (b"GGUF", *OLD_MAGICS)
    return has_suffix(path.name)


def stem(name: str) -> str:
    """Without the suffix and a part's number."""
    part = _PART.fullmatch(name)
    return part["stem"] if part else name[: -len(".gguf")]


def all_parts(part: _Path) -> list[_Path]:
    """In order, whether they exist or not. A whole file is its own only part."""
    named = _PART.fullmatch(part.name)
    if named is None or not 1 <= int(named["number"]) <= int(named["count"]):
        return [part]
    return [
        part.with_name(f"{named['stem']}-{number:05}-of-{named['count']}{named['suffix']}")
        for number in range(1, int(named["count"]) + 1)
    ]


def stamps(first_part: Path) -> list[list[int]]:
    """They change when any part is replaced or written to. One that is absent has none."""
    found = []
    for part in all_parts(first_part):
        with contextlib.suppress(OSError):
            status = part.stat()
            found.append([status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return found
