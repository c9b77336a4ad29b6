"""What a KV cache holds: floats, or for `--kv-cache-dtype fp8` int8 codes with float32 scales.

Heads have one scale for each key and each value. A latent with its rotated part, and an indexer's
key, have one for every `GROUP` values, since those parts can differ a hundredfold in size.

A few channels of a key are often far larger than the rest, and would set its scale. So keys and
queries alike are first spread by a Hadamard transform, which leaves their products as they are.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.shared_pool import view_blocks
from stanchion_worker.operations import AttentionSpec
from stanchion_worker.runner import CacheType

GROUP = 64
MAX_CODE = 127
MIN_SCALE = 1e-20
SCALE_TYPE = torch.float32


def cache_dtype(cache_type: CacheType, default: torch.dtype) -> torch.dtype:
    return {"auto": default, "fp8": torch.int8}.get(cache_type) or getattr(torch, cache_type)


def attention_tolerance(cache_type: CacheType) -> float:
    """How far two right attentions can differ by this cache alone, relative to the largest output.

    Both round alike, but a value near the middle of two codes may fall either way.
    """
    return 2 / MAX_CODE if cache_type == "fp8" else 0


def num_scales(spec: AttentionSpec) -> int:
    """Of one token in one layer."""
    if not spec.latent_size:
        return 2 * spec.num_kv_heads
    sizes = spec.head_size, spec.indexer.head_size if spec.indexer else 0
    return sum(-(-size // GROUP) for size in sizes)


def token_bytes(spec: AttentionSpec, dtype: torch.dtype) -> int:
    """In one layer."""
    scale_bytes = num_scales(spec) * SCALE_TYPE.itemsize if dtype == torch.int8 else 0
    return spec.cached_values_per_token * dtype.itemsize + scale_bytes


def allocate(
    blocks: int | Tensor,
    shape: tuple[int, ...],
    scale_shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor | None]:
    """`[blocks, *shape]` and any scales: so many new blocks, or views of a shared pool."""
    has_scales = dtype == torch.int8
    if isinstance(blocks, int):
        entries = torch.empty(blocks, *shape, dtype=dtype, device=device)
        if not has_scales:
            return entries, None
        return entries, entries.new_empty(blocks, *scale_shape, dtype=SCALE_TYPE)
    entries = view_blocks(blocks, dtype, *shape)
    if not has_scales:
        return entries, None
    return entries, view_blocks(blocks[:, math.prod(shape) :], SCALE_TYPE, *scale_shape)


def spread_width(spec: AttentionSpec) -> int:
    """How many neighbouring channels the transform mixes."""
    return GROUP if spec.latent_size else math.gcd(spec.head_size, GROUP)


@cache
def hadamard(width: int, device: torch.device) -> Tensor:
    """Orthonormal, and its own inverse."""
    signs = torch.ones(1, 1)
    while len(signs) < width:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return (signs / math.sqrt(width)).to(device)


def spread(x: Tensor, width: int) -> Tensor:
    """Transforms each whole run of `width` channels, in float32. Any others stay as they are."""
    count = x.shape[-1] // width
    runs, rest = x.float().tensor_split([count * width], dim=-1)
    runs = torch.unflatten(runs, -1, (count, width)) @ hadamard(width, x.device)
    return torch.cat([runs.flatten(-2), rest], dim=-1)


def to_codes(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Of `[tokens, values]`, with a scale for each `group` of them. The scale carries a NaN."""
    groups = _grouped(x.float(), group)
    scales = (groups.abs().amax(2) / MAX_CODE).clamp(min=MIN_SCALE)
    codes = (groups / scales[..., None]).round().nan_to_num().to(torch.int8)
    return codes.flatten(1)[:, : x.shape[1]], scales


def from_codes(codes: Tensor, scales: Tensor, group: int) -> Tensor:
    return (_grouped(codes, group) * scales[..., None]).flatten(1)[:, : codes.shape[1]]


def _grouped(x: Tensor, group: int) -> Tensor:
    if missing := -x.shape[1] % group:
        x = functional.pad(x, (0, missing))
    return torch.unflatten(x, 1, (-1, group))
