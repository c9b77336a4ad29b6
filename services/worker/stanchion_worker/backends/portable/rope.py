"""Rotary positions in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Rotation:
    def __init__(self, positions: Tensor, frequencies: Sequence[float]) -> None:
        """`positions` is `[tokens]`, or `[tokens, frequencies]`."""
        places = positions[:, None, None] if positions.dim() == 1 else positions[:, None]
        angles = places * positions.float().new_tensor(frequencies)
        self._cos, self._sin = angles.cos(), angles.sin()

    def __call__(self, heads: Tensor, first: int = 0, gain: float = 1.0) -> Tensor:
        """Of `[tokens, heads, size]`. The turned part begins at `first`, and takes the gain."""
        if not (half := self._cos.shape[2]):
            return heads
        before, low, high, after = heads.tensor_split([first, first + half, first + 2 * half], 2)
        cos, sin = (self._cos, self._sin) if gain == 1 else (self._cos * gain, self._sin * gain)
        turned = (low * cos - high * sin, high * cos + low * sin)
        return torch.cat([before, *(each.to(heads.dtype) for each in turned), after], dim=2)
