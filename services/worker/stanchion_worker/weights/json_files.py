"""Reads the JSON files that describe a checkpoint's tensors and model."""

from pathlib import Path
from typing import TypeVar

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.model_files import read_text

T = TypeVar("T")


def read_as(path: Path, kind: type[T], remedy: str = "download the model again") -> T:
    try:
        return msgspec.json.decode(read_text(path), type=kind)
    except msgspec.DecodeError as error:
        raise StartupError(f"cannot read {path} ({error}); {remedy}") from error
