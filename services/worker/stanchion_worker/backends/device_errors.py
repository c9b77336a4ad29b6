"""Tells apart what an accelerator raises: a lack of memory, a broken context, or a mere error."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.runner import DeviceError, StepTooLargeError


@contextmanager
def classified_errors(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (DeviceError, StartupError):  # the device may not answer, and the error says why
        raise
    except Exception as error:
        check_alive(device)
        # Older releases of torch-npu raise a plain RuntimeError.
        if isinstance(error, torch.OutOfMemoryError) or "NPU out of memory" in str(error):
            raise StepTooLargeError(summary(error)) from error
        raise


def check_alive(device: torch.device) -> None:
    """After a fault such as an illegal access, every later call in the process fails too.

    Asking the device is surer than reading the first error, whose wording varies by release.
    """
    try:
        torch.get_device_module(device).synchronize()
    except RuntimeError as error:
        raise DeviceError(f"the {device.type} device has failed: {summary(error)}") from error


def summary(error: Exception) -> str:
    """Drivers and compilers append pages of advice to the line that matters."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
