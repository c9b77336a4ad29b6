"""A copy of a model that shares its weights, and computes in float32 whatever their type.

Weights are widened as they are used, so the copy takes next to no memory.
"""

import copy
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from stanchion_worker.models.fallback.linear_layers import is_plain_linear, weight_of
from stanchion_worker.weights.weight import Weight

_TILE_WEIGHTS = 2**18  # few enough to stay in the CPU's cache between widening and multiplying


def sharing_copy(model: nn.Module) -> Any:
    stored = (getattr(module, "stored_weight", None) for module in model.modules())
    shared = chain(model.parameters(), model.buffers(), stored)
    return copy.deepcopy(model, {id(x): x for x in shared})


def compute_in_float32(model: nn.Module) -> None:
    for module in list(model.modules()):
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda _module, _inputs, rows: rows.float())
            continue
        if is_plain_linear(module) and "forward" not in vars(module):  # unless it is handed over
            module.forward = partial(project, weight_of(module), module.bias)
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.is_floating_point() and weight.dtype != torch.float32:
                parametrize.register_parametrization(module, name, _Widened(), unsafe=True)


def project(weight: Weight, bias: Any, x: Tensor) -> Tensor:
    size = max(_TILE_WEIGHTS // x.shape[-1], 1)
    tiles = (weight.part(slice(first, first + size)) for first in range(0, len(weight), size))
    product = torch.cat([functional.linear(x, tile.dequantised(x.dtype)) for tile in tiles], dim=-1)
    return product if bias is None else product.add_(bias)


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()
