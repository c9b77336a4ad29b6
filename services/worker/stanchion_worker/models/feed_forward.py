"""The second half of a layer. Each rank takes some of the inner columns, of every expert too.

So the ranks' loads are equal wherever the tokens are routed, and one sum ends the layer.
"""

from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import FeedForward, Linear, Router, Rows


def dense(scope: Scope[Rows], inner_size: int) -> Linear[Rows]:
    weights = _read(scope, inner_size)
    gate_up, down = scope.ops.swiglu(weights.gate, weights.up), scope.ops.linear(weights.down)

    def apply(x: Rows, residual: Rows | None = None) -> Rows:
        return down(gate_up(x), residual)

    return apply


def mixture_of_experts(scope: Scope[Rows]) -> Linear[Rows]:
    config, inner_size = scope.config, scope.config.moe_intermediate_size
    routed = scope.ops.experts(
        _router(scope),
        (_read(scope.child(f"experts.{i}"), inner_size) for i in range(config.num_routed_experts)),
    )
    if not config.n_shared_experts:
        return routed
    shared = dense(scope.child("shared_experts"), config.n_shared_experts * inner_size)

    def apply(x: Rows, residual: Rows | None = None) -> Rows:
        return routed(x, shared(x, residual))

    return apply


def _router(scope: Scope[Rows]) -> Router:
    config, name = scope.config, f"{scope.prefix}.gate"
    num_experts, is_sigmoid = config.num_routed_experts, config.scoring_func == "sigmoid"
    return Router(
        weight=scope.weights.exact_matrix(name, num_experts, config.hidden_size),
        num_chosen=config.num_experts_per_tok,
        is_sigmoid=is_sigmoid,
        choice_bias=(
            scope.weights.vector(f"{name}.e_score_correction_bias", num_experts)
            if is_sigmoid
            else None
        ),
        num_groups=config.n_group,
        num_chosen_groups=config.topk_group,
        normalises=bool(config.norm_topk_prob),
        gain=config.routed_scaling_factor,
    )


def _read(scope: Scope[Rows], inner_size: int) -> FeedForward:
    hidden, has_bias = scope.config.hidden_size, scope.config.mlp_bias
    own = scope.split.shard.part(inner_size)
    return FeedForward(
        scope.projection("gate_proj", inner_size, hidden, rows=own, has_bias=has_bias),
        scope.projection("up_proj", inner_size, hidden, rows=own, has_bias=has_bias),
        scope.projection("down_proj", hidden, inner_size, columns=own, has_bias=has_bias),
    )
