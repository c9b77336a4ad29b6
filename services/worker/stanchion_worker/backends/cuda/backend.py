"""Triton kernels between torch's own products. A step waits for the device once, for its tokens."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
import triton
from torch import Tensor

from stanchion_worker.backends.accelerator import AcceleratorBackend, checked_backend
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.cuda import kernels, sampler
from stanchion_worker.backends.cuda.attention import TritonAttention, has_kernels
from stanchion_worker.backends.cuda.graphs import DecodeGraphs
from stanchion_worker.backends.cuda.layout import Inputs, Tiling, lay_out
from stanchion_worker.backends.cuda.run_ahead import RunAhead
from stanchion_worker.backends.cuda.transfers import start_download, upload
from stanchion_worker.backends.device_errors import check_alive, summary
from stanchion_worker.backends.portable.attention import PagedAttention
from stanchion_worker.operations import Projection, Unary
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan

log = logging.getLogger(__name__)

_NORM_ELEMENTS = 4096  # for one program, unless a single row is longer
_SWIGLU_ELEMENTS = 2048


class CudaBackend(AcceleratorBackend):
    name = "cuda"
    kernels = frozenset({"rms_norm", "swiglu", "attention", "sample"})
    has_whole_attention = True
    _captures_graphs = False
    _run_ahead: RunAhead | None = None

    @classmethod
    def checked(cls, geometry: Geometry, device: torch.device, *, captures_graphs: bool) -> Self:
        backend = checked_backend(cls, geometry, device)
        # The self-check's models need no graphs: each graph is checked as it is captured.
        backend._captures_graphs = captures_graphs and geometry.is_static
        return backend

    def rms_norm(self, weight: Tensor, epsilon: float) -> Unary[Tensor]:
        if "rms_norm" not in self._in_use:
            return super().rms_norm(weight, epsilon)
        return partial(_rms_norm, weight.to(self.device), epsilon)

    def swiglu(self, gate: Projection, up: Projection) -> Unary[Tensor]:
        if "swiglu" not in self._in_use:
            return super().swiglu(gate, up)
        project = self.linear(gate, up)
        return lambda x: _swiglu(project(x))

    @torch.inference_mode()
    def prepare(self, model: Callable[[], Tensor], num_blocks: int) -> Callable[[StepPlan], Tensor]:
        if "attention" not in self._in_use or not self._geometry.layers:
            return super().prepare(model, num_blocks)
        self._allocate(_storage, num_blocks)
        every = dict(enumerate(self._cache.storages))
        own = {group: x for group, x in every.items() if isinstance(x, TritonAttention)}
        tilings = [storage.tiling(group) for group, storage in own.items()]
        portable_groups = sorted(every.keys() - own.keys())

        def compute(inputs: Inputs) -> Tensor:
            self._token_ids, self._logit_rows = inputs.token_ids, inputs.logit_rows
            self._step_positions = inputs.positions
            for storage, group_inputs in zip(own.values(), inputs.groups, strict=True):
                storage.begin(group_inputs)
            return model()

        # Portable attention's work depends on the contexts' lengths.
        captures = self._captures_graphs and not portable_groups and num_blocks >= len(own)
        graphs = self._capture(compute, tilings) if captures else None

        def run(plan: StepPlan) -> Tensor:
            self._begin_cache(plan, portable_groups)
            if self._pool is None:
                own[0].copy(plan.copies)
            if not plan.chunks:
                return torch.empty(0, 0)
            if graphs is not None and graphs.covers(plan):
                return graphs.replay(plan)
            layout = lay_out(plan, tilings)
            return compute(layout.views(upload(layout.words, self.device))).float()

        if graphs is None:
            return torch.inference_mode()(run)
        self._run_ahead = RunAhead(run, graphs, tilings, self._geometry.context_length)
        return torch.inference_mode()(self._run_ahead.run)

    @torch.inference_mode()
    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        if "sample" not in self._in_use:
            return super().sample(logits.cpu(), draws)
        on_device = sampler.draw_all(logits.to(self.device), draws)
        wait = start_download(on_device)
        if self._run_ahead is not None:
            self._run_ahead.start(draws, on_device[:, sampler.TOKEN_ID])
        outcomes = wait()
        if self._run_ahead is not None:
            self._run_ahead.learn(outcomes[:, sampler.TOKEN_ID].astype(int).tolist())
        return sampler.read_outcomes(outcomes, draws)

    def _positions(self) -> Tensor:
        return self._step_positions.long() if "attention" in self._in_use else super()._positions()

    def _library(self) -> str:
        return f"Triton {triton.__version__}"

    def _can_attend(self, geometry: Geometry) -> bool:
        """If it has kernels for only some groups, the others are portable."""
        return not geometry.layers or any(map(has_kernels, geometry.layers))

    def _release_cache(self) -> None:
        super()._release_cache()
        self._run_ahead = None

    def _capture(
        self, compute: Callable[[Inputs], Tensor], tilings: Sequence[Tiling]
    ) -> DecodeGraphs | None:
        try:
            return DecodeGraphs(compute, self._geometry, tilings, self.device)
        except RuntimeError as error:
            check_alive(self.device)
            log.warning(
                "CUDA graphs cannot be used (%s), which slows decoding; --enforce-eager skips them",
                summary(error),
            )
            self._captures_graphs = False
            return None


def _storage(group: Geometry, *arguments: Any, **options: Any) -> TritonAttention | PagedAttention:
    kind = TritonAttention if has_kernels(group.attention) else PagedAttention
    return kind(group, *arguments, **options)


def _rms_norm(weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    output = torch.empty_like(x)
    num_rows, width = x.shape
    padded_width = triton.next_power_of_2(width)
    rows = max(_NORM_ELEMENTS // padded_width, 1)
    if num_rows:
        kernels.rms_norm[(triton.cdiv(num_rows, rows),)](
            *(x, weight, output, num_rows, epsilon),
            WIDTH=width,
            PADDED_WIDTH=padded_width,
            ROWS=rows,
            num_warps=8,
        )
    return output


def _swiglu(x: Tensor) -> Tensor:
    num_rows, width = len(x), x.shape[1] // 2
    output = x.new_empty(num_rows, width)
    columns = min(triton.next_power_of_2(width), _SWIGLU_ELEMENTS)
    rows = _SWIGLU_ELEMENTS // columns
    if num_rows:
        kernels.swiglu[triton.cdiv(num_rows, rows), triton.cdiv(width, columns)](
            x, output, num_rows, WIDTH=width, ROWS=rows, COLUMNS=columns
        )
    return output
