"""A mixture of experts in a fixed number of launches, none of which the host waits for."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from stanchion_worker.backends.cuda import tiles
from stanchion_worker.backends.cuda.kernels import routing
from stanchion_worker.backends.cuda.products import Choices, Product
from stanchion_worker.backends.cuda.rowwise import sum_parts
from stanchion_worker.operations import Router

_LISTED_AT_ONCE = 1024


class GroupedExperts:
    def __init__(
        self,
        router: Router,
        score: Product,
        inward: Product,
        activate: Callable[[Tensor], Tensor],
        outward: Product,
    ) -> None:
        """`score` stands for the router's weight and bias. Its other tensors are on the device."""
        self._router, self._score = router, score
        self._inward, self._activate, self._outward = inward, activate, outward
        self._num_experts = len(router.weight)
        self._held = router.held or range(self._num_experts)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, *, routed_on: Tensor | None = None
    ) -> Tensor:
        output = torch.empty_like(x)
        if not len(x):
            return output
        chosen, gains = self.route(x if routed_on is None else routed_on)
        choices, weighs_inputs = self._listed(chosen), self._router.weighs_inputs
        inner = self._inward(x, choices=choices._replace(gains=gains if weighs_inputs else None))
        results = self._outward(self._activate(inner), choices=choices)
        parts, gaps = results.view(*chosen.shape, -1), chosen if choices.held_share < 1 else None
        sum_parts(parts, None if weighs_inputs else gains, residual, output, gaps)
        return output

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, numbered as in `Choices`, and their weights: [rows, num_chosen]."""
        router, logits = self._router, self._score(x)
        chosen = logits.new_empty(len(x), router.num_chosen, dtype=torch.int32)
        gains = torch.empty_like(chosen, dtype=torch.float32)
        num_groups = router.num_groups if router.num_chosen_groups < router.num_groups else 1
        group_size = logits.shape[1] // num_groups
        routing.route[(len(x),)](
            *(logits, router.choice_bias, router.expert_gains, chosen, gains),
            IS_SIGMOID=router.is_sigmoid,
            NORMALISES=router.normalises,
            GAIN=router.gain,
            GROUPS=num_groups,
            PADDED_GROUPS=triton.next_power_of_2(num_groups),
            GROUP_SIZE=group_size,
            PADDED_GROUP_SIZE=triton.next_power_of_2(group_size),
            CHOSEN_GROUPS=router.num_chosen_groups,
            BEST_IN_GROUP=router.num_best_in_group,
            CHOSEN=router.num_chosen,
            FIRST_HELD=self._held.start,
            HELD=len(self._held),
            num_warps=1,
        )
        return chosen, gains

    def _listed(self, chosen: Tensor) -> Choices:
        num_held, experts = len(self._held), chosen.view(-1)
        choices = Choices(experts, held_share=num_held / self._num_experts)
        if len(chosen) == 1 or len(experts) <= tiles.most_lone_choices(self._num_experts):
            return choices
        counts, members = chosen.new_empty(num_held), chosen.new_empty(num_held, len(chosen))
        routing.list_members[(num_held,)](
            experts, counts, members, len(experts), len(chosen), STEP=_LISTED_AT_ONCE
        )
        return choices._replace(counts=counts, members=members)
