"""Gives ggml's rarer types wider codes, which hold the same values.

In each of them a run of weights is one scale times small integers. So the greatest common divisor
of the `gguf` package's result is a scale, and no type's layout or codebook is repeated here.
"""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from stanchion_worker.weights.codes import CODE_BITS, Codes, CodeType, Factor
from stanchion_worker.weights.gguf.blocks import Bytes

# The codes that hold the type's integers, and how many of them share a scale.
_WIDER: dict[Type, tuple[CodeType, int]] = {
    Type.IQ1_S: ("int5", 32),
    Type.IQ1_M: ("int5", 16),
    Type.IQ2_XXS: ("int8", 32),
    Type.IQ2_XS: ("int8", 16),
    Type.IQ2_S: ("int8", 16),
    Type.IQ3_XXS: ("int6", 32),
    Type.IQ3_S: ("int5", 32),
    Type.TQ1_0: ("int4", 256),
    Type.TQ2_0: ("int4", 256),
}
RARE_TYPES = _WIDER.keys()
_UNIT = 2.0**-30  # every weight is a multiple of an eighth of the least float16, 2**-24


def widen(rows: Bytes, kind: Type) -> Codes:
    code_type, span = _WIDER[kind]
    zero, weights = 2 ** (CODE_BITS[code_type] - 1), gguf.dequantize(rows, kind)
    runs = weights.reshape(len(rows), -1, span)
    is_finite = np.isfinite(runs).all(axis=2, keepdims=True)
    multiples = np.where(is_finite, runs / _UNIT, 0).astype(np.int64)
    divisors = np.gcd.reduce(multiples, axis=2, keepdims=True).clip(min=1)
    scales = np.where(is_finite, divisors * _UNIT, np.nan).astype(np.float32)
    values = (multiples / divisors + zero).astype(np.uint8).reshape(weights.shape)
    factor = Factor(torch.from_numpy(scales[:, :, 0]), span)
    return Codes(type=code_type, values=torch.from_numpy(values), scales=(factor,), zero=zero)
