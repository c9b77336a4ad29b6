"""Rotary positions in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stanchion_worker.backends.slots import places_of, positions_of
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.plan import Chunk


def rope_places(spec: AttentionSpec, chunks: list[Chunk]) -> Tensor:
    """What `Rotation` takes for these chunks' tokens, on the host."""
    if spec.rope_axes and any(chunk.rope_places for chunk in chunks):
        return torch.tensor(places_of(chunks))[list(spec.rope_axes)].T
    return torch.tensor(positions_of(chunks), dtype=torch.long)


class Rotation:
    def __init__(self, positions: Tensor, frequencies: Sequence[float]) -> None:
        """`positions` is `[tokens]`, or `[tokens, frequencies]`."""
        places = positions[:, None, None] if positions.dim() == 1 else positions[:, None]
        angles = places * positions.float().new_tensor(frequencies)
        self.cos, self.sin = angles.cos(), angles.sin()

    def __call__(self, heads: Tensor, first: int = 0, gain: float = 1.0) -> Tensor:
        """Of `[tokens, heads, size]`. The turned part begins at `first`, and takes the gain."""
        if not (half := self.cos.shape[2]):
            return heads
        before, low, high, after = heads.tensor_split([first, first + half, first + 2 * half], 2)
        cos, sin = (self.cos, self.sin) if gain == 1 else (self.cos * gain, self.sin * gain)
        turned = (low * cos - high * sin, high * cos + low * sin)
        return torch.cat([before, *(each.to(heads.dtype) for each in turned), after], dim=2)
