"""Rotary positions by torch-npu. The angles are the host's work, where they are exact enough."""

import torch
import torch_npu
from torch import Tensor

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.npu.input_buffer import InputBuffer
from stanchion_worker.backends.portable.attention import sharpening_gains
from stanchion_worker.backends.portable.rope import Rotation, rope_places
from stanchion_worker.backends.slots import positions_of
from stanchion_worker.plan import Chunk


class Rope:
    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self._spec = spec = geometry.attention
        self._size = 2 * len(spec.rope_frequencies)
        rows, dtype = geometry.max_step_tokens, geometry.weight_dtype
        self._buffers = [InputBuffer((rows, 1, self._size), dtype, device) for _ in ("cos", "sin")]
        self._gain_buffer = InputBuffer((rows, 1, 1), torch.float32, device)

    def begin(self, chunks: list[Chunk]) -> None:
        if self._size:
            rotation = Rotation(rope_places(self._spec, chunks), self._spec.rope_frequencies)
            self._cos, self._sin = (
                buffer.load(half.repeat(1, 1, 2))[None]
                for buffer, half in zip(self._buffers, (rotation.cos, rotation.sin), strict=True)
            )
        if sharpening := self._spec.sharpening:
            gains = sharpening_gains(sharpening, torch.tensor(positions_of(chunks)))
            self._gains = self._gain_buffer.load(gains[:, None, None])

    def keys(self, heads: Tensor, gain: float = 1.0) -> Tensor:
        """Of `[tokens, heads, size]`, whose start is turned. The result is contiguous."""
        if not self._size:
            return heads.contiguous()
        # The four-dimensional form is the one that every release documents.
        part = heads[..., : self._size].contiguous()[None]
        turned: Tensor = torch_npu.npu_rotary_mul(part, self._cos, self._sin)[0]
        if gain != 1:
            turned = turned * gain
        if self._size == heads.shape[2]:
            return turned
        return torch.cat([turned, heads[..., self._size :]], dim=2)

    def queries(self, heads: Tensor) -> Tensor:
        return self.sharpened(self.keys(heads, self._spec.rope_gain))

    def sharpened(self, heads: Tensor) -> Tensor:
        return (heads * self._gains).to(heads.dtype) if self._spec.sharpening else heads
