"""A model of transformers' with its attention and linear layers handed over to a backend."""

import inspect
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stanchion_worker.adapters.sites import Adapting
from stanchion_worker.models.fallback import interface
from stanchion_worker.models.fallback.inspection import Inspection
from stanchion_worker.models.fallback.linear_layers import hand_over, projections
from stanchion_worker.operations import AttentionSpec, Operations, Projection, Unary
from stanchion_worker.weights.int4 import Int4Reader
from stanchion_worker.weights.weight import Floats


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
        if isinstance(ops, Adapting):
            _adapt_embedding(model, ops)
        for projection, module in projections(model, found.called, found.dtype, rounding):
            # An adapter can update only rows whose tokens are known.
            name = projection.name if projection.name in found.by_token else ""
            hand_over(replace(projection, name=name), module, found.dtype, ops)

    def forward(self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor) -> Tensor:
        layers = iter(self._layers)
        run = partial(interface.run, self._model, lambda x: next(layers)(x), token_ids, positions)
        return run(logits_to_keep=logit_rows) if self._picks_rows else run()[logit_rows]


def _adapt_embedding(model: Any, ops: Adapting[Any]) -> None:
    table = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is table)
    gain = float(getattr(table, "embed_scale", 1))
    update = ops.lookup_update(Projection(Floats(table.weight), name=name), gain)
    apply = ops.on_tensors(update, table.weight.shape[1])
    table.register_forward_hook(lambda _, __, found: apply(found.flatten(0, -2)).view_as(found))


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
