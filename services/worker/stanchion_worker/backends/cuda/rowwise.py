"""Launches the norms, the activations and the sums of parts."""

from collections.abc import Sequence
from itertools import groupby

import torch
import triton
from torch import Tensor

from stanchion_worker.backends.cuda.kernels import rowwise as kernels
from stanchion_worker.operations import Activation, ClampedSwiglu, Norm, joined_bias

_ELEMENTS = 1024  # for one program, unless a single slice is longer
_PARTS = 8


class SliceNorms:
    """An RMS norm of each of a row's first slices. Each run of equal sizes takes one launch."""

    def __init__(self, norms: Sequence[Norm], epsilon: float, device: torch.device) -> None:
        self._epsilon = epsilon
        self._runs = []
        for _, equal in groupby(norms, key=lambda norm: len(norm.weight)):
            bias = joined_bias(run := list(equal))
            weight = torch.stack([norm.weight for norm in run]).to(device)
            self._runs.append((weight, None if bias is None else bias.to(device)))

    def __call__(self, x: Tensor) -> Tensor:
        output, (num_rows, width), first = torch.empty_like(x), x.shape, 0
        for index, (weight, bias) in enumerate(self._runs if num_rows else [], 1):
            count, size = weight.shape
            num_slices = count if index < len(self._runs) else triton.cdiv(width - first, size)
            padded_size = triton.next_power_of_2(size)
            vectors = max(_ELEMENTS // padded_size, 1)
            kernels.rms_norm[(triton.cdiv(num_rows * num_slices, vectors),)](
                *(x, weight, bias, output, num_rows, self._epsilon),
                WIDTH=width,
                FIRST=first,
                SIZE=size,
                PADDED_SIZE=padded_size,
                SLICES=num_slices,
                NORMED=count,
                VECTORS=vectors,
                num_warps=min(vectors * padded_size // 256, 16),
            )
            first += count * size
        return output


def activate(kind: Activation | ClampedSwiglu, is_gated: bool, x: Tensor) -> Tensor:
    num_rows, width = len(x), x.shape[1] // (1 + is_gated)
    output = x.new_empty(num_rows, width)
    columns = min(triton.next_power_of_2(width), _ELEMENTS)
    rows, clamp = _ELEMENTS // columns, kind if isinstance(kind, ClampedSwiglu) else None
    if num_rows:
        kernels.activate[triton.cdiv(num_rows, rows), triton.cdiv(width, columns)](
            *(x, output, num_rows),
            KIND=None if clamp else kind,
            LIMIT=clamp and clamp.limit,
            SHARPNESS=clamp and clamp.sharpness,
            IS_GATED=is_gated,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
        )
    return output


def sum_parts(
    parts: Tensor,
    gains: Tensor | None,
    residual: Tensor | None,
    output: Tensor,
    chosen: Tensor | None = None,
) -> None:
    """`parts` are [rows, parts, width], and `residual` has the strides of `output`."""
    num_rows, num_parts, width = parts.shape
    kernels.sum_parts[num_rows, triton.cdiv(width, _ELEMENTS // 2)](
        *(parts, gains, chosen, residual, output, num_parts, width, output.stride(0)),
        PARTS=_PARTS,
        COLUMNS=_ELEMENTS // 2,
    )
