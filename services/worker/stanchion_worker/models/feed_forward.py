"""The second half of a layer. Each rank takes some of the inner columns, of every expert too.

So the ranks' loads are equal wherever the tokens are routed, and one sum ends the layer.
"""

from dataclasses import replace
from typing import Any

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.models.decoder import Decoder
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Activation, FeedForward, Linear, Router, Rows

_ACTIVATIONS: dict[str, Activation] = {  # by transformers' names
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise StartupError(
            f"activation {name!r} (hidden_act) is not supported; use a model with one of "
            + ", ".join(_ACTIVATIONS)
        )
    return _ACTIVATIONS[name]


def gated_mlp(scope: Scope[Rows], config: Decoder, inner_size: int) -> Linear[Rows]:
    ops, kind = scope.ops, activation_named(config.hidden_act)
    weights = _read(scope, config, inner_size)
    down = ops.linear(weights.down)
    if kind == "silu":
        swiglu = ops.swiglu(weights.gate, weights.up)
        return lambda x, residual=None: down(swiglu(x), residual)
    gate_up, activate = ops.linear(weights.gate, weights.up), ops.activation(kind, True)
    return lambda x, residual=None: down(activate(gate_up(x)), residual)


def routed_experts(
    scope: Scope[Rows], config: Decoder, num_experts: int, inner_size: int, **routing: Any
) -> Linear[Rows]:
    """`routing` has the fields of `Router`, except for its weight."""
    if activation_named(config.hidden_act) != "silu":
        raise StartupError(f"experts with {config.hidden_act} are not supported; they need silu")
    exact = replace(scope.weights, dtype=torch.float32)
    weight = exact.weight(f"{scope.prefix}gate", (num_experts, config.hidden_size))
    router = Router(weight=weight.dequantised(torch.float32), **routing)
    group_size, rest = divmod(num_experts, router.num_groups)
    if (
        rest
        or router.num_chosen_groups > router.num_groups
        or (router.num_chosen_groups < router.num_groups and group_size < 2)
        or router.num_chosen > router.num_chosen_groups * group_size
    ):
        raise StartupError(
            f"config.json chooses {router.num_chosen} of {num_experts} experts from "
            f"{router.num_chosen_groups} of {router.num_groups} groups; the groups must be "
            "equal, hold at least two experts each, and offer enough to choose from"
        )
    experts = (_read(scope.child(f"experts.{i}"), config, inner_size) for i in range(num_experts))
    return scope.ops.experts(router, experts)


def _read(scope: Scope[Rows], config: Decoder, inner_size: int) -> FeedForward:
    shape, own = (inner_size, config.hidden_size), scope.shard.part(inner_size)
    return FeedForward(
        scope.projection("gate_proj", shape, rows=own, has_bias=config.mlp_bias),
        scope.projection("up_proj", shape, rows=own, has_bias=config.mlp_bias),
        scope.projection("down_proj", shape[::-1], columns=own, has_bias=config.mlp_bias),
    )
