"""A source yields named tensors, whatever the format of its files."""

import re
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.text_part import is_of_tower

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TYPES = FLOAT_TYPES | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
MATRIX_NAMES = ("weight", "qweight", "weight_packed", "blocks")  # within a module, by scheme
# Routers and an indexer's head weights are small, and often float32 in a 16-bit model.
_ROUTER = re.compile(r"\.(gate|router(\.\w+)?|weights_proj)\.weight$")


@dataclass(frozen=True)
class Entry:
    type: str  # as the file names it
    shape: tuple[int, ...]
    load: Callable[[], torch.Tensor]  # maps it, so that only the pages that are used are read
    origin: str = ""  # for messages, if it is a part of another tensor


@dataclass(frozen=True)
class Source:
    path: Path
    entries: Mapping[str, Entry]  # by transformers' names
    spell: Callable[[str], str] = str  # gives a missing tensor the name that the file should have

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def matrix(self, module: str) -> str | None:
        """The name of the tensor that holds its weights or their codes."""
        return self.first(module, MATRIX_NAMES)

    def first(self, module: str, names: Iterable[str]) -> str | None:
        """The full name of the first of these that the module has."""
        return next((f"{module}.{x}" for x in names if f"{module}.{x}" in self), None)

    def renamed(self, renames: Mapping[str, str]) -> "Source":
        """Each pattern is replaced in turn, in every name."""
        names = list(self.entries)
        for pattern, replacement in renames.items():
            names = [re.sub(pattern, replacement, name) for name in names]
        return Source(self.path, dict(zip(names, self.entries.values(), strict=True)))

    def entry(
        self, name: str, shape: tuple[int, ...] | None = None, types: Container[str] = FLOAT_TYPES
    ) -> Entry:
        """Checks a tensor by its header alone."""
        entry = self.entries.get(name)
        if entry is None:
            raise StartupError(
                f"{self.path} lacks the tensor {self.spell(name)}; download the model again"
            )
        if entry.type not in types:
            raise StartupError(
                f"{self.label(name)} is stored as {entry.type}, which config.json does not account "
                "for; take both from the same model, or use one in another format"
            )
        if shape is not None and entry.shape != shape:
            self.refuse_shape(name, [shape])
        return entry

    def read(
        self, name: str, shape: tuple[int, ...], types: Container[str] = FLOAT_TYPES
    ) -> torch.Tensor:
        return self.entry(name, shape, types).load()

    def label(self, name: str) -> str:
        return self.entries[name].origin or name

    def refuse_shape(self, name: str, implied: Iterable[tuple[int, ...]]) -> NoReturn:
        shapes = " or ".join(str(list(shape)) for shape in dict.fromkeys(implied))
        raise StartupError(
            f"{self.label(name)} has shape {list(self.entries[name].shape)} where config.json "
            f"implies {shapes}; take both from the same model"
        )

    def float_type(self) -> torch.dtype:
        """That of the matrices; where they differ, the one type that holds them all exactly.

        If every matrix is quantised, the norms tell.
        """
        types = self._weight_types(num_axes=2) or self._weight_types(num_axes=1)
        return types.pop() if len(types) == 1 else torch.float32

    def _weight_types(self, num_axes: int) -> set[torch.dtype]:
        return {
            FLOAT_TYPES[entry.type]
            for name, entry in self.entries.items()
            if len(entry.shape) == num_axes and name.endswith(".weight")
            if entry.type in FLOAT_TYPES and not (is_router(name) or is_of_tower(name))
            if "mtp" not in name.split(".")  # only guesses, and is often copied in as it was
        }


def is_router(tensor: str) -> bool:
    return _ROUTER.search(tensor) is not None
