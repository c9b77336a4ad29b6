"""A step's inputs at addresses that never change, which is where a graph reads them."""

import torch
from torch import Tensor


class InputBuffer:
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        """The first size is the most rows."""
        self._rows = torch.zeros(shape, dtype=dtype, device=device)

    def load(self, rows: Tensor) -> Tensor:
        """Queues a copy from the host, and returns where it will be."""
        own, rows = self._rows[: len(rows)], rows.to(self._rows.dtype)
        return own.copy_(rows if own.is_cpu else rows.pin_memory(), non_blocking=True)
