"""A model of transformers' with its attention and linear layers handed over to a backend."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from stanchion_worker.models.fallback import interface
from stanchion_worker.models.fallback.inspection import Inspection
from stanchion_worker.operations import AttentionSpec, Operations, Projection, Unary
from stanchion_worker.weights.weight import Floats

_FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"  # adds its bias apart


class PagedModel(nn.Module):
    def __init__(self, model: nn.Module, found: Inspection, ops: Operations[Any]) -> None:
        super().__init__()
        self._model = model
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._layers = [
            partial(_attend, spec, ops.on_tensors(ops.attention(index, sinks), _width(spec)))
            for index, (spec, sinks) in enumerate(zip(found.layers, found.sinks, strict=True))
        ]
        for name, module in model.named_modules():
            if is_plain_linear(module) and name in found.called:
                _hand_over(name, module, found.dtype, ops)

    def forward(self, token_ids: Tensor, positions: Tensor, logit_rows: Tensor) -> Tensor:
        layers = iter(self._layers)
        run = partial(interface.run, self._model, lambda x: next(layers)(x), token_ids, positions)
        return run(logits_to_keep=logit_rows) if self._picks_rows else run()[logit_rows]


def is_plain_linear(module: nn.Module) -> bool:
    kind = type(module)
    return kind in (nn.Linear, Conv1D) or f"{kind.__module__}.{kind.__name__}" == _FALCON_LINEAR


def matrix_of(module: Any) -> Tensor:
    weight: Tensor = module.weight
    return weight.T if isinstance(module, Conv1D) else weight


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


def _hand_over(name: str, module: Any, dtype: torch.dtype, ops: Operations[Any]) -> None:
    """The module stays in place, since models ask their layers for sizes and types."""
    weight = matrix_of(module)
    linear = ops.linear(Projection(Floats(weight, dtype), module.bias, name))
    module.forward = partial(_by_rows, ops.on_tensors(linear, weight.shape[1]))
    module.weight = nn.Parameter(weight.new_empty(0, dtype=dtype), requires_grad=False)


def _by_rows(project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    rows = project(x.flatten(0, -2))
    return rows.view(*x.shape[:-1], rows.shape[1])
