"""The names of GGUF files, and of the parts of a split one. Needs no reader."""

import re
from pathlib import PurePath
from typing import TypeVar

INDEX = "gguf_index.json"  # marks a folder that was derived from a GGUF file

_Path = TypeVar("_Path", bound=PurePath)
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)


def has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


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
