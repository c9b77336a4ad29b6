"""Finds a model's plain linear layers, and hands them over to a backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stanchion_worker.operations import Operations, Projection
from stanchion_worker.weights.weight import Floats

_FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"  # adds its bias apart


def is_plain_linear(module: nn.Module) -> bool:
    kind = type(module)
    return kind in (nn.Linear, Conv1D) or f"{kind.__module__}.{kind.__name__}" == _FALCON_LINEAR


def matrix_of(module: Any) -> Tensor:
    weight: Tensor = module.weight
    return weight.T if isinstance(module, Conv1D) else weight


def hand_over(name: str, module: Any, dtype: torch.dtype, ops: Operations[Any]) -> None:
    """The module stays in place, since models ask their layers for sizes and types."""
    weight = matrix_of(module)
    linear = ops.linear(Projection(Floats(weight, dtype), module.bias, name))
    module.forward = partial(_by_rows, ops.on_tensors(linear, weight.shape[1]))
    module.weight = nn.Parameter(weight.new_empty(0, dtype=dtype), requires_grad=False)


def _by_rows(project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    rows = project(x.flatten(0, -2))
    return rows.view(*x.shape[:-1], rows.shape[1])
