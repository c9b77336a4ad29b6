"""A matrix, or one for each expert, as the product kernels read it.

A row's codes are cut into units of four 32-bit words. A word has eight slots for the low four bits
of a code, or four slots for 8-bit codes. Slots `2 * i` and `2 * i + 1` of word `w` hold the unit's
codes `8 * i + 2 * w` and the next, which is how a tensor core spreads a row over four threads. Any
further bits of a word's codes are in `high`. Factors keep their stored types.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from stanchion_worker.operations import Projection, joined_bias
from stanchion_worker.weights.codes import CODE_BITS, UNUSED, Codes, Factor, levels
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Weight

UNIT_WORDS = 4
_FLOAT_UNIT = 8  # 16 bytes, the most that a thread loads at once
_WHOLE_ROW = 2**30  # as a span
_SPANS = "scale_span", "outer_scale_span", "zero_span", "minimum_span", "outer_minimum_span"
_HIGH_TYPES = {5: torch.uint8, 6: torch.int16}

_Piece = tuple[Tensor, list[Tensor | None]]  # some rows of the words, and of the next `Tensors`


class Format(NamedTuple):
    """What a kernel is compiled for. A factor that is absent has a span of 0."""

    kind: str  # a `CodeType`, or "float"
    places: int  # in a row, which is padded to whole units
    unit: int  # its places
    run: int = 0  # places that share all their factors: a unit, or half of one
    bits: int = 0
    zero: int = 0
    has_offsets: bool = False
    scale_type: str = ""
    scale_span: int = 0
    outer_scale_span: int = 0
    zero_span: int = 0
    minimum_span: int = 0
    outer_minimum_span: int = 0


class Tensors(NamedTuple):
    """Up to the bias they have one row for each output of each expert."""

    words: Tensor  # or the floats
    high: Tensor | None = None
    scale: Tensor | None = None
    outer_scale: Tensor | None = None
    zero: Tensor | None = None
    minimum: Tensor | None = None
    outer_minimum: Tensor | None = None
    bias: Tensor | None = None
    table: Tensor | None = None  # of iq4's levels
    # The bits of the float `2 ** Format.bits`. As a constant, it would cost an instruction a code.
    exponent: int = 0


@dataclass(frozen=True)
class Layout:
    """Weights can lie side by side in one matrix if theirs are equal."""

    format: Format
    factor_types: tuple[torch.dtype, ...] = ()
    inputs: bytes = field(default=b"", repr=False)  # `Codes.inputs`, if there are any


def layout_of(weight: Weight) -> Layout:
    if not isinstance(weight, Quantised | W8A8):
        return Layout(Format("float", _padded(weight.shape[1], _FLOAT_UNIT), _FLOAT_UNIT))
    codes = _quantised(weight).part(slice(1)).codes()
    bits, factors = CODE_BITS[codes.type], _factors(codes)
    unit = UNIT_WORDS * (4 if bits == 8 else 8)
    form = Format(
        *(codes.type, _padded(codes.values.shape[1], unit), unit, math.gcd(codes.group_size, unit)),
        bits,
        0 if isinstance(codes.zero, Factor) else codes.zero,
        bool(codes.zero or codes.minima),
        str(codes.scales[0].values.dtype).removeprefix("torch."),
        *(0 if x is None else _WHOLE_ROW if x.is_per_row else x.span for x in factors),
    )
    inputs = b"" if codes.inputs is None else codes.inputs.long().numpy().tobytes()
    return Layout(form, tuple(each.values.dtype for each in codes.factors), inputs)


def shared_format(layouts: Sequence[Layout]) -> Format | None:
    """One that holds each expert's weight, if there is any.

    With `desc_act` each has its own order of inputs. A rank's columns of them then also differ in
    their padding, and in how many places share a factor.
    """
    formats = [layout.format for layout in layouts]
    divided = {name: math.gcd(*(getattr(x, name) for x in formats)) for name in ("run", *_SPANS)}
    shared: dict[str, Any] = divided | {"places": max(x.places for x in formats)}
    kinds = {
        (x.format._replace(**shared), x.factor_types, *map(bool, _spans(x.format))) for x in layouts
    }
    return formats[0]._replace(**shared) if len(kinds) == 1 else None


class Matrix:
    def __init__(
        self,
        experts: Sequence[Sequence[Projection]],
        layouts: Sequence[Layout],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Each expert is parts that lie side by side, in its layout.

        `dtype` is that of biases and floats.
        """
        if (form := shared_format(layouts)) is None:
            raise ValueError("experts whose formats differ cannot be held in one matrix")
        parts = [part for expert in experts for part in expert]
        num_rows = sum(len(part.weight) for part in parts)
        self.format, self.num_inputs = form, parts[0].weight.shape[1]
        self.num_experts, self.num_outputs = len(experts), num_rows // len(experts)

        held: list[Any] = []
        row = 0
        for part in parts:
            for words, others in self._pieces(part.weight, dtype, device):
                piece = [words, *others]
                held = held or [x if x is None else _like(x, num_rows, device) for x in piece]
                rows = slice(row, row := row + len(words))
                for target, source in zip(held, piece, strict=True):
                    if target is not None and source is not None:
                        target[rows] = source
        bias = joined_bias(parts)
        self.tensors = Tensors(*held)._replace(
            bias=None if bias is None else bias.to(device, dtype),
            table=levels("iq4").to(device) if self.format.kind == "iq4" else None,
            exponent=127 + self.format.bits << 23,
        )

        self._inputs = self._places = None
        if any(orders := [layout.inputs for layout in layouts]):
            distinct = orders[:1] if len(set(orders)) == 1 else orders
            self._inputs = _input_table(distinct, self.num_inputs).to(device)
            self._places = self._inputs[0].argsort()[: self.num_inputs]

    def by_place(self, x: Tensor, experts: Tensor | None = None) -> Tensor:
        """Puts each input where the code that multiplies it is.

        If the experts differ in that, the result has a row for each of the choices in `experts`.
        """
        if self._inputs is None:
            return x
        padded = functional.pad(x, (0, 1))
        if experts is None or len(self._inputs) == 1:
            return padded.index_select(1, self._inputs[0])
        return padded.gather(1, self._inputs[experts].view(len(x), -1)).view(len(experts), -1)

    def by_input(self, rows: Tensor) -> Tensor:
        """The reverse, for rows of weights."""
        if self._places is None:
            return rows[:, : self.num_inputs].contiguous()
        return rows.index_select(1, self._places)

    def _pieces(self, weight: Weight, dtype: torch.dtype, device: torch.device) -> Iterator[_Piece]:
        if isinstance(weight, Quantised | W8A8):
            return (_packed(each, self.format, device) for each in _quantised(weight).pieces())
        floats, missing = weight.dequantised(dtype), self.format.places - self.num_inputs
        return iter([(functional.pad(floats, (0, missing)) if missing else floats, [])])


