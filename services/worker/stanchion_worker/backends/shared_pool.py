"""The pool that groups of layers and recurrent states share: `[blocks, block_bytes]` of uint8.

A pool may also be cut into planes, each of which holds the same part of every block. It is then
`[blocks, planes, plane_bytes]`, with the planes first in memory.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from stanchion_worker.plan import BlockCopy

_ALIGNMENT = 64


class Region:
    """So many entries at one place in every block, of either kind of pool.

    Only contiguous tensors are indexed. Given a view with gaps, such as one layer of every block,
    torch-npu first copies all of it.
    """

    def __init__(
        self, pool: Tensor, offset: int, shape: tuple[int, int], dtype: torch.dtype
    ) -> None:
        """`offset` is in bytes, and `shape` is `[entries, width]`."""
        (count, self._width), planes = shape, planes_of(pool)
        _, num_blocks, plane_bytes = planes.shape
        entry_bytes = self._width * dtype.itemsize
        # The memory is taken as rows of this many bytes, none of which spans two entries or planes.
        unit = math.gcd(entry_bytes, offset, plane_bytes)
        self._rows = planes.view(-1, unit).view(dtype)
        self._block_stride = stride = plane_bytes // unit
        own = torch.arange(offset // unit, (offset + count * entry_bytes) // unit)
        in_first_block = own // stride * num_blocks * stride + own % stride
        self._first_rows = in_first_block.view(count, -1).to(pool.device)

    def read(self, blocks: Tensor) -> Tensor:
        """`[blocks * entries, width]`."""
        rows = self._first_rows.add(blocks[:, None, None], alpha=self._block_stride)
        return self._rows.index_select(0, rows.flatten()).view(-1, self._width)

    def write(self, blocks: Tensor, values: Tensor, entries: Tensor | None = None) -> None:
        """Each row of `values` goes to a block and an entry of it. A lone entry needs no name."""
        first_rows = self._first_rows if entries is None else self._first_rows[entries]
        rows = first_rows.add(blocks[:, None], alpha=self._block_stride)
        self._rows[rows.flatten()] = values.reshape(rows.numel(), -1)


def shared_block_bytes(needs: Iterable[int]) -> int:
    most = max(needs)
    return most + -most % _ALIGNMENT


def planar_pool(num_blocks: int, num_planes: int, plane_bytes: int, device: torch.device) -> Tensor:
    planes = torch.empty(num_planes, num_blocks, plane_bytes, dtype=torch.uint8, device=device)
    return planes.transpose(0, 1)


def planes_of(pool: Tensor) -> Tensor:
    """`[planes, blocks, plane_bytes]`, which is contiguous."""
    return pool[None] if pool.dim() == 2 else pool.transpose(0, 1)


def view_blocks(pool: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """`[blocks, *shape]`, at the start of each block of a pool without planes."""
    return torch.unflatten(pool.view(dtype)[:, : math.prod(shape)], 1, shape)


def copy_blocks(pool: Tensor, copies: Iterable[BlockCopy]) -> None:
    for copy in copies:
        if pool.dim() == 2:
            pool[copy.destination] = pool[copy.source]
        else:
            rows = planes_of(pool).flatten(0, 1).view(torch.int32)
            first_rows = torch.arange(0, len(rows), len(pool), device=pool.device)
            rows[first_rows + copy.destination] = rows[first_rows + copy.source]
