"""A mixture of experts in plain torch: each expert takes all of its tokens in one product."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.operations import Router


class Experts:
    def __init__(self, router: Router, experts: Sequence[Callable[[Tensor], Tensor]]) -> None:
        self._router = router
        self._experts = experts

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, *, routed_on: Tensor | None = None
    ) -> Tensor:
        router = self._router
        chosen, weights = route(router, x if routed_on is None else routed_on)
        weights = weights.view(-1, 1)
        order = chosen.flatten().argsort()
        counts = chosen.flatten().bincount(minlength=len(router.weight)).tolist()
        held = router.held or range(len(counts))
        by_expert = order.split_with_sizes(counts)[held.start : held.stop]
        results = x.new_zeros(len(order), x.shape[1])  # [token * choice, hidden]
        for expert, choices in zip(self._experts, by_expert, strict=True):
            if len(choices):
                inputs = x[choices // router.num_chosen]
                if router.weighs_inputs:
                    inputs = (inputs * weights[choices]).to(x.dtype)
                results[choices] = expert(inputs)
        if not router.weighs_inputs:
            results = results * weights
        mixed = results.view(*chosen.shape, x.shape[1]).sum(1).to(x.dtype)
        return mixed if residual is None else mixed + residual


def route(router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, num_chosen]."""
    logits = functional.linear(x.float(), router.weight, router.bias)
    scores = logits.sigmoid() if router.is_sigmoid else logits.softmax(1)
    merits = scores if router.choice_bias is None else scores + router.choice_bias
    if router.num_chosen_groups < router.num_groups:
        groups = torch.unflatten(merits, 1, (router.num_groups, -1))
        group_merits = groups.topk(router.num_best_in_group).values.sum(2)
        best = group_merits.topk(router.num_chosen_groups).indices
        is_out = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, best, False)
        merits = groups.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    chosen = merits.topk(router.num_chosen).indices
    weights = scores.gather(1, chosen)
    if router.normalises:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    if router.expert_gains is not None:
        weights = weights * router.expert_gains[chosen]
    return chosen, weights * router.gain
