"""Hands a tower's products, norms, activations and attention over to a backend."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import activations
from transformers.modeling_layers import GradientCheckpointingLayer

from stanchion_shared.errors import bad_request
from stanchion_worker.backends.base import Backend
from stanchion_worker.images.pacing import ROW_UNIT, Pacer
from stanchion_worker.images.tower_weights import TowerWeights, own_name
from stanchion_worker.operations import Activation, Norm, Projection

Updates = Mapping[str, tuple[NDArray[np.float32], NDArray[np.float32]]]
_Function = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[type, Activation] = {
    activations.GELUTanh: "gelu_tanh",
    activations.GELUActivation: "gelu",
    nn.GELU: "gelu",
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
}
_MLP_NAMES = ("mlp", "feed_forward")
_VALUE_COST = 40  # of a norm or an activation, in multiplications


class TowerLayers:
    """The modules stay in place, with another `forward`."""

    def __init__(self, weights: TowerWeights, backend: Backend[Any], pacer: Pacer) -> None:
        self._backend, self._pacer = backend, pacer
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the linear layers
        self._updates: dict[str, tuple[Tensor, Tensor]] = {}
        self._calls: dict[tuple[Activation, int], _Function] = {}
        modules = dict(weights.model.named_modules())
        layers = tuple(
            f"{name}." for name, x in modules.items() if isinstance(x, GradientCheckpointingLayer)
        )
        for name, module in modules.items():
            if forward := self._forward(name, module, weights.projections.pop(name, None)):
                # Only a layer's own code is known to take rows that lie apart.
                module.forward = forward if name.startswith(layers) else _contiguous(forward)
                if kernel := getattr(module, "kernel_size", None):
                    module.forward = partial(_convolve, module.forward, kernel)
        for name, module in modules.items():
            if name.startswith(layers) and name.rpartition(".")[2] in _MLP_NAMES:
                # Its wide rows then stay in the processor's cache, and a large image's fit at all.
                own = (
                    math.prod(x) for key, x in self._shapes.items() if key.startswith(f"{name}.")
                )
                module.forward = partial(pacer.in_pieces, module.forward, max(own))

    def adapt(self, updates: Updates) -> None:
        """For the images that follow."""
        self._updates = {}
        for name, (down, up) in updates.items():
            if self._shapes.get(own_name(name)) != (len(up), down.shape[1]):
                raise bad_request(
                    f"The adapter changes {name}, of {down.shape[1]} inputs and {len(up)} "
                    "outputs, and this model's vision tower has no such linear layer; use an "
                    "adapter that was trained on this model",
                    param="model",
                )
            device = self._backend.device
            self._updates[own_name(name)] = (
                torch.tensor(down, device=device).T,
                torch.tensor(up, device=device).T,
            )

    def _forward(self, name: str, module: Any, projection: Projection | None) -> _Function | None:
        if projection:
            shape = projection.weight.shape
            multiply = self._bound(self._backend.linear(projection), shape[1])
            if isinstance(module, nn.Linear):
                self._shapes[name] = tuple(shape)
            return self._paced(partial(self._product, name, multiply), math.prod(shape))
        if kind := _ACTIVATIONS.get(type(module)):
            return partial(self._activate, kind)
        if isinstance(module, nn.LayerNorm):
            norm = self._backend.layer_norm(Norm(module.weight, module.bias), module.eps)
        elif hasattr(module, "variance_epsilon"):  # Pixtral's and Mistral's
            norm = self._backend.rms_norm(module.weight, module.variance_epsilon)
        else:
            return None
        width = len(module.weight)
        return self._paced(self._bound(norm, width), width * _VALUE_COST)

    def _product(self, name: str, multiply: _Function, x: Tensor) -> Tensor:
        result = multiply(x)
        if name in self._updates:
            down, up = self._updates[name]
            # On a CPU torch's sums depend on the number of rows, and a piece's on the threads.
            size = ROW_UNIT if x.is_cpu else len(x)
            for rows, out in zip(torch.split(x, size), torch.split(result, size), strict=True):
                out.add_(rows.to(torch.float32, copy=True) @ down @ up)
        return result

    def _activate(self, kind: Activation, x: Tensor) -> Tensor:
        """Its width is not known before it is called."""
        if (key := (kind, width := x.shape[-1])) not in self._calls:
            activate = self._bound(self._backend.activation(kind), width)
            self._calls[key] = self._paced(activate, width * _VALUE_COST)
        return self._calls[key](x)

    def _bound(self, operation: Any, width: int) -> _Function:
        bind = getattr(self._backend, "on_views", self._backend.on_tensors)
        apply: _Function = bind(operation, width)
        return apply if self._backend.device.type == "cpu" else lambda x: apply(x.contiguous())

    def _paced(self, apply: _Function, row_cost: int) -> _Function:
        def piece(rows: Tensor) -> Tensor:
            self._pacer.spend(len(rows) * row_cost)
            return apply(rows)

        return partial(self._pacer.in_pieces, piece, row_cost)


def _contiguous(forward: _Function) -> _Function:
    return lambda x: forward(x).contiguous()


def _convolve(product: _Function, kernel: tuple[int, ...], x: Tensor) -> Tensor:
    """Of [batch, colours, ...], as a product of its patches. Each patch's results stay adjacent."""
    for axis, size in enumerate(kernel, start=2):
        x = x.unfold(axis, size, size)
    patches = x.movedim(1, 1 + len(kernel)).flatten(1 + len(kernel))
    return product(patches).movedim(-1, 1)
