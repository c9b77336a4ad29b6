"""The npu backend's cache: which groups of layers are fused, and the memory that they share."""

import logging

import torch
from torch import Tensor

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.npu import attention, latent_attention
from stanchion_worker.backends.npu.attention import FusedAttention
from stanchion_worker.backends.npu.latent_attention import LATENT_SIZE, ROPE_SIZE, LatentAttention
from stanchion_worker.backends.npu.pages import PAGE_SIZE, SPARE_BLOCKS, Paging
from stanchion_worker.backends.npu.planes import (
    MAX_TENSOR_BYTES,
    VALUE_BYTES,
    Planes,
    cut_planes,
    place,
)
from stanchion_worker.backends.npu.stale_slots import MAX_CLEARED_BYTES, StaleSlots
from stanchion_worker.backends.portable.attention import PagedAttention
from stanchion_worker.backends.shared_pool import copy_blocks, planar_pool, planes_of
from stanchion_worker.backends.slots import group_chunks
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.plan import Chunk, StepPlan

log = logging.getLogger(__name__)


class FusedCache:
    """It learns of sinks and of latent heads as the model is built, before it is allocated."""

    def __init__(
        self, geometry: Geometry, dtype: torch.dtype, device: torch.device, is_in_use: bool
    ) -> None:
        self._is_in_use = is_in_use
        self._geometry, self._dtype, self._device = geometry, dtype, device
        self.with_sinks: set[AttentionSpec] = set()
        self.expands_latents = True
        self._pools: list[Tensor] = []
        self._stale: dict[int, StaleSlots] = {}  # by group

    @property
    def groups(self) -> list[Geometry]:
        """Those that are fused. The others are portable, in the same pool."""
        return [group for group in self._geometry.groups if self.takes(group.layers[0])]

    def takes(self, spec: AttentionSpec) -> bool:
        return self._is_in_use and not (self._wrong_option() or self._obstacle(spec))

    def log_obstacles(self) -> bool:
        """Returns whether there are any. Only those that a flag would remove are warnings."""
        if not self._is_in_use:
            return False
        slower = "so the portable attention stands in on the device, which is slower"
        obstacles = [self._obstacle(group.layers[0]) for group in self._geometry.groups]
        for obstacle in filter(None, obstacles):
            log.info("torch-npu's attention takes no layer with %s, %s", obstacle, slower)
        if not all(obstacles) and (wanted := self._wrong_option()):
            log.warning("torch-npu's attention needs %s, %s", wanted, slower)
        return self.groups != self._geometry.groups

    @property
    def block_bytes(self) -> int:
        return sum(planes.block_bytes for planes in self._planes())

    @property
    def max_blocks(self) -> int:
        return MAX_TENSOR_BYTES // max(planes.size for planes in self._planes()) - SPARE_BLOCKS

    @property
    def unprofiled_bytes(self) -> int:
        latents = (group for group in self.groups if group.attention.latent_size)
        clearing = MAX_CLEARED_BYTES if self.groups else 0
        return clearing + sum(map(latent_attention.unprofiled_bytes, latents))

    def allocate(self, num_blocks: int) -> Tensor | None:
        """Returns the pool that other storages may share."""
        self._pools = [
            planar_pool(num_blocks + SPARE_BLOCKS, planes.count, planes.size, self._device)
            for planes in self._planes()
        ]
        for pool in self._pools:
            planes_of(pool).zero_()
        return self._pools[0] if len(self._pools) == 1 else None

    def release(self) -> None:
        self._pools, self._stale = [], {}

    def storage(
        self,
        group: Geometry,
        num_blocks: int,
        dtype: torch.dtype,
        device: torch.device,
        pool: Tensor | None = None,
    ) -> FusedAttention | LatentAttention | PagedAttention:
        if not self.takes(group.layers[0]):
            return PagedAttention(group, num_blocks, dtype, device, pool)
        if pool is not None:
            tensors, stride = place(group, pool, dtype)
            paging = Paging(group, num_blocks, stride, len(tensors[0]), device)
            self._stale[self._geometry.groups.index(group)] = StaleSlots(paging, [(pool, tensors)])
            return FusedAttention(
                group, list(zip(tensors[::2], tensors[1::2], strict=True)), paging
            )
        latents, ropes = (
            planes_of(each).view(dtype).view(len(group.layers), -1, PAGE_SIZE, 1, size).unbind()
            for each, size in zip(self._pools, (LATENT_SIZE, ROPE_SIZE), strict=True)
        )
        paging = Paging(group, num_blocks, group.block_size // PAGE_SIZE, len(latents[0]), device)
        self._stale[0] = StaleSlots(paging, list(zip(self._pools, (latents, ropes), strict=True)))
        storage = LatentAttention(group, list(zip(latents, ropes, strict=True)), paging)
        storage.expands = self.expands_latents
        return storage

    def begin(self, plan: StepPlan) -> None:
        """Makes the plan's copies, and readies the pages that it writes."""
        for pool in self._pools:
            copy_blocks(pool, plan.copies)
        for group, stale in self._stale.items():
            if self._geometry.groups[group].layers[0].cross_length:
                continue
            chunks = group_chunks(plan.chunks, group)
            if plan.hidden_rows is None:
                stale.clear(plan.copies, chunks)
            else:
                stale.note(chunks)

    def begin_store(self, layer: int, block_table: list[int]) -> None:
        """Readies the pages of cross-attention, which no step writes."""
        spec, groups = self._geometry.layers[layer], self._geometry.groups
        for group, stale in self._stale.items():
            if spec.cross_length and groups[group].layers[0] == spec:
                stale.clear([], [Chunk(0, spec.cross_length, block_table)])

    def _planes(self) -> list[Planes]:
        """Of each pool. Latents and their rotated parts differ in width, and so have one each."""
        fused = self.groups
        if fused[0].attention.latent_size:
            count, per_value = len(fused[0].layers), fused[0].block_size * VALUE_BYTES
            return [Planes(count, size * per_value) for size in (LATENT_SIZE, ROPE_SIZE)]
        return [cut_planes(fused, max(self._geometry.block_needs(self._dtype)))]

    def _wrong_option(self) -> str | None:
        if (size := self._geometry.block_size) % PAGE_SIZE:
            return f"a --block-size that is a multiple of {PAGE_SIZE}, got {size}"
        if self._dtype.itemsize != VALUE_BYTES:
            return f"a KV cache of 16-bit floats (--dtype, --kv-cache-dtype), got {self._dtype}"
        return None

    def _obstacle(self, spec: AttentionSpec) -> str | None:
        if not spec.latent_size:
            return attention.obstacle(spec, self._dtype, spec in self.with_sinks)
        if self._geometry.layout.is_shared:
            return "latents beside layers of another kind"
        return latent_attention.obstacle(spec)
