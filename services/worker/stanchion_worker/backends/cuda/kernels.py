"""The Triton kernels. Tensors are contiguous, and sums are float32 whatever their type.

What varies between steps is never specialised on, so nothing is compiled after start-up.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm(
    x,  # [rows, WIDTH]
    weight,  # [WIDTH]
    output,  # [rows, WIDTH]
    num_rows,
    epsilon,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A program takes ROWS whole rows, and sums each as one tree."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED_WIDTH)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    values = tl.load(x + rows * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=1) / WIDTH + epsilon)
    gains = tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    tl.store(output + rows * WIDTH + columns, values * scale[:, None] * gains, mask=inside)


@triton.jit(do_not_specialize=["num_rows"])
def swiglu(
    x,  # [rows, 2 * WIDTH]: gates, then values
    output,  # [rows, WIDTH]
    num_rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    source = x + rows * (2 * WIDTH) + columns
    gates = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    values = tl.load(source + WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(output + rows * WIDTH + columns, gates * tl.sigmoid(gates) * values, mask=inside)


@triton.jit(do_not_specialize=["num_rows"])
def rotate_and_cache(
    qkv,  # [rows, HEADS + 2 * KV_HEADS, HEAD_SIZE]
    rotation,  # [rows, HEAD_SIZE]: cosines, then sines
    slots,  # [rows]; negative for a row of padding, which is not cached
    queries,  # [rows, HEADS, HEAD_SIZE]
    keys,  # [slots, KV_HEADS, HEAD_SIZE]
    values,  # [slots, KV_HEADS, HEAD_SIZE]
    num_rows,
    LIMIT: tl.constexpr,  # the largest value of the cache's type
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    VECTORS: tl.constexpr,
):
    """A program takes VECTORS adjacent heads of `qkv`. Element i turns with i + HEAD_SIZE / 2."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, head = vectors // (HEADS + 2 * KV_HEADS), vectors % (HEADS + 2 * KV_HEADS)
    dims = tl.arange(0, PADDED_SIZE // 2)[None, :]
    inside = (row < num_rows) & (dims < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)

    low = tl.load(qkv + vectors * HEAD_SIZE + dims, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(qkv + vectors * HEAD_SIZE + HALF + dims, mask=inside, other=0.0).to(tl.float32)
    cos = tl.load(rotation + row * HEAD_SIZE + dims, mask=inside, other=0.0)
    sin = tl.load(rotation + row * HEAD_SIZE + HALF + dims, mask=inside, other=0.0)
    new_low = _saturated(tl.where(is_value, low, low * cos - high * sin), LIMIT)
    new_high = _saturated(tl.where(is_value, high, high * cos + low * sin), LIMIT)

    target = queries + (row * HEADS + head) * HEAD_SIZE + dims
    _store_halves(target, new_low, new_high, inside & is_query, HALF)
    slot = tl.load(slots + row, mask=row < num_rows, other=-1).to(tl.int64)
    is_cached = inside & (slot >= 0)
    offsets = (slot * KV_HEADS + head - HEADS) * HEAD_SIZE + dims
    _store_halves(keys + offsets, new_low, new_high, is_cached & is_key, HALF)
    offsets -= KV_HEADS * HEAD_SIZE
    _store_halves(values + offsets, new_low, new_high, is_cached & is_value, HALF)


@triton.jit
def _saturated(x, LIMIT: tl.constexpr):
    # Not tl.clamp, which by default turns NaN into a number.
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))


@triton.jit
def _store_halves(target, low, high, mask, HALF: tl.constexpr):
    tl.store(target, low, mask=mask)
    tl.store(target + HALF, high, mask=mask)


