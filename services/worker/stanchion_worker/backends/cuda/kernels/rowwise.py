"""Kernels in which no row meets another."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm(
    x,  # [rows, WIDTH]
    weight,  # [NORMED, SIZE]
    bias,  # the same, or None
    output,  # as `x`
    num_rows,
    epsilon,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,  # the column at which the slices begin
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SLICES: tl.constexpr,
    NORMED: tl.constexpr,  # further slices are copied, and the last may end with the row
    VECTORS: tl.constexpr,
):
    """A program takes VECTORS slices, and sums each as one tree."""
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, own = vectors // SLICES, vectors % SLICES
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    columns = own * SIZE + dims
    inside = (row < num_rows) & (dims < SIZE) & (columns < WIDTH - FIRST)
    is_normed = (own < NORMED) & (dims < SIZE)
    gains = tl.load(weight + columns, mask=is_normed, other=0.0)
    values = tl.load(x + row * WIDTH + FIRST + columns, mask=inside, other=0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, axis=1) / SIZE + epsilon)[:, None] * gains
    if bias is not None:
        normed += tl.load(bias + columns, mask=is_normed, other=0.0)
    tl.store(output + row * WIDTH + FIRST + columns, tl.where(is_normed, normed, values), inside)


@triton.jit
def activated(x, KIND: tl.constexpr):
    """Each keeps a NaN."""
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(KIND == "sigmoid")
        x = tl.sigmoid(x)
    return x


@triton.jit
def clamped(x, low, high):
    # Not tl.clamp, which by default turns NaN into a number.
    return tl.where(x > high, high, tl.where(x < low, low, x))


@triton.jit(do_not_specialize=["num_rows"])
def activate(
    x,  # [rows, WIDTH], or if gated [rows, 2 * WIDTH]: gates, then values
    output,  # [rows, WIDTH]
    num_rows,
    KIND: tl.constexpr,  # an `Activation`, or None for a `ClampedSwiglu`
    LIMIT: tl.constexpr,  # of the latter
    SHARPNESS: tl.constexpr,
    IS_GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    source = x + rows * (2 * WIDTH if IS_GATED else WIDTH) + columns
    gates = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    values = tl.load(source + WIDTH, mask=inside, other=0.0).to(tl.float32) if IS_GATED else 1.0
    if KIND is None:
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        result = gates * tl.sigmoid(SHARPNESS * gates) * (clamped(values, -LIMIT, LIMIT) + 1)
    else:
        result = activated(gates, KIND) * values
    tl.store(output + rows * WIDTH + columns, result, mask=inside)


@triton.jit(do_not_specialize=["num_parts"])
def sum_parts(
    parts,  # [rows, parts, width]
    gains,  # [rows, parts], or None
    chosen,  # the same; a part whose entry is negative was never written, and counts as zeros
    residual,  # as `output`, or None
    output,  # [rows, width], with `stride` between the rows
    num_parts,
    width,
    stride,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program takes COLUMNS of one row, and sums their parts as trees of PARTS."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    total = tl.full([COLUMNS], 0.0, tl.float32)
    if residual is not None:
        total += tl.load(residual + row * stride + columns, mask=inside, other=0.0).to(tl.float32)
    for first in range(0, num_parts, PARTS):
        own = first + tl.arange(0, PARTS)[:, None]
        places = row * num_parts + own
        is_part = (own < num_parts) & inside[None, :]
        if chosen is not None:
            is_part &= tl.load(chosen + places, mask=own < num_parts, other=-1) >= 0
        values = tl.load(parts + places * width + columns[None, :], mask=is_part, other=0.0)
        values = values.to(tl.float32)
        if gains is not None:
            values *= tl.load(gains + places, mask=own < num_parts, other=0.0)
        total += tl.sum(values, axis=0)
    tl.store(output + row * stride + columns, total, mask=inside)
