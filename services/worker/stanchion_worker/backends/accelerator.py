"""What the cuda and npu backends share: torch's products, the self-check and the profiling step."""

import gc
import logging
from collections.abc import Callable, Set
from itertools import count, islice
from typing import ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends import kv_format
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.device_errors import check_alive
from stanchion_worker.backends.draw_tables import DRAWS_AT_ONCE
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.backends.portable.states import MAX_BATCH
from stanchion_worker.backends.self_check import find_faults
from stanchion_worker.operations import AttentionSpec, Unary
from stanchion_worker.plan import Chunk, Draw, StateWrite, StepPlan
from stanchion_worker.runner import DeviceError, RunnerOptions
from stanchion_worker.shard import WHOLE

log = logging.getLogger(__name__)

# Relative to an output's largest value: a few roundings to the activations' type.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.005, torch.float32: 0.002}


class AcceleratorBackend(PortableBackend):
    """The portable backend, in which a subclass replaces the operations that it has kernels for."""

    kernels: ClassVar[frozenset[str]]  # the names of those operations
    # Whether its attention also takes sinks, and the queries of layers that cache nothing.
    has_whole_attention: ClassVar[bool] = False
    _captures_graphs = False
    _shard = WHOLE

    def __init__(self, geometry: Geometry, device: torch.device, fallbacks: Set[str]) -> None:
        """`fallbacks` names the operations that stay portable all the same."""
        super().__init__(geometry, device)
        self._runtime = torch.get_device_module(device)
        if not self._can_attend(geometry):
            fallbacks = {*fallbacks, "attention"}
        self._in_use = self.kernels - fallbacks
        self._dtype = geometry.weight_dtype
        self._cache_dtype = kv_format.cache_dtype(geometry.cache_type, self._dtype)
        self.arithmetic = ", ".join(
            [
                f"{self._library()} on {self._runtime.get_device_name(device)}",
                f"torch {torch.__version__}",
                f"KV {self._cache_dtype}",
                *(f"{name} by torch" for name in sorted(self.kernels & fallbacks)),
            ]
        )

    @classmethod
    def checked(cls, geometry: Geometry, device: torch.device, options: RunnerOptions) -> Self:
        backend = checked_backend(cls, geometry, device)
        # The self-check's models need no graphs: each graph is checked as it is captured.
        backend._captures_graphs = geometry.is_static and not options.enforce_eager
        backend._shard = options.shard
        return backend

    def attention(self, layer: int, sinks: Tensor | None = None) -> Unary[Tensor]:
        if sinks is not None:
            self._need_whole_attention()
        return super().attention(layer, sinks)

    def shared_attention(self, layer: int) -> Unary[Tensor]:
        self._need_whole_attention()
        return super().shared_attention(layer)

    @torch.inference_mode()
    def store(self, layer: int, block_table: list[int], keys_and_values: Tensor) -> None:
        super().store(layer, block_table, keys_and_values)

    def workspace_bytes(self, model: Callable[[], Tensor]) -> int:
        """Runs the largest step on a small cache, and sees what the device gets back after it.

        What it gives up meanwhile would include the weights and pools of workers that start too.
        """
        self._return_unused_memory()
        num_blocks = self._run_largest_step(model)
        self._runtime.synchronize()
        # Torch's allocator keeps what it took, so this is the peak, with graphs.
        free_at_peak = self._runtime.mem_get_info(self.device)[0]
        self._release_cache()
        self._return_unused_memory()
        taken = self._runtime.mem_get_info(self.device)[0] - free_at_peak
        return max(int(taken) - num_blocks * self.block_bytes, 0)

    def _library(self) -> str:
        """The name and version of what supplies the kernels."""
        raise NotImplementedError

    def _can_attend(self, geometry: Geometry) -> bool:
        """By default its storage holds one group, of plain heads, in memory of its own."""
        return not geometry.layout.is_shared and all(map(_is_plain, geometry.layers))

    def _rehearsed_sizes(self, limit: int) -> list[int]:
        """Of steps that are run at start, since they need kernels or memory of their own."""
        return []

    def _all_ranks(self, condition: bool) -> bool:
        """Capturing a graph runs steps, with their exchanges, so ranks do it together or not."""
        return bool(self._shard.least(int(condition)))

    def _need_whole_attention(self) -> None:
        """The geometry does not tell of this, but a model is built before its cache."""
        if "attention" in self._in_use and not self.has_whole_attention:
            self._in_use -= {"attention"}
            self.arithmetic += ", attention by torch"

    def _release_cache(self) -> None:
        """Undoes `prepare`."""
        if self._geometry.states:
            del self._states
        self._pool = None
        del self._cache

    def _run_largest_step(self, model: Callable[[], Tensor]) -> int:
        """As many rows as may yield logits, drawn from in the costliest way. Returns its blocks."""
        geometry, blocks = self._geometry, count()
        length = min(geometry.max_step_tokens, geometry.context_length)
        rows = list(range(geometry.max_step_tokens))
        logit_rows = rows[: geometry.max_logit_rows]

        def table(num_tokens: int, block_size: int) -> list[int]:
            return list(islice(blocks, -(-num_tokens // block_size)))

        sizes = {group.layers[0]: group.block_size for group in geometry.groups}
        cross_tables = {
            x: table(x.cross_length, size) for x, size in sizes.items() if x.cross_length
        }
        adapter = min(geometry.max_loras, 1)  # an empty slot costs as much as a full one

        def chunk(num_tokens: int, keeps_state: bool = True) -> Chunk:
            tables = [cross_tables.get(x) or table(num_tokens, size) for x, size in sizes.items()]
            first, *further = tables or [[]]
            slot = list(islice(blocks, geometry.layout.blocks_per_state if keeps_state else 0))
            writes = (StateWrite(num_tokens, slot),) if slot else ()
            return Chunk(0, num_tokens, first, tuple(further), state_writes=writes, adapter=adapter)

        chunks = [chunk(min(length, len(rows) - first_row)) for first_row in rows[::length]]
        # Many short chunks hold more states at once than a long one. Any stage may have some.
        some = [] if self._all_ranks(not geometry.states) else rows[:MAX_BATCH]
        shorts = [chunk(1, keeps_state=False) for _ in some]
        num_blocks = next(blocks)
        run = self.prepare(model, num_blocks)
        for layer, spec in enumerate(geometry.layers):
            if spec.cross_length:
                entries = torch.zeros(spec.cross_length, spec.cached_values_per_token)
                self.store(layer, cross_tables[spec], entries)
        if some:
            run(StepPlan([0] * len(some), shorts, [], some))
        for size in self._rehearsed_sizes(length):
            short = Chunk(0, size, chunks[0].block_table, chunks[0].further_tables)
            run(StepPlan([0] * size, [short], [], logit_rows[:size]))
        logits = run(StepPlan([0] * len(rows), chunks, [], logit_rows))
        if "sample" in self._in_use:
            sampling = Sampling(top_p=0.9, logit_bias={0: 1.0}, num_top_logprobs=1)
            mask = np.full(-(-logits.shape[1] // 32), -1, np.int32)
            drawn = logit_rows[:DRAWS_AT_ONCE]
            self.sample(logits, [Draw(row, sampling, mask=mask) for row in drawn])
        return num_blocks

    def _return_unused_memory(self) -> None:
        gc.collect()
        self._runtime.empty_cache()


def _is_plain(spec: AttentionSpec) -> bool:
    """Whole heads are rotated, and every other field has its default."""
    return 2 * len(spec.rope_frequencies) == spec.head_size and spec == AttentionSpec(
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_kv_heads,
        head_size=spec.head_size,
        rope_frequencies=spec.rope_frequencies,
        custom_scale=spec.custom_scale,
    )


Kind = TypeVar("Kind", bound=AcceleratorBackend)


def checked_backend(kind: type[Kind], geometry: Geometry, device: torch.device) -> Kind:
    """Builds a backend from those of its kernels that pass the self-check."""
    tolerance = _TOLERANCES[geometry.weight_dtype]
    if geometry.cache_type == "float16":
        tolerance = max(tolerance, _TOLERANCES[torch.float16])
    faults = find_faults(
        lambda sizes, fallbacks: kind(sizes, device, fallbacks), geometry, tolerance
    )
    try:
        check_alive(device)
    except DeviceError as error:
        raise StartupError(
            f"{error}, in the self-check of {next(iter(faults), 'its kernels')}; "
            "--backend portable uses none of the backend's own kernels"
        ) from error
    for name, fault in faults.items():
        if name not in kind.kernels:
            raise StartupError(
                f"torch itself fails the self-check of {name} on this {device.type} device "
                f"({fault}); check that the driver suits this build of torch, and that the device "
                f"has free memory and can compute in {geometry.weight_dtype} (see --dtype)"
            )
        log.warning(
            "the %s backend's %s failed its self-check (%s); the portable one stands in on the "
            "device, which is slower (docs/hardware.md lists the limits and the releases)",
            *(kind.name, name, fault),
        )
    return kind(geometry, device, faults.keys())
