"""Chooses among the backends that come with the package."""

import dataclasses
import importlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.base import Backend, Geometry
from stanchion_worker.backends.device_errors import summary
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.runner import BuiltinBackend, Device, ProductType, RunnerOptions

log = logging.getLogger(__name__)

Choice = tuple[RunnerOptions, Callable[[Geometry], Backend[Any]]]

_REMEDIES = {
    "cuda": "check `nvidia-smi` and install a CUDA build of torch that suits the driver (CUDA 13 "
    "needs driver 580; the image takes CUDA_TORCH_INDEX_URL)",
    "npu": "check `npu-smi info`, source CANN's set_env.sh and install stanchion[npu]",
}


def load_runner(name: BuiltinBackend, options: RunnerOptions) -> ModelRunner:
    return ModelRunner(*choose_backend(name, options))


def choose_backend(name: BuiltinBackend, options: RunnerOptions) -> Choice:
    """The options with the backend's defaults filled in, and what checks and builds it."""
    device = find_device("cpu" if name == "cpu" and options.device == "auto" else options.device)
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
            log.warning(
                "%s, so the portable backend serves: it is several times slower, holds weights "
                "in float32, and its results can vary with the batch; %s",
                problem,
                remedy,
            )
        else:
            # Torch's own threads would spin on the cores that the kernels need.
            torch.set_num_threads(1)
            return options, lambda geometry: checked_backend(geometry, options)
    if options.quantization in get_args(ProductType):
        raise StartupError(
            f"--quantization {options.quantization} needs the cpu backend; leave it out, or give "
            "int4, which every backend takes"
        )
    torch.set_num_threads(options.num_threads)
    if name == "auto" and device.type == "cuda":
        return choose_cuda(options, device)
    if name == "auto" and device.type == "npu":
        return choose_npu(options, device)
    return options, partial(PortableBackend, device=device)


def choose_cuda(options: RunnerOptions, device: torch.device) -> Choice:
    try:
        from stanchion_worker.backends.cuda.backend import CudaBackend
    except ImportError as error:
        remedy = "install the release of Triton that torch asks for"
        if not options.shard.is_alone:  # the others would wait in steps that this rank never runs
            raise StartupError(
                f"Triton cannot be loaded ({error}); {remedy}, or give every host "
                "--backend portable"
            ) from error
        log.warning(
            "Triton cannot be loaded (%s), so the portable backend serves, which is slower; %s",
            error,
            remedy,
        )
        return options, partial(PortableBackend, device=device)
    return options, partial(CudaBackend.checked, device=device, options=options)


def choose_npu(options: RunnerOptions, device: torch.device) -> Choice:
    from stanchion_worker.backends.npu.backend import NpuBackend
    from stanchion_worker.backends.npu.pages import PAGE_SIZE

    options = dataclasses.replace(options, block_size=options.block_size or PAGE_SIZE)
    return options, partial(NpuBackend.checked, device=device, options=options)


def find_device(wanted: Device) -> torch.device:
    if wanted == "auto":
        return torch.device(next((kind for kind in _REMEDIES if not why_absent(kind)), "cpu"))
    if wanted != "cpu" and (reason := why_absent(wanted)):
        raise StartupError(
            f"torch finds no {wanted} device ({reason}); {_REMEDIES[wanted]}, or use --device cpu"
        )
    return torch.device(wanted)


def why_absent(kind: str) -> str | None:
    """None if torch can use an accelerator of this kind."""
    if kind == "npu":
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:  # not installed, or without CANN
            return summary(error)
    if torch.get_device_module(kind).is_available():
        return None
    if kind == "cuda":
        if torch.version.cuda is None:
            return f"torch {torch.__version__} is built without CUDA"
        try:
            torch.get_device_module(kind).init()  # tells a missing driver from one that is too old
        except RuntimeError as error:
            return summary(error).partition(". ")[0]
    return "the driver reports none"
