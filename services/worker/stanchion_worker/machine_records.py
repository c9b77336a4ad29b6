"""Small files in the hub's cache, in which a machine's engines leave results for one another."""

import hashlib
from typing import TextIO

import huggingface_hub


def open_record(kind: str, *key: object) -> TextIO:
    """Empty if it is new, and opened to append. Raises `OSError` if the cache is read-only."""
    try:
        folder = huggingface_hub.cached_assets_path("stanchion", subfolder=kind)
    except ValueError as error:  # a file is in the way, as with a home of /dev/null
        raise NotADirectoryError(error) from None
    return (folder / hashlib.sha256(repr(key).encode()).hexdigest()).open("a+")


def read_record(record: TextIO) -> str | None:
    """None unless it was written to the end."""
    record.seek(0)
    text = record.read()
    return text.removesuffix("\n") if text.endswith("\n") else None


def write_record(record: TextIO, text: str) -> None:
    record.truncate(0)
    print(text, file=record, flush=True)
