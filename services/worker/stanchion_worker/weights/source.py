"""A source yields named tensors, whatever the format of its files."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.text_part import is_of_tower

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Routers and an indexer's head weights are small, and often float32 in a 16-bit model.
_ROUTER = re.compile(r"\.(gate|router(\.\w+)?|weights_proj)\.weight$")


@dataclass(frozen=True)
class Entry:
    type: str  # as the file names it
    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]  # maps it, so that only the pages that are used are read


@dataclass(frozen=True)
class Source:
    path: Path
    entries: Mapping[str, Entry]  # by transformers' names

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def renamed(self, renames: Mapping[str, str]) -> "Source":
        """Each pattern is replaced in turn, in every name."""
        names = list(self.entries)
        for pattern, replacement in renames.items():
            names = [re.sub(pattern, replacement, name) for name in names]
        return Source(self.path, dict(zip(names, self.entries.values(), strict=True)))

    def read(
        self, name: str, shape: tuple[int, ...], types: Container[str] = FLOAT_TYPES
    ) -> torch.Tensor:
        entry = self.entries.get(name)
        if entry is None:
            raise StartupError(f"{self.path} lacks the tensor {name}; download the model again")
        if entry.type not in types:
            raise StartupError(
                f"{name} is stored as {entry.type}, which config.json does not account for; use "
                "a checkpoint of bfloat16, float16 or float32, or one with W8A8 layers"
            )
        if entry.shape != shape:
            raise StartupError(
                f"{name} has shape {list(entry.shape)} where config.json implies {list(shape)}; "
                "take both from the same model"
            )
        return entry.load()

    def float_type(self) -> torch.dtype:
        """That of the matrices; where they differ, the one type that holds them all exactly."""
        types = {
            FLOAT_TYPES[entry.type]
            for name, entry in self.entries.items()
            if len(entry.shape) == 2 and name.endswith(".weight") and entry.type in FLOAT_TYPES
            if not (_ROUTER.search(name) or is_of_tower(name))
        }
        return types.pop() if len(types) == 1 else torch.float32
