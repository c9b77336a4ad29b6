"""Cuts a pool into planes, so that every layer's keys and values are contiguous tensors of pages.

Each block has one piece of each tensor, of a few pages. Pieces lie side by side in a plane, and a
tensor is its plane from its first piece on. Its pages then include its neighbours', which its
block table never names. One plane for the whole pool would do as well, but for the limit of 2**31
values in a tensor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.npu.pages import PAGE_SIZE
from stanchion_worker.backends.shared_pool import planes_of

VALUE_BYTES = 2
MAX_TENSOR_BYTES = (2**31 - 1) * VALUE_BYTES
_MAX_GROWTH = 2  # of a plane beyond the least possible size, for the sake of filling it


@dataclass(frozen=True)
class Planes:
    count: int
    size: int  # in bytes, of one block's part

    @property
    def block_bytes(self) -> int:
        return self.count * self.size


def cut_planes(groups: Sequence[Geometry], other_bytes: int) -> Planes:
    """The least memory for a block of any of these groups, or of `other_bytes` of anything."""
    unit = math.lcm(*map(_page_bytes, groups))
    least = -(-max(map(_piece_bytes, groups)) // unit) * unit

    def of_size(size: int) -> Planes:
        counts = (-(-2 * len(group.layers) // (size // _piece_bytes(group))) for group in groups)
        return Planes(max(*counts, -(-other_bytes // size)), size)

    candidates = map(of_size, range(least, _MAX_GROWTH * least + 1, unit))
    return min(candidates, key=lambda planes: planes.block_bytes)


def place(group: Geometry, pool: Tensor, dtype: torch.dtype) -> tuple[list[Tensor], int]:
    """Each layer's keys and values, all of one shape; and the pages from block to block."""
    spec, per_piece = group.attention, group.block_size // PAGE_SIZE
    planes = planes_of(pool)
    pages = planes.view(dtype).view(len(planes), -1, PAGE_SIZE, spec.num_kv_heads, spec.head_size)
    stride = pages.shape[1] // len(pool)
    num_pages = pages.shape[1] - stride + per_piece
    places = (divmod(index, stride // per_piece) for index in range(2 * spec.num_layers))
    return [pages[plane, piece * per_piece :][:num_pages] for plane, piece in places], stride


def _page_bytes(group: Geometry) -> int:
    return PAGE_SIZE * group.attention.num_kv_heads * group.attention.head_size * VALUE_BYTES


def _piece_bytes(group: Geometry) -> int:
    return group.block_size // PAGE_SIZE * _page_bytes(group)
