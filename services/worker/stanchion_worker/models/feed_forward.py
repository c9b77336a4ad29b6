"""The second half of a layer. Each rank takes some of the inner columns, of every expert too.

So the ranks' loads are equal wherever the tokens are routed. With expert parallelism each takes
some whole experts instead. Either way one sum ends the layer.
"""

from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from stanchion_shared.errors import StartupError
from stanchion_worker.adapters.sites import Adapting, Site
from stanchion_worker.models.decoder import Decoder
from stanchion_worker.models.mlp_layout import (
    SEPARATE,
    MlpLayout,
    expert_sites,
    read_experts,
    read_mlp,
)
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import (
    Activation,
    ClampedSwiglu,
    Excerpt,
    Linear,
    Mixture,
    Router,
    Rows,
)
from stanchion_worker.weights.weight import ALL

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


def gated_mlp(
    scope: Scope[Rows],
    config: Decoder,
    inner_size: int,
    layout: MlpLayout = SEPARATE,
    *,
    activation: Activation | None = None,  # by default, `hidden_act`
) -> Linear[Rows]:
    """The layout may leave out the gate."""
    ops, kind = scope.ops, activation or activation_named(config.hidden_act)
    weights = read_mlp(scope, layout, (inner_size, config.hidden_size), config.mlp_bias)
    if weights.gate and kind == "silu":
        swiglu, down = ops.swiglu(weights.gate, weights.up), ops.linear(weights.down)
        return lambda x, residual=None: down(swiglu(x), residual)
    up = ops.linear(weights.gate, weights.up) if weights.gate else ops.linear(weights.up)
    activate, down = ops.activation(kind, weights.gate is not None), ops.linear(weights.down)
    return lambda x, residual=None: down(activate(up(x)), residual)


def routed_experts(
    scope: Scope[Rows],
    config: Decoder,
    num_experts: int,
    inner_size: int,
    layout: MlpLayout = SEPARATE,
    *,
    activation: Activation | ClampedSwiglu | None = None,  # by default, `hidden_act`
    has_bias: bool = False,
    width: int | None = None,  # of the experts' inputs and outputs, if not the hidden size
    router_name: str = "gate",
    **routing: Any,
) -> Mixture[Rows]:
    """`routing` has the fields of `Router`, except for its weight and the experts held."""
    scores = num_experts, config.hidden_size
    weight = scope.weights.floats(scope.prefix + router_name, scores, torch.float32)
    router = Router(weight=weight, held=scope.shard.experts(num_experts), **routing)
    _check_choice(router)
    shape = inner_size, width or config.hidden_size
    experts = read_experts(scope, layout, num_experts, shape, has_bias)
    mixture = scope.ops.experts(router, experts, activation or activation_named(config.hidden_act))
    if not isinstance(scope.ops, Adapting):
        return mixture
    scorer = Site(scope.prefix + router_name, Excerpt(scores, ALL, ALL))
    sites = expert_sites(scope, layout, num_experts, shape)
    return scope.ops.adapted_experts(mixture, chain([(scorer,)], sites))


def with_shared_expert(routed: Linear[Rows], shared: Linear[Rows]) -> Linear[Rows]:
    return lambda x, residual=None: routed(x, shared(x, residual))


def sigmoid_gated(
    scope: Scope[Rows], config: Decoder, name: str, expert: Linear[Rows]
) -> Linear[Rows]:
    """Weighs an expert by the sigmoid of one score, which every rank computes."""
    ops = scope.ops
    score = ops.linear(scope.projection(name, (1, config.hidden_size)))
    sigmoid = ops.activation("sigmoid")

    def gated(x: Rows, residual: Rows | None = None) -> Rows:
        weighted = ops.multiply(expert(x), sigmoid(score(x)))
        return weighted if residual is None else ops.add(weighted, residual)

    return gated


def in_latent_width(
    scope: Scope[Rows], config: Decoder, names: tuple[str, str], width: int, routed: Mixture[Rows]
) -> Linear[Rows]:
    """Puts experts of this width between two projections. Their router sees the hidden states.

    The second is linear, so each rank applies it to its own share and no sum is needed before it.
    """
    shape = width, config.hidden_size
    narrow = scope.ops.linear(scope.projection(names[0], shape, has_bias=config.mlp_bias))
    back = scope.projection(names[1], shape[::-1], has_bias=config.mlp_bias)
    widen = scope.ops.linear(replace(back, bias=None) if scope.shard.rank else back)
    return lambda x, residual=None: widen(routed(narrow(x), routed_on=x), residual)


def _check_choice(router: Router) -> None:
    num_experts = len(router.weight)
    group_size, rest = divmod(num_experts, router.num_groups)
    if (
        rest
        or router.num_chosen_groups > router.num_groups
        or (router.num_chosen_groups < router.num_groups and group_size < router.num_best_in_group)
        or not 0 < router.num_chosen <= router.num_chosen_groups * group_size
    ):
        raise StartupError(
            f"config.json chooses {router.num_chosen} of {num_experts} experts from "
            f"{router.num_chosen_groups} of {router.num_groups} groups; the groups must be "
            "equal, hold at least two experts each, and offer enough to choose from"
        )
