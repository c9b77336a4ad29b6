"""Divides a tower's work into pieces of a few milliseconds, between which it pauses.

Work is counted in multiplications and not timed, so an image is always divided in the same way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stanchion_worker.towers import Pause

MAX_ROWS = 4096  # in one call of a backend
ROW_UNIT = 64  # pieces begin at multiples of it

_PER_THREAD = 640 * 10**6
_ON_ACCELERATOR = 500 * 10**9
_LARGE_TENSOR = 2**20  # values


class PausingTorch(TorchFunctionMode):
    """Pauses after each of torch's own large results, of which rope has a dozen in a row."""

    def __init__(self, pause: Pause) -> None:
        self._pause = pause

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.numel() >= _LARGE_TENSOR:
            self._pause()
        return result


class Pacer:
    def __init__(self, device: torch.device, num_threads: int) -> None:
        self.pause: Pause = lambda: None  # that of the current image
        self.budget = _PER_THREAD * num_threads if device.type == "cpu" else _ON_ACCELERATOR
        self._device = device
        self._spent = 0

    def rest(self) -> None:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize()
        self._spent = 0
        self.pause()

    def spend(self, num_multiplications: int) -> None:
        """Before the work, which would otherwise make the piece too long."""
        if self._spent and self._spent + num_multiplications > self.budget:
            self.rest()
        self._spent += num_multiplications

    def in_pieces(self, apply: Callable[[Tensor], Tensor], row_cost: int, x: Tensor) -> Tensor:
        """Applies a function of each row alone to [..., width]."""
        rows = x.flatten(0, -2)
        size = min(max(self.budget // row_cost // ROW_UNIT, 1) * ROW_UNIT, MAX_ROWS)
        result = apply(rows[:size] if len(rows) > size else rows)
        if len(rows) > size:
            first, result = result, result.new_empty(len(rows), result.shape[1])
            result[:size] = first
            for start in range(size, len(rows), size):
                result[start : start + size] = apply(rows[start : start + size])
        return result.view(*x.shape[:-1], -1)
