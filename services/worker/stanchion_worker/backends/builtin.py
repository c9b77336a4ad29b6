"""Chooses among the backends that come with the package."""

import importlib
import logging
from typing import Literal

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.runner import Device, RunnerOptions

logger = logging.getLogger(__name__)


def load_runner(name: Literal["auto", "cpu", "portable"], options: RunnerOptions) -> ModelRunner:
    device = _device("cpu" if name == "cpu" and options.device == "auto" else options.device)
    if name == "cpu" and device.type != "cpu":
        raise StartupError(f"the cpu backend cannot use --device {device}; use --backend auto")
    if name != "portable" and device.type == "cpu":
        try:
            from stanchion_worker.backends.cpu.startup import checked_backend
        except ImportError as error:
            problem = f"the CPU kernels cannot be loaded ({error})"
            remedy = "reinstall stanchion with a C++ compiler present"
            if name == "cpu":
                raise StartupError(f"{problem}; {remedy}, or use --backend portable") from error
            logger.warning(
                "%s, so the portable backend serves: it is several times slower, holds weights "
                "in float32, and its results can vary with the batch; %s",
                problem,
                remedy,
            )
        else:
            # Torch's own threads would spin on the cores that the kernels need.
            torch.set_num_threads(1)
            return ModelRunner(options, lambda geometry: checked_backend(geometry, options))
    if options.quantization:
        raise StartupError(
            f"--quantization {options.quantization} needs the cpu backend; leave it out"
        )
    torch.set_num_threads(options.num_threads)
    return ModelRunner(options, lambda geometry: PortableBackend(geometry, device))


def _device(wanted: Device) -> torch.device:
    if wanted == "auto":
        return torch.device(next(filter(_is_present, ("cuda", "npu")), "cpu"))
    if wanted != "cpu" and not _is_present(wanted):
        build = "a CUDA build of torch" if wanted == "cuda" else "CANN and torch-npu"
        raise StartupError(
            f"torch finds no {wanted} device; check the driver and install {build}, "
            "or use --device cpu"
        )
    return torch.device(wanted)


def _is_present(accelerator: str) -> bool:
    if accelerator == "npu":
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError):  # not installed, or installed without CANN
            return False
    return bool(torch.get_device_module(accelerator).is_available())
