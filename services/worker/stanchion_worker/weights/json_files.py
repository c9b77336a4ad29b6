"""Reads the JSON files that describe a checkpoint's tensors and model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.model_files import read_text

T = TypeVar("T")


def read_as(
    path: Path,
    kind: type[T],
    remedy: str = "download the model again",
    prepare: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
) -> T:
    """`prepare` may change the file's object before it is checked."""
    try:
        content = json.loads(read_text(path), object_hook=_untagged)
        if prepare and isinstance(content, dict):
            content = prepare(content)
        return msgspec.convert(content, kind, str_keys=True)
    except (ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"cannot read {path} ({error}); {remedy}") from error


def _untagged(fields: dict[str, Any]) -> Any:
    """JSON has no infinity. transformers once wrote it bare, and now tags it."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields
