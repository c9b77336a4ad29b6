"""Finds a model's plain linear layers, and hands them over to a backend."""

from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stanchion_worker.operations import Operations, Projection
from stanchion_worker.weights.int4 import Int4Reader
from stanchion_worker.weights.weight import Floats, Weight

_FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"  # adds its bias apart


def is_plain_linear(module: nn.Module) -> bool:
    kind = type(module)
    return kind in (nn.Linear, Conv1D) or f"{kind.__module__}.{kind.__name__}" == _FALCON_LINEAR


def matrix_of(module: Any) -> Tensor:
    weight: Tensor = module.weight
    return weight.T if isinstance(module, Conv1D) else weight


def weight_of(module: Any, dtype: torch.dtype | None = None) -> Weight:
    """A layer of a quantised checkpoint has it beside a parameter that takes no memory."""
    stored: Weight | None = getattr(module, "stored_weight", None)
    return Floats(matrix_of(module), dtype) if stored is None else stored


def projections(
    model: nn.Module, called: Container[str], dtype: torch.dtype, rounding: Int4Reader | None
) -> Iterator[tuple[Projection, Any]]:
    """What a backend is to multiply by, each with its module."""
    for name, module in model.named_modules():
        if is_plain_linear(module) and name in called:
            weight = rounding.rounded(name, matrix_of(module)) if rounding else None
            bias = cast("Tensor | None", module.bias)
            yield Projection(weight or weight_of(module, dtype), bias, name), module


def hand_over(
    projection: Projection, module: Any, dtype: torch.dtype, ops: Operations[Any]
) -> None:
    """The module stays in place, since models ask their layers for sizes and types."""
    linear = ops.on_tensors(ops.linear(projection), projection.weight.shape[1])
    module.forward = partial(_by_rows, linear)
    module.weight = nn.Parameter(module.weight.new_empty(0, dtype=dtype), requires_grad=False)
    vars(module).pop("stored_weight", None)


def _by_rows(project: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    rows = project(x.flatten(0, -2))
    return rows.view(*x.shape[:-1], rows.shape[1])
