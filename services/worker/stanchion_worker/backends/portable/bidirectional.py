"""An encoder's attention in plain torch, one sequence at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.portable.rope import Rotation
from stanchion_worker.operations import BidirectionalSpec


def attend_both_ways(spec: BidirectionalSpec, rows: Tensor) -> Tensor:
    positions = torch.arange(len(rows), device=rows.device)
    queries, keys, values = rows.view(len(rows), 3, spec.num_heads, -1).unbind(1)
    if spec.rope_frequencies:
        rotate = Rotation(positions, spec.rope_frequencies)
        queries, keys = rotate(queries), rotate(keys)
    mixed = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        keys.transpose(0, 1)[None],
        values.transpose(0, 1)[None],
        attn_mask=_mask(spec, positions),
    )
    return mixed[0].transpose(0, 1).flatten(1)


def _mask(spec: BidirectionalSpec, positions: Tensor) -> Tensor | None:
    is_near = None
    if spec.reach is not None:
        own = positions[:, None]
        is_near = (positions >= own - spec.reach) & (positions <= own + spec.reach)
    if spec.distance_bias is None:
        return is_near
    furthest = spec.distance_bias.shape[1] // 2
    distances = (positions - positions[:, None]).clamp(-furthest, furthest)
    bias = spec.distance_bias[None, :, distances + furthest]
    return bias if is_near is None else bias.masked_fill(~is_near, -torch.inf)
