"""What the step loop needs of a runner that computes LoRA adapters."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray


class LoadedAdapter(Protocol):
    @property
    def digest(self) -> str:
        """Of the bytes that were read."""

    @property
    def num_bytes(self) -> int: ...

    @property
    def tower_updates(self) -> Mapping[str, tuple[NDArray[np.float32], NDArray[np.float32]]]:
        """By module of a vision tower, as transformers names it: `A`, and `B` times its scale."""


@runtime_checkable
class AdapterRunner(Protocol):
    def read_adapter(self, folder: Path) -> LoadedAdapter:
        """On any thread. Raises a `RequestError` with the reason if it cannot be computed."""

    def place_adapter(self, slot: int, adapter: LoadedAdapter) -> None:
        """Between steps. Slots are 1 to `max_loras`. After an error the slot holds nothing."""
