"""Rotates and stores latents, an indexer's keys and the queries of both, as `kv_format` says."""

import triton
import triton.language as tl

from stanchion_worker.backends import kv_format
from stanchion_worker.backends.cuda.kernels.rowwise import clamped

_GROUP = tl.constexpr(kv_format.GROUP)
_MAX_CODE = tl.constexpr(kv_format.MAX_CODE)
_MIN_SCALE = tl.constexpr(kv_format.MIN_SCALE)


@triton.jit(do_not_specialize=["num_vectors"])
def transform(
    x,  # [rows, HEADS, SIZE]
    rotation,  # [rows, 2 * PAIRS]: cosines, then sines
    gains,  # [rows], or None
    hadamard,  # [GROUP, GROUP]; None unless the cache has 8 bits
    slots,  # [rows], negative for a row of padding; None unless `output` is the cache
    output,  # [rows, HEADS, ENTRY_SIZE], which may cut a head; or [blocks, BLOCK_SIZE, the same]
    scales,  # [blocks, BLOCK_SIZE, ENTRY_SCALES] if `output` is int8, else None
    num_vectors,
    LIMIT: tl.constexpr,  # the largest value of the type that is multiplied
    ROPE_GAIN: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    FIRST_TURNED: tl.constexpr,  # each of PAIRS channels from here turns with the one PAIRS later
    PAIRS: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
    ENTRY_SCALES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    VECTORS: tl.constexpr,
):
    """A program takes one run of GROUP channels, which share a scale, of VECTORS heads."""
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)[:, None]
    run, channels = tl.program_id(1), tl.arange(0, _GROUP)
    row, dims = vectors // HEADS, run * _GROUP + channels[None, :]
    is_vector = vectors < num_vectors
    inside, source = is_vector & (dims < SIZE), x + vectors * SIZE + dims
    values = tl.load(source, mask=inside, other=0.0).to(tl.float32)

    if PAIRS > 0:
        is_turned = is_vector & (dims >= FIRST_TURNED) & (dims < FIRST_TURNED + 2 * PAIRS)
        is_low = dims < FIRST_TURNED + PAIRS
        angle = rotation + 2 * row * PAIRS + tl.where(is_low, dims, dims - PAIRS) - FIRST_TURNED
        cos = tl.load(angle, mask=is_turned, other=0.0)
        sin = tl.load(angle + PAIRS, mask=is_turned, other=0.0)
        partner = tl.load(source + tl.where(is_low, PAIRS, -PAIRS), mask=is_turned, other=0.0)
        turned = values * cos + partner.to(tl.float32) * tl.where(is_low, -sin, sin)
        values = tl.where(is_turned, turned * ROPE_GAIN, values)
    if gains is not None:
        values *= tl.load(gains + row, mask=is_vector, other=0.0)
    if hadamard is not None:
        matrix = tl.load(hadamard + channels[:, None] * _GROUP + channels[None, :])
        spread = tl.dot(values, matrix, input_precision="ieee")
        values = tl.where(run < SIZE // _GROUP, spread, values)
    values = clamped(values, -LIMIT, LIMIT)

    if slots is None:
        tl.store(output + vectors * ENTRY_SIZE + dims, values, mask=inside & (dims < ENTRY_SIZE))
    else:
        slot = tl.load(slots + row, mask=is_vector, other=-1).to(tl.int64)
        block, index = slot // BLOCK_SIZE, slot % BLOCK_SIZE
        if scales is not None:
            scale = tl.maximum(tl.max(tl.abs(values), axis=1) / _MAX_CODE, _MIN_SCALE)
            scale = (scale + tl.sum(values * 0, axis=1))[:, None]  # carries a NaN
            tl.store(scales + block * SCALE_STRIDE + index * ENTRY_SCALES + run, scale, slot >= 0)
            values = tl.floor(values / scale + 0.5).to(tl.int8)
        target = output + block * BLOCK_STRIDE + index * ENTRY_SIZE + dims
        tl.store(target, values, mask=inside & (slot >= 0))


@triton.jit
def widened(codes, scales, is_key, SIZE: tl.constexpr, TYPE: tl.constexpr):
    """`codes` are [keys, SIZE padded], and `scales` point to the first of each key's."""
    KEYS: tl.constexpr = codes.shape[0]
    RUNS: tl.constexpr = (codes.shape[1] + _GROUP - 1) // _GROUP
    runs = tl.arange(0, RUNS)[None, :]
    scale = tl.load(scales[:, None] + runs, is_key[:, None] & (runs * _GROUP < SIZE), other=0.0)
    by_run = tl.reshape(codes, [KEYS, RUNS, codes.shape[1] // RUNS]).to(tl.float32)
    return tl.reshape(by_run * scale[:, :, None], codes.shape).to(TYPE)
