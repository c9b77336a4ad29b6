"""Small files in the hub's cache, in which a machine's engines leave results for one another."""

import hashlib
from pathlib import Path
from typing import TextIO

import huggingface_hub


def records_folder(kind: str) -> Path:
    """Raises `OSError` if it cannot be made."""
    try:
        return huggingface_hub.cached_assets_path("stanchion", subfolder=kind)
    except ValueError as error:  # a file is in the way, as with a home of /dev/null
        raise NotADirectoryError(error) from None


def open_record(kind: str, *key: object) -> TextIO:
    """Empty if it is new, and opened to append. Raises `OSError` if the cache is read-only."""
    return (records_folder(kind) / hashlib.sha256(repr(key).encode()).hexdigest()).open("a+")


def read_record(record: TextIO) -> str | None:
    """None unless it was written to the end."""
    record.seek(0)
    text = record.read()
    return text.removesuffix("\n") if text.endswith("\n") else None


def write_record(record: TextIO, text: str) -> None:
    record.truncate(0)
    print(text, file=record, flush=True)
