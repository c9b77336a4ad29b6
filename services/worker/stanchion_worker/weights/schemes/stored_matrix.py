"""Puts a `Quantised` together from tensors that are checked now, and mapped only when unpacked."""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from stanchion_shared.errors import StartupError
from stanchion_worker.weights.codes import CODE_BITS, Codes, CodeType, Factor
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.source import FLOAT_TYPES, TYPES, Source

Shape = tuple[int, int]
Block = tuple[int, int]  # the rows and columns that share a factor; either may be `WHOLE`
ByRows = Callable[[Tensor], Tensor]  # from the indices of rows to a copy of what they have

WHOLE = 0  # in a `Block`
PER_TENSOR, PER_CHANNEL = (WHOLE, WHOLE), (1, WHOLE)
INT_CODES: dict[int, CodeType] = {4: "int4", 8: "int8"}


@dataclass(frozen=True)
class StoredFactor:
    of_rows: ByRows
    span: int
    num_columns: int
    dtype: torch.dtype

    @property
    def bits_per_row(self) -> int:
        return self.num_columns * self.dtype.itemsize * 8


def grid(shape: Shape, block: Block) -> Shape:
    """The shape of a matrix's factors. The last block on either side may be partial."""
    rows, columns = (-(-size // (step or size)) for size, step in zip(shape, block, strict=True))
    return rows, columns


def block_of(
    source: Source, name: str, stored: tuple[int, ...], shape: Shape, blocks: Collection[Block]
) -> Block | None:
    """The one of `blocks` whose grid has the `stored` shape of that tensor."""
    fitting = {
        (min(block[0] or shape[0], shape[0]), min(block[1] or shape[1], shape[1]))
        for block in blocks
        if grid(shape, block) == stored
    }
    if len(fitting) > 1:
        raise StartupError(
            f"{source.label(name)} fits several of config.json's group sizes; quantise the model "
            "again with sizes that are powers of two"
        )
    return fitting.pop() if fitting else None


def read_factor(
    source: Source,
    name: str,
    shape: Shape,
    blocks: Collection[Block],
    types: Container[str] = FLOAT_TYPES,
) -> StoredFactor:
    """From a tensor whose first axis is the outputs'. A uint8 is a power of two, as in MX types."""
    entry = source.entry(name, types=types)
    stored = (*entry.shape, 1, 1)[: max(len(entry.shape), 2)]
    if stored[1::2] == (1, 1):  # ModelOpt keeps an axis for each side of a block
        stored = stored[::2]
    if (block := block_of(source, name, stored, shape, blocks)) is None:
        source.refuse_shape(name, (grid(shape, each) for each in blocks))
    dtype = torch.float8_e8m0fnu if entry.type == "U8" else TYPES[entry.type]

    def of_rows(rows: Tensor) -> Tensor:
        return entry.load().reshape(stored)[rows // block[0]].view(dtype)

    return StoredFactor(of_rows, block[1], stored[1], dtype)


def read_groups(source: Source, name: str, width: int, count: int) -> Callable[[], Tensor | None]:
    """Each input's group, of a matrix that was quantised in order of its activations."""
    entry = source.entry(name, (width,), ["I32", "I64"])

    def groups() -> Tensor | None:
        values = entry.load().long().clone()
        if (values == -1).all():  # as compressed-tensors leaves them where there is no order
            return None
        if values.min() < 0 or values.max() >= count:
            raise StartupError(
                f"{source.label(name)} names groups from {int(values.min())} to "
                f"{int(values.max())} where there are {count}; download the model again"
            )
        return values

    return groups


def stored_matrix(
    shape: Shape,
    kind: CodeType,
    values: ByRows,
    *scales: StoredFactor,
    zero: int | StoredFactor = 0,
    is_symmetric: bool = False,
    groups: Callable[[], Tensor | None] | None = None,
) -> Quantised:
    """Symmetric schemes may store zero points too. They are kept unless all are the middle code."""

    @cache
    def kept_zero() -> int | StoredFactor:
        if isinstance(zero, int) or not is_symmetric:
            return zero
        middle: int = 2 ** (CODE_BITS[kind] - 1)
        return middle if (zero.of_rows(torch.arange(shape[0])) == middle).all() else zero

    def unpack(rows: slice | Tensor) -> Codes:
        own = torch.arange(*rows.indices(shape[0])) if isinstance(rows, slice) else rows
        points = kept_zero()
        codes = Codes(
            type=kind,
            values=values(own),
            scales=tuple(Factor(each.of_rows(own), each.span) for each in scales),
            zero=points if isinstance(points, int) else Factor(points.of_rows(own), points.span),
        )
        order = groups() if groups else None
        return codes if order is None else codes.in_groups(order)

    factors = [*scales, *([] if isinstance(zero, int) or is_symmetric else [zero])]
    bits = CODE_BITS[kind] + sum(each.bits_per_row for each in factors) / shape[1]
    return Quantised.whole(shape, unpack, bits)
