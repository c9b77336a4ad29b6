"""Integer codes as torch-npu's weight-only products take them: signed, in 4 or 8 bits.

Every code keeps its value. Its factors become one scale and one shift in the activations' type.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.npu.limits import require
from stanchion_worker.weights.codes import CODE_BITS, UNUSED, Codes, Factor
from stanchion_worker.weights.quantised import Quantised

CODES_IN_A_WORD = 8
_GROUP_UNIT = 32
_PACKED_AT_ONCE = 2**24  # codes, each of which takes an int32 until then


@dataclass(frozen=True)
class Arrangement:
    """Weights can be held in one matrix if theirs are equal."""

    code_bits: int
    num_inputs: int
    num_groups: int  # in a row
    group_size: int  # the last group is padded to it
    has_shifts: bool
    inputs: tuple[int, ...] | None = field(repr=False)  # as in `Codes`

    @property
    def num_places(self) -> int:
        return self.num_groups * self.group_size


def arrangement_of(weight: Quantised) -> Arrangement:
    codes = weight.part(slice(1)).codes()
    require(codes.type.startswith("int"), "integer codes", codes.type)
    size, width, bits = codes.group_size, codes.values.shape[1], CODE_BITS[codes.type]
    require(size % _GROUP_UNIT == 0, f"groups of a multiple of {_GROUP_UNIT} codes", size)
    return Arrangement(
        code_bits=bits,
        num_inputs=weight.shape[1],
        num_groups=-(-width // (size or width)),
        group_size=size or width,
        has_shifts=bool(codes.minima) or codes.zero != 2 ** (bits - 1),
        inputs=None if codes.inputs is None else tuple(codes.inputs.tolist()),
    )


class SignedCodes(NamedTuple):
    """On the host. A weight is `scale * value + shift`, and rows of zeros fill the last word."""

    values: Tensor  # [outputs, places], in int8
    scales: Tensor  # [outputs, groups], in float32
    shifts: Tensor


def read_signed(weights: Sequence[Quantised], arrangement: Arrangement) -> SignedCodes:
    """Their rows, end to end."""
    num_rows = padded_outputs(sum(map(len, weights)))
    values = torch.zeros(num_rows, arrangement.num_places, dtype=torch.int8)
    scales, shifts = torch.zeros(2, num_rows, arrangement.num_groups)
    middle, row = 2 ** (arrangement.code_bits - 1), 0
    for codes in (piece for weight in weights for piece in weight.pieces()):
        rows = slice(row, row := row + len(codes.values))
        values[rows, : codes.values.shape[1]] = (codes.values - middle).view(torch.int8)
        scales[rows], shifts[rows] = _by_group(codes, arrangement, middle)
    return SignedCodes(values, scales, shifts)


def padded_outputs(count: int) -> int:
    return count + -count % CODES_IN_A_WORD


def check_rounding(exact: SignedCodes, scales: Tensor, shifts: Tensor, code_bits: int) -> bool:
    """Whether these differ from its factors. They may by a rounding, but not by leaving a range."""

    def reach(scales: Tensor, shifts: Tensor) -> float:
        return float((scales.abs() * 2 ** (code_bits - 1) + shifts.abs()).max())

    error = reach(scales - exact.scales, shifts - exact.shifts)
    limit = 2 * torch.finfo(scales.dtype).eps * reach(exact.scales, exact.shifts)
    require(error <= limit, "scales within the range of --dtype", scales.dtype)
    return not torch.equal(scales.float(), exact.scales)


def empty_codes(shape: Sequence[int], is_4_bits: bool, device: torch.device) -> Tensor:
    """For codes of [..., places, outputs]."""
    if not is_4_bits:
        return torch.empty(*shape, dtype=torch.int8, device=device)
    return torch.empty(*shape[:-1], shape[-1] // CODES_IN_A_WORD, dtype=torch.int32, device=device)


def write_codes(held: Tensor, values: Tensor) -> None:
    """`held` is one matrix of `empty_codes`, and `values` are [outputs, places] on the host."""
    step = max(_PACKED_AT_ONCE // len(values), 1)
    for first in range(0, len(held), step):
        some = values[:, first : first + step].contiguous().to(held.device).T.contiguous()
        if held.dtype == torch.int32:
            some = torch_npu.npu_convert_weight_to_int4pack(some.int())
        held[first : first + step].copy_(some)


class InputOrder:
    """Puts each input at its code's place, and zeros at the places that only pad."""

    def __init__(self, arrangement: Arrangement, device: torch.device) -> None:
        width, self._sources = arrangement.num_inputs, None
        self._num_zeros = arrangement.num_places - width
        if arrangement.inputs is not None:
            sources = torch.full([arrangement.num_places], UNUSED, dtype=torch.int32)
            sources[: len(arrangement.inputs)] = torch.tensor(arrangement.inputs)
            self._sources = sources.masked_fill(sources == UNUSED, width).to(device)
            self._num_zeros = min(self._num_zeros, 1)

    def __call__(self, x: Tensor) -> Tensor:
        if self._num_zeros:
            x = functional.pad(x, (0, self._num_zeros))
        return x if self._sources is None else x.index_select(1, self._sources)


def _by_group(codes: Codes, arrangement: Arrangement, middle: int) -> tuple[Tensor, Tensor]:
    size = arrangement.group_size
    starts = torch.arange(arrangement.num_groups) * size

    def product(*factors: Factor) -> Tensor:
        return reduce(torch.mul, (each.at(starts, size).values.float() for each in factors))

    scales = product(*codes.scales)
    zero = product(codes.zero) if isinstance(codes.zero, Factor) else codes.zero
    shifts = scales * (middle - zero)
    return scales, shifts - product(*codes.minima) if codes.minima else shifts
