"""The boundary between the step loop and the encoders of images and audio.

An encoder runs on a thread of its own, but never beside a step. It calls `pause` every few
milliseconds of work, with its device idle. That returns at once while its turn lasts, and raises if
nobody wants the result any more.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stanchion_worker.adapter_runner import LoadedAdapter

Pause = Callable[[], None]


class VisionTower(Protocol):
    def encode(
        self, prepared: bytes, adapter: LoadedAdapter | None, pause: Pause
    ) -> NDArray[np.float32]:
        """From what the image processor made, a row for each of the image's own tokens."""


class SpeechEncoder(Protocol):
    def encode(self, samples: bytes, block_table: list[int], pause: Pause) -> None:
        """Fills these blocks of the cross-attention group."""
