"""A mixture of experts in plain torch: each expert takes all of its tokens in one product."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.operations import Router


class Experts:
    def __init__(
        self, router: Router, experts: Sequence[Callable[[Tensor], Tensor]], device: torch.device
    ) -> None:
        bias = router.choice_bias
        self._router = replace(
            router,
            weight=router.weight.to(device, copy=True),
            choice_bias=None if bias is None else bias.to(device),
        )
        self._experts = experts

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        chosen, weights = route(self._router, x)
        order = chosen.flatten().argsort()
        counts = chosen.flatten().bincount(minlength=len(self._experts)).tolist()
        results = x.new_empty(len(order), x.shape[1])  # [token * choice, hidden]
        for expert, choices in zip(self._experts, order.split_with_sizes(counts), strict=True):
            if len(choices):
                results[choices] = expert(x[choices // self._router.num_chosen])
        mixed = (results.view(*chosen.shape, x.shape[1]) * weights[..., None]).sum(1).to(x.dtype)
        return mixed if residual is None else mixed + residual


def route(router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, num_chosen]."""
    logits = functional.linear(x.float(), router.weight)
    scores = logits.sigmoid() if router.is_sigmoid else logits.softmax(1)
    merits = scores if router.choice_bias is None else scores + router.choice_bias
    if router.num_chosen_groups < router.num_groups:
        groups = torch.unflatten(merits, 1, (router.num_groups, -1))
        best = groups.topk(2).values.sum(2).topk(router.num_chosen_groups).indices
        is_out = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, best, False)
        merits = groups.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    chosen = merits.topk(router.num_chosen).indices
    weights = scores.gather(1, chosen)
    if router.normalises:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen, weights * router.gain
