"""Rounds the matrices of a float checkpoint to about four bits, as they are loaded."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.weights.codes import Codes, Factor
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.weight import Weight

_GROUP = 32


@dataclass(frozen=True)
class Int4Reader(WeightReader):
    num_threads: int = 1

    def from_floats(self, values: Tensor) -> Weight:
        return Quantised.whole((len(values), values.shape[1]), partial(_round, values), 4.5)

    def floats(
        self, module: str, shape: tuple[int, int], dtype: torch.dtype | None = None
    ) -> Tensor:
        return WeightReader(self.source, self.dtype).floats(module, shape, dtype)


def _round(values: Tensor, rows: slice | Tensor) -> Codes:
    width = values.shape[1]
    groups = functional.pad(values[rows].float(), (0, -width % _GROUP)).unflatten(1, (-1, _GROUP))
    scales = (groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8).bfloat16()
    codes = (groups / scales).nan_to_num().round().clamp(-8, 7).flatten(1)[:, :width] + 8
    return Codes(type="int4", values=codes.byte(), scales=(Factor(scales[..., 0], _GROUP),), zero=8)
