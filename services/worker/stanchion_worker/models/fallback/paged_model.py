"""A model of transformers' with its attention and linear layers handed over to a backend."""

import inspect
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stanchion_worker.models.fallback import interface
from stanchion_worker.models.fallback.inspection import Inspection
from stanchion_worker.models.fallback.linear_layers import hand_over, projections
from stanchion_worker.operations import AttentionSpec, Operations, Unary
from stanchion_worker.weights.int4 import Int4Reader


class PagedModel(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        found: Inspection,
        ops: Operations[Any],
        rounding: Int4Reader | None = None,
    ) -> None:
        super().__init__()
        self._model = model
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._layers = [
            partial(_attend, spec, ops.on_tensors(ops.attention(index, sinks), _width(spec)))
            for index, (spec, sinks) in enumerate(zip(found.layers, found.sinks, strict=True))
        ]
        for projection, module in projections(model, found.called, found.dtype, rounding):
            hand_over(projection, module, found.dtype, ops)

    def forward(self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor) -> Tensor:
        layers = iter(self._layers)
        run = partial(interface.run, self._model, lambda x: next(layers)(x), token_ids, positions)
        return run(logits_to_keep=logit_rows) if self._picks_rows else run()[logit_rows]


def _width(spec: AttentionSpec) -> int:
    return (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size


def _attend(spec: AttentionSpec, attend: Unary[Tensor], call: interface.AttentionCall) -> Tensor:
    queries, size = call.queries, spec.head_size
    if not math.isclose(call.scale, spec.scale):
        queries = queries * (call.scale / spec.scale)
    parts = [
        x if x.shape[2] == size else functional.pad(x, (0, size - x.shape[2]))
        for x in (queries, call.keys, call.values)
    ]
    attended = attend(torch.cat(parts, dim=1).flatten(1)).view(parts[0].shape)
    return attended[..., : call.values.shape[2]].contiguous()