@triton.jit(do_not_specialize=["num_splits"])
def attend(
    queries,  # [rows, KV_HEADS * GROUP, HEAD_SIZE]
    keys,  # [slots, KV_HEADS, HEAD_SIZE], the step's own included
    values,  # [slots, KV_HEADS, HEAD_SIZE]
    tiles,  # [tiles, 4]: first row, number of tokens, first position, offset into `tables`
    tables,  # block tables, end to end
    output,  # as `queries`; written if there is one split
    partial_sums,  # [tiles, KV_HEADS, splits, LANES, HEAD_SIZE]; written otherwise
    partial_scales,  # [tiles, KV_HEADS, splits, LANES, 2]: highest score, sum of weights
    num_splits,
    SCALE: tl.constexpr,  # of the scores, times log2(e)
    WINDOW: tl.constexpr,  # how many tokens each one sees; 0 for all
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A program takes one tile, one KV head and one split of the context.

    A tile is consecutive tokens of one sequence. Its lanes are token-major pairs of a token and a
    query head of the group, so the group reads its keys once. Keys are taken KEYS at a time in
    order of position, under a running softmax. No slot past the tile's last token is read.
    """
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row = tl.load(tiles + 4 * tile).to(tl.int64)
    num_tokens = tl.load(tiles + 4 * tile + 1)
    start = tl.load(tiles + 4 * tile + 2)
    table = tables + tl.load(tiles + 4 * tile + 3)

    lanes, dims = tl.arange(0, LANES), tl.arange(0, PADDED_SIZE)[None, :]
    token = lanes // GROUP
    is_lane = token < num_tokens
    inside = is_lane[:, None] & (dims < HEAD_SIZE)
    heads = ((first_row + token) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    query = tl.load(queries + heads[:, None] * HEAD_SIZE + dims, mask=inside, other=0.0)

    span = tl.cdiv(start + num_tokens, num_splits * KEYS) * KEYS
    begin, end = split * span, tl.minimum((split + 1) * span, start + num_tokens)
    if WINDOW:
        begin = tl.maximum(begin, start + 1 - WINDOW)
    # Finite, so that a lane that sees no key in this split gets weights of 0 rather than NaN.
    highest = tl.full([LANES], -1e30, tl.float32)
    total = tl.full([LANES], 0.0, tl.float32)
    sums = tl.full([LANES, PADDED_SIZE], 0.0, tl.float32)
    for first in range(begin, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        is_key = positions < end
        blocks = tl.load(table + positions // BLOCK_SIZE, mask=is_key, other=0).to(tl.int64)
        slots = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        offsets = (slots[:, None] * KV_HEADS + kv_head) * HEAD_SIZE + dims
        is_cached = is_key[:, None] & (dims < HEAD_SIZE)
        key = tl.load(keys + offsets, mask=is_cached, other=0.0)
        value = tl.load(values + offsets, mask=is_cached, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
        is_visible = is_key[None, :] & (positions[None, :] <= start + token[:, None])
        if WINDOW:
            is_visible &= positions[None, :] > start + token[:, None] - WINDOW
        scores = tl.where(is_visible, scores, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_highest[:, None])
        decay = tl.exp2(highest - new_highest)
        total = total * decay + tl.sum(weights, axis=1)
        sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None], input_precision="ieee")
        highest = new_highest

    if num_splits == 1:
        attended = sums / tl.where(is_lane, total, 1.0)[:, None]
        tl.store(output + heads[:, None] * HEAD_SIZE + dims, attended, mask=inside)
    else:
        parts = ((tile * KV_HEADS + kv_head) * num_splits + split) * LANES + lanes
        tl.store(partial_sums + parts[:, None] * HEAD_SIZE + dims, sums, mask=inside)
        tl.store(partial_scales + 2 * parts, highest, mask=is_lane)
        tl.store(partial_scales + 2 * parts + 1, total, mask=is_lane)


@triton.jit(do_not_specialize=["num_splits"])
def join_splits(
    tiles,
    output,
    partial_sums,
    partial_scales,
    num_splits,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Finishes what `attend` split. A program takes one lane, and sums its splits as one tree."""
    tile, kv_head, lane = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if lane // GROUP < tl.load(tiles + 4 * tile + 1):
        splits, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_SIZE)
        is_split = splits < num_splits
        parts = ((tile * KV_HEADS + kv_head) * num_splits + splits) * tl.num_programs(2) + lane
        highest = tl.load(partial_scales + 2 * parts, mask=is_split, other=float("-inf"))
        totals = tl.load(partial_scales + 2 * parts + 1, mask=is_split, other=0.0)
        sums = tl.load(
            partial_sums + parts[:, None] * HEAD_SIZE + dims[None, :],
            mask=is_split[:, None] & (dims[None, :] < HEAD_SIZE),
            other=0.0,
        )
        decay = tl.exp2(highest - tl.max(highest, axis=0))
        attended = tl.sum(sums * decay[:, None], axis=0) / tl.sum(totals * decay, axis=0)
        row = tl.load(tiles + 4 * tile).to(tl.int64) + lane // GROUP
        head = (row * KV_HEADS + kv_head) * GROUP + lane % GROUP
        tl.store(output + head * HEAD_SIZE + dims, attended, mask=dims < HEAD_SIZE)
