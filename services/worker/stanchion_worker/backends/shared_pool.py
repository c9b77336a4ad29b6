"""The pool that groups of layers and recurrent states share: `[blocks, block_bytes]` of uint8."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from stanchion_worker.plan import BlockCopy

_ALIGNMENT = 64


def shared_block_bytes(needs: Iterable[int]) -> int:
    most = max(needs)
    return most + -most % _ALIGNMENT


def view_blocks(pool: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """`[blocks, *shape]`, at the start of each block."""
    return torch.unflatten(pool.view(dtype)[:, : math.prod(shape)], 1, shape)


def copy_blocks(pool: Tensor, copies: Iterable[BlockCopy]) -> None:
    for copy in copies:
        pool[copy.destination] = pool[copy.source]
