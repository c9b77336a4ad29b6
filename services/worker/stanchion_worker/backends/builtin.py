"""Chooses among the backends that come with the package."""

import importlib
from typing import Literal

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.runner import Device, RunnerOptions


def load_runner(name: Literal["auto", "cpu", "portable"], options: RunnerOptions) -> ModelRunner:
    device = _device(options.device)
    if name == "cpu":
        raise StartupError("the cpu backend's kernels are not built; use --backend portable")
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
