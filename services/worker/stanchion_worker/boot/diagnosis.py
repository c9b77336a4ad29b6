"""The process in which `stanchion doctor` examines a device, since that can crash or hang.

It takes a device, and sends each finding to its parent.
"""

import logging
import sys
from collections.abc import Iterator
from importlib import metadata
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import cast

import torch

from stanchion_shared.errors import StartupError
from stanchion_shared.process.children import link_to_parent
from stanchion_shared.process.framing import frame
from stanchion_shared.wire.findings import Finding
from stanchion_worker.backends.base import BLOCK_UNIT, Geometry
from stanchion_worker.backends.builtin import choose_backend, why_absent
from stanchion_worker.models.rope import RopeParameters, rope_frequencies
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.runner import Device, RunnerOptions

# Llama-3.1-8B's. A worker repeats the self-check at start with those of its own model.
_HEADS = AttentionSpec(
    num_heads=32,
    num_kv_heads=8,
    head_size=128,
    rope_frequencies=rope_frequencies(RopeParameters(rope_theta=500_000.0), 128),
)


def examine(device: Device) -> Iterator[Finding]:
    yield from _accelerators()
    yield from _plugins()
    try:
        yield from _self_check(device)
    except StartupError as error:
        yield Finding("backend", str(error), is_problem=True)


def _accelerators() -> Iterator[Finding]:
    for kind in ("cuda", "npu"):
        if reason := why_absent(kind):
            yield Finding(kind, f"none ({reason})")
            continue
        runtime = torch.get_device_module(kind)
        for index in range(runtime.device_count()):
            size = runtime.get_device_properties(index).total_memory / 2**30
            yield Finding(f"{kind}:{index}", f"{runtime.get_device_name(index)}, {size:.0f} GiB")


def _plugins() -> Iterator[Finding]:
    for plugin in metadata.entry_points(group="stanchion.backends"):
        try:
            plugin.load()
        except Exception as error:
            text = f"{plugin.name} cannot be imported ({error}); reinstall or remove its package"
            yield Finding("plug-in", text, is_problem=True)
        else:
            yield Finding("plug-in", f"{plugin.name} ({plugin.value})")


def _self_check(device: Device) -> Iterator[Finding]:
    """Starts the backend as a worker would. Whatever a worker would warn of is a problem here."""
    warnings = BufferingHandler(sys.maxsize)
    logging.getLogger("stanchion_worker").addHandler(warnings)
    options, make_backend = choose_backend("auto", RunnerOptions(folder=Path(), device=device))
    geometry = Geometry(
        layers=(_HEADS,),
        weight_dtype=torch.bfloat16,
        block_size=options.block_size or BLOCK_UNIT,
        context_length=8192,
        max_step_tokens=options.max_step_tokens,
    )
    backend = make_backend(geometry)
    yield Finding("backend", f"{backend.name}: {backend.arithmetic}".replace("torch.", ""))
    for record in warnings.buffer:
        yield Finding("self-check", record.getMessage(), is_problem=True)
    if not warnings.buffer:
        yield Finding("self-check", "every operation agrees with the reference")


def main() -> None:
    with link_to_parent() as parent:
        for finding in examine(cast(Device, sys.argv[1])):
            parent.sendall(frame(finding))


if __name__ == "__main__":
    main()
