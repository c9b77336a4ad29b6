"""Products with a `Matrix`. `weights` is its `Tensors`, and FORMAT its `Format`."""

import triton
import triton.language as tl

from stanchion_worker.backends.cuda.kernels import codes


@triton.jit
def _tile(weights, rows, first, STEP: tl.constexpr, FORMAT: tl.constexpr):
    """[rows, STEP]"""
    if FORMAT.kind == "float":
        places = first + tl.arange(0, STEP)[None, :]
        inside = (places < FORMAT.places) | (FORMAT.places % STEP == 0)
        tile = tl.load(weights.words + rows[:, None] * FORMAT.places + places, inside, other=0.0)
    else:
        tile = codes.dequantised(weights, rows, first, STEP, FORMAT)
    return tile


@triton.jit
def _inputs(x, places, WIDTH: tl.constexpr, STEP: tl.constexpr):
    return tl.load(x + places, (places < WIDTH) | (WIDTH % STEP == 0), other=0.0).to(tl.float32)


@triton.jit
def _sums_of_floats(
    x, weights, rows, first, WIDTH: tl.constexpr, STEP: tl.constexpr, FORMAT: tl.constexpr
):
    """[rows, units]"""
    inputs = _inputs(x, first + tl.arange(0, STEP)[None, :], WIDTH, STEP)
    products = _tile(weights, rows, first, STEP, FORMAT).to(tl.float32) * inputs
    return tl.sum(products.reshape(rows.shape[0], STEP // FORMAT.unit, FORMAT.unit), axis=2)


@triton.jit
def _sums_of_codes(
    x, weights, rows, first, WIDTH: tl.constexpr, STEP: tl.constexpr, FORMAT: tl.constexpr
):
    """[rows, units]. Each run is summed by its levels, and then scaled."""
    UNITS: tl.constexpr = STEP // FORMAT.unit
    eights = tl.arange(0, UNITS * 8)[None, :]
    words, high = codes.load_words(weights, rows, first, STEP, FORMAT)
    scale, offset = codes.load_factors(weights, rows, first, STEP, FORMAT)
    scales, offsets = codes.by_half(scale, STEP, FORMAT), codes.by_half(offset, STEP, FORMAT)
    sums = tl.full([rows.shape[0], UNITS, 1], 0.0, tl.float32)
    for run in tl.static_range(FORMAT.unit // FORMAT.run):
        products = tl.full(words.shape, 0.0, tl.float32)
        total = tl.full([1, UNITS, codes.WORDS], 0.0, tl.float32)
        for pair in tl.static_range(run * FORMAT.run // 8, (run + 1) * FORMAT.run // 8):
            inputs = _inputs(
                x, first + eights // 8 * FORMAT.unit + 8 * pair + eights % 8, WIDTH, STEP
            )
            even, odd = tl.split(tl.reshape(inputs, [1, UNITS, codes.WORDS, 2]))
            products += codes.times_levels(even, weights, words, high, 2 * pair, FORMAT)
            products += codes.times_levels(odd, weights, words, high, 2 * pair + 1, FORMAT)
            total += even + odd
        sums += tl.sum(products, axis=2, keep_dims=True) * 2.0**64 * scales[run]
        if FORMAT.has_offsets:
            sums -= tl.sum(total, axis=2, keep_dims=True) * offsets[run]
    return tl.sum(sums, axis=2)


@triton.jit(do_not_specialize=["num_rows"])
def look_up(
    weights,
    indices,  # [rows], of the matrix's rows; None for all of them
    output,  # [rows, FORMAT.places]
    num_rows,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    own = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(own, num_rows - 1)
    if indices is not None:
        rows = tl.load(indices + rows).to(tl.int64)
    first = tl.program_id(1) * STEP
    places = first + tl.arange(0, STEP)[None, :]
    tl.store(
        output + own[:, None] * FORMAT.places + places,
        _tile(weights, rows, first, STEP, FORMAT),
        mask=(own[:, None] < num_rows) & (places < FORMAT.places),
    )


@triton.jit(do_not_specialize=["num_rows"])
def multiply_rows(
    x,  # [rows / FAN_OUT, WIDTH]
    weights,
    chosen,  # [rows]: each one's expert; None without experts
    gains,  # [rows], of the products before their bias; or None
    residual,  # as `output`, or None
    output,  # [rows, num_outputs], with `stride` between the rows
    num_rows,
    num_outputs,
    stride,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    FAN_OUT: tl.constexpr,  # how many neighbouring rows have the same input
    HAS_GAPS: tl.constexpr,  # whether a row's expert may be -1, which leaves the row unwritten
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
):
    """For so few rows that tensor cores would idle. A program takes OUTPUTS of one row.

    Units that are STEP apart are added in order, and those sums as one tree.
    """
    row = (tl.program_id(0) % num_rows).to(tl.int64)
    columns = tl.program_id(0) // num_rows * OUTPUTS + tl.arange(0, OUTPUTS)
    own = tl.minimum(columns, num_outputs - 1).to(tl.int64)
    if HAS_GAPS and tl.load(chosen + row) < 0:
        return
    if chosen is not None:
        own += tl.load(chosen + row).to(tl.int64) * num_outputs
    inputs = x + row // FAN_OUT * WIDTH
    sums = tl.full([OUTPUTS, STEP // FORMAT.unit], 0.0, tl.float32)
    for step in tl.range((FORMAT.places + STEP - 1) // STEP, num_stages=STAGES):
        if FORMAT.kind == "float":
            sums += _sums_of_floats(inputs, weights, own, step * STEP, WIDTH, STEP, FORMAT)
        else:
            sums += _sums_of_codes(inputs, weights, own, step * STEP, WIDTH, STEP, FORMAT)

    total, inside = tl.sum(sums, axis=1), columns < num_outputs
    if gains is not None:
        total *= tl.load(gains + row)
    if weights.bias is not None:
        total += tl.load(weights.bias + own)
    if residual is not None:
        total += tl.load(residual + row * stride + columns, mask=inside).to(tl.float32)
    tl.store(output + row * stride + columns, total, mask=inside)


@triton.jit(do_not_specialize=["num_rows", "num_tiles", "capacity"])
def multiply_tiles(
    x,  # [rows / FAN_OUT, WIDTH]
    weights,
    counts,  # [EXPERTS]: how many rows each has; None without experts
    members,  # [EXPERTS, capacity]: those rows
    gains,  # [rows], of the products before their bias; or None
    residual,  # as `output`, or None
    output,  # [rows, splits, num_outputs], with `stride` between the last axis's runs
    num_rows,
    num_tiles,  # with experts, as many as there can be
    capacity,
    num_outputs,
    stride,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    FAN_OUT: tl.constexpr,  # how many neighbouring rows have the same input
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
):
    """A program takes OUTPUTS of a tile of ROWS rows, over one split of the inputs.

    The weights are the left operand, which a tensor core takes from registers, so that a tile may
    have few rows. They are rounded to the inputs' type, and taken STEP at a time in order.
    """
    tile, split, num_splits = tl.program_id(0) % num_tiles, tl.program_id(1), tl.num_programs(1)
    columns = tl.program_id(0) // num_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    own = tl.minimum(columns, num_outputs - 1).to(tl.int64)
    if counts is None:
        rows = tile * ROWS + tl.arange(0, ROWS)
        is_row = rows < num_rows
    else:
        experts = tl.arange(0, PADDED_EXPERTS)
        sizes = tl.load(counts + experts, mask=experts < EXPERTS, other=0)
        tiles = (sizes + ROWS - 1) // ROWS
        is_before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32), axis=0)
        if expert >= EXPERTS:
            return
        ranks = (tile - tl.sum(tl.where(is_before, tiles, 0), axis=0)) * ROWS + tl.arange(0, ROWS)
        is_row = ranks < tl.load(counts + expert)
        rows = tl.load(members + expert * capacity + ranks, mask=is_row, other=0)
        own += expert.to(tl.int64) * num_outputs
    rows = rows.to(tl.int64)

    STEPS: tl.constexpr = (FORMAT.places + STEP - 1) // STEP
    sums = tl.full([OUTPUTS, ROWS], 0.0, tl.float32)
    for step in range(split * STEPS // num_splits, (split + 1) * STEPS // num_splits):
        places = step * STEP + tl.arange(0, STEP)[None, :]
        inside = is_row[:, None] & ((places < WIDTH) | (WIDTH % STEP == 0))
        inputs = tl.load(x + rows[:, None] // FAN_OUT * WIDTH + places, inside, other=0.0)
        widened = _tile(weights, own, step * STEP, STEP, FORMAT)
        sums = tl.dot(widened.to(inputs.dtype), tl.trans(inputs), sums, input_precision="ieee")

    inside = (columns < num_outputs)[:, None] & is_row[None, :]
    targets = (rows * num_splits + split)[None, :] * stride + columns[:, None]
    if gains is not None:
        sums *= tl.load(gains + rows, mask=is_row, other=0.0)[None, :]
    if weights.bias is not None:
        sums += tl.where(split == 0, tl.load(weights.bias + own), 0.0)[:, None]
    if residual is not None:
        sums += tl.load(residual + targets, mask=inside, other=0.0).to(tl.float32)
    tl.store(output + targets, sums, mask=inside)
