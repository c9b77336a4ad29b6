"""The served checkpoint, under the names that adapters use for it."""

import re
from collections.abc import Mapping
from functools import cached_property

from stanchion_worker.checkpoint import text_part
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.weights.registry import open_weights
from stanchion_worker.weights.source import FLOAT_TYPES, Entry


class BaseModel:
    """Its files are opened only for an adapter that holds more than updates of the text part."""

    def __init__(self, options: RunnerOptions, renames: Mapping[str, str]) -> None:
        self._options = options
        self._renames = {**text_part.RENAMES, **renames}

    def own_name(self, name: str) -> str:
        """Of a module or a tensor. Releases of transformers have named them in several ways."""
        name += "."
        if text_part.is_of_tower(name):
            name = "model." + name.removeprefix("model.")
            return name.replace(".vision_tower.vision_model.", ".vision_tower.")[:-1]
        for pattern, replacement in self._renames.items():
            name = re.sub(pattern, replacement, name)
        return name[:-1]

    def floats(self, tensor: str) -> Entry | None:
        """None if there is no such tensor, or it is quantised."""
        entry = next(filter(None, map(self._entries.get, _spellings(tensor))), None)
        return entry if entry and entry.type in FLOAT_TYPES else None

    def has_module(self, module: str) -> bool:
        starts = tuple(f"{each}." for each in _spellings(module))
        return any(f"{name}.".startswith(starts) for name in self._entries)

    def floats_of_shape(self, shape: tuple[int, ...]) -> list[Entry]:
        return [x for x in self._entries.values() if x.shape == shape and x.type in FLOAT_TYPES]

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        given = self._options
        source = open_weights(given.folder, given.dtype, given.quantization, 1).source
        return {self.own_name(name): entry for name, entry in source.entries.items()}


def _spellings(name: str) -> tuple[str, str]:
    """A checkpoint such as GPT-2's is saved without its head, and so without the first name."""
    return name, name.partition(".")[2]
