"""The cpu backend's cache: a lone group's own pool, or the one that all storages share."""

from dataclasses import replace

import torch
from torch import Tensor

from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.kv_storage import KVStorage
from stanchion_worker.backends.shared_pool import shared_block_bytes


def without_layers(geometry: Geometry) -> Geometry:
    """For the side that does not attend. Its states stay where they are."""
    return replace(geometry, layers=(), agreed_layout=replace(geometry.layout, block_sizes=()))


class Cache:
    def __init__(
        self,
        geometry: Geometry,
        processor: _kernels.Processor,
        format_: _kernels.Format,
        *,
        attends: bool,
        portable_bytes: int,
    ) -> None:
        """If it does not attend, the portable backend does. That needs so much of a block."""
        specs = list(dict.fromkeys(geometry.layers))
        rounds_weights = geometry.weight_dtype != torch.float32

        def make_storage(group: Geometry) -> _kernels.GroupStorage:
            table, size = specs.index(group.layers[0]), group.block_size
            return _kernels.group_storage(
                processor, group.attention, table, size, format_, rounds_weights
            )

        groups = KVStorage(geometry if attends else without_layers(geometry), make_storage)
        self._storages: list[_kernels.GroupStorage] = groups.storages
        self.places = groups.places  # by layer: its storage, and its index in that
        self.states = [
            _kernels.StateStorage(*geometry.state_place(state), size)
            for state, size in enumerate(geometry.states)
        ]
        self._processor = processor
        self._is_shared = geometry.layout.is_shared
        self._pool: _kernels.SharedPool | None = None
        needs = [portable_bytes, *(storage.block_bytes for storage in self._storages)]
        if self._is_shared:
            needs = [shared_block_bytes([*needs, geometry.state_bytes_per_block])]
        self.block_bytes = max(needs)

    def allocate(self, num_blocks: int) -> Tensor | None:
        """Returns the shared pool, if there is one, as `[blocks, bytes]`."""
        if not self._is_shared:
            for storage in self._storages:
                storage.allocate(num_blocks)
            return None
        self._pool = _kernels.SharedPool(self._processor, self.block_bytes, num_blocks)
        for storage in self._storages:
            storage.place_in(self._pool)
        for state in self.states:
            state.place_in(self._pool)
        return torch.from_numpy(self._pool.view())

    def store(self, layer: int, block_table: list[int], keys_and_values: Tensor) -> None:
        storage, index = self.places[layer]
        storage.fill(index, block_table, keys_and_values.contiguous().numpy())

    def begin(self, step: _kernels.Step) -> None:
        if self._pool:
            self._pool.copy_blocks(step)
        for storage in self._storages:
            storage.begin(step)