def _input_table(orders: Sequence[bytes], num_inputs: int) -> Tensor:
    """[orders, places]. A place that is not used has `num_inputs`."""
    rows = [
        torch.frombuffer(bytearray(order), dtype=torch.long) if order else torch.arange(num_inputs)
        for order in orders
    ]
    table = pad_sequence(rows, batch_first=True, padding_value=UNUSED)
    return table.masked_fill(table == UNUSED, num_inputs)


def _packed(codes: Codes, form: Format, device: torch.device) -> _Piece:
    values = functional.pad(codes.values.to(device), (0, form.places - codes.values.shape[1]))
    slots = values.view(-1, form.unit // 8, UNIT_WORDS, 2).transpose(1, 2).flatten(2)
    high = None
    if form.bits in _HIGH_TYPES:
        shifts = torch.arange(8, device=device, dtype=torch.int32) * (form.bits - 4)
        high = (slots >> 4 << shifts).sum(2).to(_HIGH_TYPES[form.bits]).view(len(values), -1)
    if form.bits < 8:
        slots = slots[..., ::2] & 15 | slots[..., 1::2] << 4

    def held(factor: Factor, span: int) -> Tensor:
        stored = factor.values.to(device)
        # Older GPUs have no 8-bit floats. The kernels decode a first scale, and others are widened.
        if stored.dtype.is_floating_point and stored.dtype.itemsize == 1:
            stored = stored.view(torch.uint8) if factor is codes.scales[0] else stored.bfloat16()
        num_columns = -(-form.places // span)
        if num_columns > 1 and (factor.is_per_row or factor.span != span):
            repeats = num_columns if factor.is_per_row else factor.span // span
            stored = stored.repeat_interleave(repeats, dim=1)
        return functional.pad(stored, (0, num_columns - stored.shape[1]))

    words = slots.reshape(len(values), -1).view(torch.int32)
    pairs = zip(_factors(codes), _spans(form), strict=True)
    return words, [
        high,
        *(None if factor is None else held(factor, span) for factor, span in pairs),
    ]


def _spans(form: Format) -> list[int]:
    return [getattr(form, name) for name in _SPANS]


def _factors(codes: Codes) -> list[Factor | None]:
    """In the order of `Tensors`."""
    zero = codes.zero if isinstance(codes.zero, Factor) else None
    return [*[*codes.scales, None][:2], zero, *[*codes.minima, None, None][:2]]


def _quantised(weight: Quantised | W8A8) -> Quantised:
    """Activations are not rounded here, so W8A8 is one more kind of code."""
    if isinstance(weight, Quantised):
        return weight

    def unpack(rows: slice | Tensor) -> Codes:
        scale = Factor(weight.scales[rows, None], weight.shape[1])
        values = weight.values[rows].view(torch.uint8) ^ 128
        return Codes(type="int8", values=values, scales=(scale,), zero=128)

    return Quantised.whole((len(weight), weight.shape[1]), unpack, 8)


def _like(piece: Tensor, num_rows: int, device: torch.device) -> Tensor:
    return torch.empty(num_rows, piece.shape[1], dtype=piece.dtype, device=device)


def _padded(width: int, unit: int) -> int:
    return width + -width % unit
