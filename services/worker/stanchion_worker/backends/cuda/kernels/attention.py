"""Kernels that write the KV cache and attend to it. Its blocks are BLOCK_STRIDE apart."""

import math

import triton
import triton.language as tl

from stanchion_worker.backends import kv_format
from stanchion_worker.backends.cuda.kernels.latents import widened
from stanchion_worker.backends.cuda.kernels.rowwise import clamped

_LOG2_E = tl.constexpr(math.log2(math.e))
_GROUP = tl.constexpr(kv_format.GROUP)
_MAX_CODE = tl.constexpr(kv_format.MAX_CODE)
_MIN_SCALE = tl.constexpr(kv_format.MIN_SCALE)


@triton.jit(do_not_specialize=["num_rows"])
def rotate_and_cache(
    qkv,  # [rows, HEADS + 2 * KV_HEADS, HEAD_SIZE]
    rotation,  # [rows, 2 * PAIRS]: cosines, then sines
    gains,  # [rows], of the queries; read if IS_SHARPENED
    slots,  # [rows]; negative for a row of padding, which is not cached
    queries,  # [rows, HEADS, HEAD_SIZE]
    keys,  # [blocks, BLOCK_SIZE, KV_HEADS, HEAD_SIZE]
    values,  # the same
    num_rows,
    LIMIT: tl.constexpr,  # the largest value of the cache's type
    ROPE_GAIN: tl.constexpr,  # of the queries' rotated part
    IS_SHARPENED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,  # 0 for queries alone
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    VECTORS: tl.constexpr,
):
    """A program takes VECTORS adjacent heads of `qkv`. Element i < PAIRS turns with i + PAIRS."""
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, head = vectors // (HEADS + 2 * KV_HEADS), vectors % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    slot = tl.load(slots + row, mask=row < num_rows, other=-1).to(tl.int64)
    is_kept = (row < num_rows) & (is_query | (slot >= 0))
    place = slot // BLOCK_SIZE * BLOCK_STRIDE + (slot % BLOCK_SIZE * KV_HEADS + head) * HEAD_SIZE
    cached = tl.where(is_value, values + (place - KV_HEADS * HEAD_SIZE), keys + place)
    own = queries + (row * HEADS + head) * HEAD_SIZE
    source, target = qkv + vectors * HEAD_SIZE, tl.where(is_query, own, cached - HEADS * HEAD_SIZE)
    gain = tl.full([VECTORS, 1], 1.0, tl.float32)
    if IS_SHARPENED:
        gain = tl.load(gains + row, mask=is_kept & is_query, other=1.0)

    if PAIRS > 0:
        dims = tl.arange(0, PADDED_SIZE // 2)[None, :]
        inside = is_kept & (dims < PAIRS)
        low = tl.load(source + dims, mask=inside, other=0.0).to(tl.float32)
        high = tl.load(source + PAIRS + dims, mask=inside, other=0.0).to(tl.float32)
        turned_gain = tl.where(is_query, gain * ROPE_GAIN, 1.0)
        cos = tl.load(rotation + 2 * row * PAIRS + dims, mask=inside, other=0.0) * turned_gain
        sin = tl.load(rotation + (2 * row + 1) * PAIRS + dims, mask=inside, other=0.0) * turned_gain
        new_low = tl.where(is_value, low, low * cos - high * sin)
        new_high = tl.where(is_value, high, high * cos + low * sin)
        tl.store(target + dims, _saturated(new_low, LIMIT), mask=inside)
        tl.store(target + PAIRS + dims, _saturated(new_high, LIMIT), mask=inside)
    if 2 * PAIRS < HEAD_SIZE:
        rest = 2 * PAIRS + tl.arange(0, PADDED_SIZE)[None, :]
        is_rest = is_kept & (rest < HEAD_SIZE)
        plain = tl.load(source + rest, mask=is_rest, other=0.0).to(tl.float32)
        tl.store(target + rest, _saturated(plain * gain, LIMIT), mask=is_rest)


@triton.jit(do_not_specialize=["num_rows"])
def rotate_and_cache_latents(
    new_queries,  # [rows, HEADS, LATENT_SIZE + 2 * PAIRS]
    latents,  # [rows, LATENT_SIZE + 2 * PAIRS]
    rotation,  # [rows, 2 * PAIRS]: cosines, then sines
    slots,  # [rows]; negative for a row of padding, which is not cached
    queries,  # as `new_queries`
    keys,  # [blocks, BLOCK_SIZE, LATENT_SIZE + 2 * PAIRS]
    num_rows,
    LIMIT: tl.constexpr,  # the largest value of the cache's type
    ROPE_GAIN: tl.constexpr,  # of the queries' rotated part
    HEADS: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    VECTORS: tl.constexpr,
):
    """A program takes VECTORS heads, where a row's latent counts as the one after its queries."""
    SIZE: tl.constexpr = LATENT_SIZE + 2 * PAIRS
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, is_query = vectors // (HEADS + 1), vectors % (HEADS + 1) < HEADS
    slot = tl.load(slots + row, mask=row < num_rows, other=-1).to(tl.int64)
    is_kept = (row < num_rows) & (is_query | (slot >= 0))
    own, place = (
        (vectors - row) * SIZE,
        slot // BLOCK_SIZE * BLOCK_STRIDE + slot % BLOCK_SIZE * SIZE,
    )
    source = tl.where(is_query, new_queries + own, latents + row * SIZE)
    target = tl.where(is_query, queries + own, keys + place)

    dims = tl.arange(0, PADDED_SIZE)[None, :]
    is_plain = is_kept & (dims < LATENT_SIZE)
    plain = tl.load(source + dims, mask=is_plain, other=0.0).to(tl.float32)
    tl.store(target + dims, _saturated(plain, LIMIT), mask=is_plain)

    pairs = tl.arange(0, PADDED_PAIRS)[None, :]
    inside, gain = is_kept & (pairs < PAIRS), tl.where(is_query, ROPE_GAIN, 1.0)
    low = tl.load(source + LATENT_SIZE + pairs, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + LATENT_SIZE + PAIRS + pairs, mask=inside, other=0.0).to(tl.float32)
    cos = tl.load(rotation + 2 * row * PAIRS + pairs, mask=inside, other=0.0) * gain
    sin = tl.load(rotation + (2 * row + 1) * PAIRS + pairs, mask=inside, other=0.0) * gain
    tl.store(target + LATENT_SIZE + pairs, _saturated(low * cos - high * sin, LIMIT), inside)
    tl.store(
        target + LATENT_SIZE + PAIRS + pairs, _saturated(high * cos + low * sin, LIMIT), inside
    )


@triton.jit(do_not_specialize=["num_rows"])
def spread_and_round(
    new_queries,  # [rows, HEADS, HEAD_SIZE], rotated, in float32
    new_keys,  # [rows, KV_HEADS, HEAD_SIZE], the same
    new_values,
    spreader,  # [RUN, RUN]: Hadamard matrices along the diagonal
    slots,  # [rows]; negative for a row of padding, which is not cached
    queries,  # [rows, HEADS, HEAD_SIZE]
    keys,  # [blocks, BLOCK_SIZE, KV_HEADS, HEAD_SIZE], int8
    values,  # the same
    key_scales,  # [blocks, BLOCK_SIZE, KV_HEADS]
    value_scales,  # the same
    num_rows,
    LIMIT: tl.constexpr,  # the largest value of the queries' type
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,  # 0 for queries alone
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    VECTORS: tl.constexpr,
):
    """Writes the 8-bit cache that `kv_format` describes. A program takes VECTORS heads."""
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, head = vectors // (HEADS + 2 * KV_HEADS), vectors % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    query_offset, offset = (row * HEADS + head) * HEAD_SIZE, (row * KV_HEADS + kv_head) * HEAD_SIZE
    source = tl.where(is_value, new_values + offset, new_keys + offset)
    source = tl.where(is_query, new_queries + query_offset, source)
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    inside = (row < num_rows) & (dims < HEAD_SIZE)
    x = tl.load(source + dims, mask=inside, other=0.0)

    channels = tl.arange(0, RUN)
    matrix = tl.load(spreader + channels[:, None] * RUN + channels[None, :])
    runs = tl.reshape(x, [VECTORS * PADDED_SIZE // RUN, RUN])
    spread = tl.reshape(tl.dot(runs, matrix, input_precision="ieee"), [VECTORS, PADDED_SIZE])
    tl.store(queries + query_offset + dims, _saturated(spread, LIMIT), mask=inside & is_query)

    if KV_HEADS > 0:
        x = tl.where(is_value, x, spread)
        scale = tl.maximum(tl.max(tl.abs(x), axis=1) / _MAX_CODE, _MIN_SCALE)
        scale = (scale + tl.sum(x * 0, axis=1))[:, None]  # carries a NaN, which no code can
        codes = tl.floor(x / scale + 0.5).to(tl.int8)
        slot = tl.load(slots + row, mask=row < num_rows, other=-1).to(tl.int64)
        is_kept = (slot >= 0) & (head >= HEADS)
        block, index = slot // BLOCK_SIZE, slot % BLOCK_SIZE * KV_HEADS + kv_head
        place = block * BLOCK_STRIDE + index * HEAD_SIZE
        target = tl.where(is_value, values + place, keys + place)
        tl.store(target + dims, codes, mask=is_kept & (dims < HEAD_SIZE))
        place = block * SCALE_STRIDE + index
        tl.store(tl.where(is_value, value_scales + place, key_scales + place), scale, mask=is_kept)


@triton.jit
def _saturated(x, LIMIT: tl.constexpr):
    return clamped(x, -LIMIT, LIMIT)


@triton.jit
def _window_start(position, WINDOW: tl.constexpr, IS_FIXED: tl.constexpr):
    return position - position % WINDOW if IS_FIXED else tl.maximum(position + 1 - WINDOW, 0)


@triton.jit(do_not_specialize=["num_splits"])
def attend(
    queries,  # [rows, GROUPS * GROUP, HEAD_SIZE + TAIL]
    keys,  # [blocks, BLOCK_SIZE, KV_HEADS, ENTRY_SIZE], the step's own included
    values,  # the same; None if a key without its tail is the value too
    key_scales,  # [blocks, BLOCK_SIZE, KV_HEADS, ENTRY_SCALES] if the keys are int8, else None
    value_scales,  # the same, of the values
    sinks,  # [GROUPS * GROUP]; -inf for none
    visible_ends,  # [rows]: one past the last position that each sees; None if that is its own
    tiles,  # [tiles, 4]: first row, number of tokens, first position, offset into `tables`
    tables,  # block tables, end to end, without their entries before a window
    output,  # [rows, GROUPS * GROUP, HEAD_SIZE]; written if there is one split
    partial_sums,  # [tiles, GROUPS, splits, LANES, HEAD_SIZE]; written otherwise
    partial_scales,  # [tiles, GROUPS, splits, LANES, 2]: highest score, sum of weights
    num_splits,
    SCALE: tl.constexpr,  # of the scores, times log2(e)
    CAP: tl.constexpr,  # the same; 0 for none
    WINDOW: tl.constexpr,  # how many tokens each one sees at most; 0 for all
    IS_FIXED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUPS: tl.constexpr,  # a multiple of KV_HEADS
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TAIL: tl.constexpr,  # the rotated part that follows a latent
    PADDED_TAIL: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,  # at least HEAD_SIZE + TAIL
    ENTRY_SCALES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,  # 0 without scales
    LISTS_SLOTS: tl.constexpr,  # whether a table has a slot for each token, rather than blocks
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A program takes one tile, one group of query heads and one split of the context.

    A tile is consecutive tokens of one sequence. Its lanes are token-major pairs of a token and a
    query head of the group, so the group reads its keys once. Keys are taken KEYS at a time in
    order of position, under a running softmax. No slot is read that is past what the tile's last
    token sees, or before the window of its first.
    """
    HAS_RUNS: tl.constexpr = values is None and SCALE_STRIDE > 0  # each with a scale of its own
    # The last tiles of a chunk see most keys, so they start first.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // GROUPS
    group, split = tl.program_id(0) % GROUPS, tl.program_id(1)
    kv_head = group // (GROUPS // KV_HEADS)
    first_row = tl.load(tiles + 4 * tile).to(tl.int64)
    num_tokens = tl.load(tiles + 4 * tile + 1)
    start = tl.load(tiles + 4 * tile + 2)
    table = tables + tl.load(tiles + 4 * tile + 3)

    lanes, dims = tl.arange(0, LANES), tl.arange(0, PADDED_SIZE)[None, :]
    token = lanes // GROUP
    is_lane = token < num_tokens
    inside = is_lane[:, None] & (dims < HEAD_SIZE)
    heads = ((first_row + token) * GROUPS + group) * GROUP + lanes % GROUP
    own = queries + heads[:, None] * (HEAD_SIZE + TAIL)
    query = tl.load(own + dims, mask=inside, other=0.0)
    if TAIL:
        tail = HEAD_SIZE + tl.arange(0, PADDED_TAIL)[None, :]
        is_tail = tail < HEAD_SIZE + TAIL
        query_tail = tl.load(own + tail, mask=is_lane[:, None] & is_tail, other=0.0)

    if visible_ends is None:
        latest, tile_end = start + token, start + num_tokens
    else:
        latest = tl.load(visible_ends + first_row + token, mask=is_lane, other=0) - 1
        tile_end = tl.max(latest, axis=0) + 1
    lowest = 0
    if WINDOW:
        earliest = _window_start(start + token, WINDOW, IS_FIXED)
        lowest = _window_start(start, WINDOW, IS_FIXED)
    span = tl.cdiv(tile_end - lowest, num_splits * KEYS) * KEYS
    begin = lowest + split * span
    end = tl.minimum(begin + span, tile_end)
    sink = tl.load(sinks + group * GROUP + lanes % GROUP)
    sink = tl.where(split == 0, sink * _LOG2_E, float("-inf"))
    # Finite, so that a lane that sees no key in this split gets weights of 0 rather than NaN.
    highest = tl.maximum(sink, -1e30)
    total = tl.exp2(sink - highest)
    sums = tl.full([LANES, PADDED_SIZE], 0.0, tl.float32)
    for first in range(begin, end, KEYS):
        positions = first + tl.arange(0, KEYS)
        is_key = positions < end
        if LISTS_SLOTS:
            slots = tl.load(table + positions, mask=is_key, other=0)
            blocks = (slots // BLOCK_SIZE).to(tl.int64)
        else:
            slots = positions
            blocks = tl.load(table + positions // BLOCK_SIZE, mask=is_key, other=0).to(tl.int64)
        indices = slots % BLOCK_SIZE * KV_HEADS + kv_head
        offsets = (blocks * BLOCK_STRIDE + indices * ENTRY_SIZE)[:, None]
        is_cached = is_key[:, None] & (dims < HEAD_SIZE)
        key = tl.load(keys + offsets + dims, mask=is_cached, other=0.0)
        if HAS_RUNS:
            run_scales = key_scales + blocks * SCALE_STRIDE + indices * ENTRY_SCALES
            key = widened(key, run_scales, is_key, HEAD_SIZE, query.dtype)
        value = key if values is None else tl.load(values + offsets + dims, is_cached, other=0.0)
        if value_scales is not None:
            places = blocks * SCALE_STRIDE + indices
            key_scale = tl.load(key_scales + places, mask=is_key, other=0.0)
            value_scale = tl.load(value_scales + places, mask=is_key, other=0.0)
            key = key.to(query.dtype)
            # Not into the weights, where a small scale would underflow float16.
            value = (value.to(tl.float32) * value_scale[:, None]).to(query.dtype)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if TAIL:
            key_tail = tl.load(keys + offsets + tail, mask=is_key[:, None] & is_tail, other=0.0)
            if HAS_RUNS:
                tail_scales = run_scales + HEAD_SIZE // _GROUP
                key_tail = widened(key_tail, tail_scales, is_key, TAIL, query.dtype)
            scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
        scores *= SCALE
        if value_scales is not None:
            scores *= key_scale[None, :]
        if CAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / CAP)) - 1) * CAP  # tanh
        is_visible = is_key[None, :] & (positions[None, :] <= latest[:, None])
        if WINDOW:
            is_visible &= positions[None, :] >= earliest[:, None]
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
        parts = ((tile * GROUPS + group) * num_splits + split) * LANES + lanes
        tl.store(partial_sums + parts[:, None] * HEAD_SIZE + dims, sums, mask=inside)
        tl.store(partial_scales + 2 * parts, highest, mask=is_lane)
        tl.store(partial_scales + 2 * parts + 1, total, mask=is_lane)


@triton.jit(do_not_specialize=["num_splits", "num_lanes"])
def join_splits(
    tiles,
    output,
    partial_sums,
    partial_scales,
    num_splits,
    num_lanes,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Finishes what `attend` split. A program takes one lane, and sums its splits as one tree."""
    tile, group, lane = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if lane // GROUP < tl.load(tiles + 4 * tile + 1):
        splits, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_SIZE)
        is_split = splits < num_splits
        parts = ((tile * GROUPS + group) * num_splits + splits) * num_lanes + lane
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
        head = (row * GROUPS + group) * GROUP + lane % GROUP
        tl.store(output + head * HEAD_SIZE + dims, attended, mask=dims < HEAD_SIZE)
