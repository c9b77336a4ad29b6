"""Copies to and from the device that do not wait for the work queued on it."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """Torch does not reuse pinned memory until the copies queued from it have run."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory()


def start_download(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """The result waits for this copy, but not for work that is queued after it."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=not tensor.is_cpu)
    host.copy_(tensor, non_blocking=True)
    copied = torch.get_device_module(tensor.device).Event()
    copied.record()

    def wait() -> NDArray[Any]:
        copied.synchronize()
        return host.numpy()

    return wait
