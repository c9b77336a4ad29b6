"""A model of transformers' with its attention and linear layers handed over to a backend."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stanchion_worker.models.fallback import interface
from stanchion_worker.models.fallback.inspection import Inspection
from stanchion_worker.operations import Operations, Projection
from stanchion_worker.weights.weight import Floats


class PagedModel(nn.Module):
    def __init__(self, model: nn.Module, found: Inspection, ops: Operations[Any]) -> None:
        super().__init__()
        self._model = model
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters
        spec = found.layers[0]
        self._scale = spec.scale
        width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size
        self._layers = [ops.on_tensors(ops.attention(i), width) for i in range(len(found.layers))]
        for name, module in model.named_modules():
            if is_plain_linear(module) and name in found.called:
                _hand_over(name, module, found.dtype, ops)

    def forward(self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor) -> Tensor:
        layers = iter(self._layers)

        def attend(call: interface.AttentionCall) -> Tensor:
            queries = call.queries
            if not math.isclose(call.scale, self._scale):
                queries = queries * (call.scale / self._scale)
            qkv = torch.cat([queries, call.keys, call.values], dim=1).flatten(1)
            return next(layers)(qkv).view(queries.shape)

        run = partial(interface.run, self._model, attend, token_ids, positions)
        return run(logits_to_keep=logit_rows) if self._picks_rows else run()[logit_rows]


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)


def matrix_of(module: Any) -> Tensor:
    weight: Tensor = module.weight
    return weight.T if isinstance(module, Conv1D) else weight


def _hand_over(name: str, module: Any, dtype: torch.dtype, ops: Operations[Any]) -> None:
    """The module stays in place, since models ask their layers for sizes and types."""
    weight = matrix_of(module)
    linear = ops.linear(Projection(Floats(weight, dtype), module.bias, name))
    module.forward = partial(_by_rows, ops.on_tensors(linear, weight.shape[1]))
    module.weight = nn.Parameter(weight.new_empty(0, dtype=dtype), requires_grad=False)


def _by_rows(project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    rows = project(x.flatten(0, -2))
    return rows.view(*x.shape[:-1], rows.shape[1])
