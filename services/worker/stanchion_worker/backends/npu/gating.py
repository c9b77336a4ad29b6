"""Chooses each row's experts: by torch-npu's gating where it can, and else in torch."""

from collections.abc import Callable

import torch_npu
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.portable.experts import route
from stanchion_worker.operations import Router

Gating = Callable[[Router, Tensor], tuple[Tensor, Tensor]]

_GROUP_UNIT = 32
_MAX_EXPERTS = 2048  # with each group rounded up to that unit
_LEAST_GROUP = 3


def choose(router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
    """As `route`, but the experts' numbers may be in int32."""
    num_groups = router.num_groups if router.num_chosen_groups < router.num_groups else 1
    if not _is_within_limits(router, num_groups):
        return route(router, x)
    gains, chosen, _ = torch_npu.npu_moe_gating_top_k(
        functional.linear(x.float(), router.weight, router.bias),
        router.num_chosen,
        bias=router.choice_bias,
        k_group=min(router.num_chosen_groups, num_groups),
        group_count=num_groups,
        group_select_mode=int(num_groups > 1 and router.num_best_in_group == 2),
        norm_type=int(router.is_sigmoid),
        routed_scaling_factor=router.gain if router.is_sigmoid else 1.0,
    )
    if not router.is_sigmoid:
        if router.normalises:
            gains = gains / gains.sum(1, keepdim=True).clamp(min=1e-20)
        if router.gain != 1:
            gains = gains * router.gain
    if router.expert_gains is not None:
        gains = gains * router.expert_gains.index_select(0, chosen.flatten()).view_as(gains)
    return chosen, gains


def _is_within_limits(router: Router, num_groups: int) -> bool:
    """The operation always normalises sigmoids, and never a softmax."""
    size = len(router.weight) // num_groups
    fits = size >= _LEAST_GROUP and (size + -size % _GROUP_UNIT) * num_groups <= _MAX_EXPERTS
    return fits and (router.normalises or not router.is_sigmoid)
