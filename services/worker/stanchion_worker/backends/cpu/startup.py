"""Builds the cpu backend from those of its kernels that pass the self-check."""

import logging
import os
from collections.abc import Set
from typing import get_args

from stanchion_shared.errors import StartupError
from stanchion_worker import _kernels
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cpu.backend import CpuBackend
from stanchion_worker.backends.self_check import find_faults
from stanchion_worker.runner import ProductType, RunnerOptions

log = logging.getLogger(__name__)

INSTRUCTION_SET_VARIABLE = "STANCHION_INSTRUCTION_SET"


def checked_backend(geometry: Geometry, options: RunnerOptions) -> CpuBackend:
    instruction_set = _choose_instruction_set()
    product_type = next((x for x in get_args(ProductType) if x == options.quantization), None)

    def make_backend(geometry: Geometry, fallbacks: Set[str]) -> CpuBackend:
        return CpuBackend(
            geometry,
            instruction_set=instruction_set,
            num_threads=options.num_threads,
            quantization=product_type,
            keeps_float32=options.dtype == "float32",
            fallbacks=fallbacks,
        )

    faults = find_faults(make_backend, geometry, 0.05 if options.quantization == "int8" else 0.002)
    for name, fault in faults.items():
        log.warning(
            "the cpu backend's %s failed its self-check (%s); the portable one stands in, which "
            "is slower and can make results vary with the batch",
            name,
            fault,
        )
    return make_backend(geometry, faults.keys())


def _choose_instruction_set() -> str:
    usable = _kernels.instruction_sets()
    wanted = os.environ.get(INSTRUCTION_SET_VARIABLE) or usable[0]
    if wanted not in usable:
        raise StartupError(
            f"{INSTRUCTION_SET_VARIABLE} is {wanted!r}; this CPU can run {', '.join(usable)}"
        )
    return wanted
