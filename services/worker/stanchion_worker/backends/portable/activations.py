"""The activations in plain torch. A gated one takes gates and values side by side."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.operations import Activation, ClampedSwiglu, Unary

ACTIVATIONS: dict[Activation, Unary[Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
}


def gated(kind: Activation | ClampedSwiglu, x: Tensor) -> Tensor:
    gates, values = x.chunk(2, dim=1)
    if not isinstance(kind, ClampedSwiglu):
        return ACTIVATIONS[kind](gates) * values
    gates, values = gates.clamp(max=kind.limit), values.clamp(-kind.limit, kind.limit)
    return gates * (kind.sharpness * gates).sigmoid() * (values + 1)


def capped(limit: float, x: Tensor) -> Tensor:
    return (x / limit).tanh() * limit
