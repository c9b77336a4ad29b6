"""What the fused attentions share: a pair of paged tensors for each layer, and a step's calls."""

from collections.abc import Callable, Sequence

import torch
import torch_npu
from torch import Tensor

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.npu.pages import Call, Paging, causal_mask
from stanchion_worker.backends.npu.rope import Rope
from stanchion_worker.backends.portable.attention import saturated
from stanchion_worker.plan import Chunk, StepPlan


class PagedStorage:
    _calls: list[Call]

    def __init__(
        self,
        geometry: Geometry,
        layers: Sequence[tuple[Tensor, Tensor]],
        paging: Paging,
    ) -> None:
        """Both tensors are `[pages, PAGE_SIZE, heads, size]`."""
        self._spec = geometry.attention
        self._layers = layers
        self._dtype, device = layers[0][0].dtype, layers[0][0].device
        self.paging = paging
        self.on_call: Callable[[], None] | None = None  # hears of each paged attention
        self._rope = Rope(geometry, device)
        self._mask = causal_mask(device)

    def begin(self, plan: StepPlan) -> None:
        """Works out what all layers share. The plan's copies are the pool's business."""
        if plan.chunks:
            self._begin_rows(plan.chunks, len(plan.token_ids))
            self._plan_calls(plan.chunks)

    def begin_padded(self, chunks: list[Chunk], num_rows: int) -> list[int]:
        """For a graph of so many rows. Returns their contexts' lengths, which it must be told."""
        self._begin_rows(chunks, num_rows)
        self._calls = [self.paging.graph_call(chunks, num_rows)]
        return self._calls[0].lengths

    def _plan_calls(self, chunks: list[Chunk]) -> None:
        raise NotImplementedError

    def _begin_rows(self, chunks: list[Chunk], num_rows: int) -> None:
        padded = self.paging.padded(chunks, num_rows)
        self._rope.begin(padded)
        if not self._spec.cross_length:
            self._slots = self.paging.slots(padded)

    def _write(self, layer: int, first: Tensor, second: Tensor) -> None:
        torch_npu.npu_scatter_pa_kv_cache(
            *map(self._as_cached, (first, second)),
            *self._layers[layer],
            self._slots,
            cache_mode="Norm",
        )

    def _note_call(self) -> None:
        if self.on_call:
            self.on_call()

    def _as_cached(self, heads: Tensor) -> Tensor:
        return (heads if heads.dtype == self._dtype else saturated(heads, self._dtype)).contiguous()


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
