"""Packs an adapter's updates for the native kernels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker import _kernels
from stanchion_worker.operations import LowRank

MAX_RANK = 1024  # the kernels have no limit, but beyond it an update costs more than its matrix

_TOP_EXPONENT = 12  # of a matrix's largest value, which leaves float16 26 binades below it
_LEAST_EXPONENT = -100


def pack(updates: Sequence[LowRank | None], dtype: torch.dtype) -> _kernels.Adapter:
    adapter = _kernels.Adapter(len(updates))
    for site, update in enumerate(updates):
        if update:
            (down, down_gain), (up, up_gain) = (_strips(x, dtype) for x in (update.down, update.up))
            adapter.add(site, down, up, len(update.up), down_gain * up_gain)
    return adapter


def _strips(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """[strips, inputs, outputs of a strip], and the power of two that they were divided by."""
    exponent = max(math.frexp(float(matrix.abs().max()))[1], _LEAST_EXPONENT)
    gain, unit = 2.0 ** (exponent - _TOP_EXPONENT), _kernels.STRIP_OUTPUTS
    padded = functional.pad((matrix / gain).to(dtype), (0, 0, 0, -len(matrix) % unit))
    return padded.reshape(-1, unit, matrix.shape[1]).transpose(1, 2).contiguous(), gain
