"""Scores a token's context and picks the best of it, as `Indexer` defines that.

A tile is as in `attention.attend`, and has one token or none. A merit is held as an int32 that
orders as the float does.
"""

import triton
import triton.language as tl

from stanchion_worker.backends.cuda.kernels.latents import widened

_DIGIT_BITS = tl.constexpr(8)
_DIGITS = tl.constexpr(256)


@triton.jit
def _context(tiles, tile, WIDTH: tl.constexpr):
    """How many tokens the tile's one sees."""
    length = tl.minimum(tl.load(tiles + 4 * tile + 2) + 1, WIDTH)
    return length * tl.load(tiles + 4 * tile + 1)


@triton.jit
def score_context(
    queries,  # [rows, HEADS, SIZE]
    weights,  # [rows, HEADS]
    keys,  # [blocks, BLOCK_SIZE, ENTRY_SIZE], of which the first SIZE; the step's own included
    scales,  # [blocks, BLOCK_SIZE, ENTRY_SCALES] if those are int8, else None
    tiles,
    tables,
    merits,  # [tiles, WIDTH]; not written for a context that is picked whole
    PICKED: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
    ENTRY_SCALES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A tile's programs take turns at KEYS of its context. Heads are summed as one tree."""
    tile = tl.program_id(0).to(tl.int64)
    length = _context(tiles, tile, WIDTH)
    if length <= PICKED:
        return
    table = tables + tl.load(tiles + 4 * tile + 3)
    heads, dims = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED_SIZE)[None, :]
    own, is_head = tl.load(tiles + 4 * tile).to(tl.int64) * HEADS + heads, heads < HEADS
    query = tl.load(queries + own[:, None] * SIZE + dims, is_head[:, None] & (dims < SIZE), 0.0)
    weight = tl.load(weights + own, mask=is_head, other=0.0).to(tl.float32)

    for first in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
        positions = first + tl.arange(0, KEYS)
        is_key, index = positions < length, positions % BLOCK_SIZE
        block = tl.load(table + positions // BLOCK_SIZE, mask=is_key, other=0).to(tl.int64)
        entry = keys + block * BLOCK_STRIDE + index * ENTRY_SIZE
        key = tl.load(entry[:, None] + dims, mask=is_key[:, None] & (dims < SIZE), other=0.0)
        if scales is not None:
            own_scales = scales + block * SCALE_STRIDE + index * ENTRY_SCALES
            key = widened(key, own_scales, is_key, SIZE, query.dtype)
        scores = tl.dot(key, tl.trans(query), input_precision="ieee")
        merit = tl.sum(tl.where(scores < 0, 0.0, scores) * weight[None, :], axis=1)
        # By sign and magnitude, so that the two zeros are equal.
        bits = merit.to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        tl.store(merits + tile * WIDTH + positions, ordered, mask=is_key)


@triton.jit
def pick_best(
    merits,  # [tiles, WIDTH]
    tiles,
    tables,
    picks,  # [tiles, PICKED]: slots, in order of position
    picked_tiles,  # [tiles, 4]: the same tokens, as if their picks were their context
    PICKED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STEP: tl.constexpr,
):
    """A program takes one tile. It finds the least merit that is picked, a byte at a time."""
    tile = tl.program_id(0).to(tl.int64)
    length, own = _context(tiles, tile, WIDTH), merits + tile * WIDTH
    num_scored = tl.where(length > PICKED, length, 0)
    digits = tl.arange(0, _DIGITS)

    # `least` has the bytes that are known so far, and `num_wanted` picks must begin with them.
    least, num_wanted = tl.full([], 0, tl.int32), tl.full([], PICKED, tl.int32)
    for place in tl.static_range(32 // _DIGIT_BITS):
        lowest = least * _DIGITS - (_DIGITS // 2 if place == 0 else 0)
        counts = tl.full([_DIGITS], 0, tl.int32)
        for first in range(0, num_scored, STEP):
            positions = first + tl.arange(0, STEP)
            merit = tl.load(own + positions, mask=positions < length, other=0)
            high = merit >> (32 - (place + 1) * _DIGIT_BITS)
            is_open = (positions < length) & (high >= lowest) & (high <= lowest + (_DIGITS - 1))
            counts += tl.histogram(tl.where(is_open, high, lowest) - lowest, _DIGITS, is_open)
        from_here = tl.sum(counts) - tl.cumsum(counts, 0) + counts
        digit = tl.max(tl.where(from_here >= num_wanted, digits, 0))
        num_wanted -= tl.sum(tl.where(digits > digit, counts, 0))
        least = lowest + digit

    table = tables + tl.load(tiles + 4 * tile + 3)
    count = tl.full([], 0, tl.int32)
    for first in range(0, length, STEP):
        positions = first + tl.arange(0, STEP)
        # Where nothing was scored, all are equal to the least.
        merit = tl.load(own + positions, mask=positions < num_scored, other=least)
        is_tied = (positions < length) & (merit == least)
        is_picked = (merit > least) | (is_tied & (tl.cumsum(is_tied.to(tl.int32), 0) <= num_wanted))
        block = tl.load(table + positions // BLOCK_SIZE, mask=is_picked, other=0)
        target = picks + tile * PICKED + count + tl.cumsum(is_picked.to(tl.int32), 0) - 1
        tl.store(target, block * BLOCK_SIZE + positions % BLOCK_SIZE, mask=is_picked)
        num_wanted -= tl.sum(is_tied.to(tl.int32))
        count += tl.sum(is_picked.to(tl.int32))

    tl.store(picked_tiles + 4 * tile, tl.load(tiles + 4 * tile))
    tl.store(picked_tiles + 4 * tile + 1, tl.minimum(count, 1))
    tl.store(picked_tiles + 4 * tile + 2, tl.maximum(count - 1, 0))
    tl.store(picked_tiles + 4 * tile + 3, tile * PICKED)
