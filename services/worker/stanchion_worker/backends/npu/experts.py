"""A mixture of experts in a fixed number of calls, none of which the host waits for."""

from collections.abc import Sequence
from functools import partial

import torch
import torch_npu
from torch import Tensor

from stanchion_worker.backends.npu import limits, stacks
from stanchion_worker.backends.npu.gating import Gating
from stanchion_worker.backends.npu.stacks import (
    CodeStack,
    FloatStack,
    Int8Stack,
    Matrices,
    SortedRows,
    Stack,
)
from stanchion_worker.backends.portable.activations import ACTIVATIONS, gated
from stanchion_worker.operations import Activation, ClampedSwiglu, FeedForward, Router, Unary
from stanchion_worker.weights.quantised import Quantised
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats, Weight

_MAX_ROUTED, _MAX_CHOSEN = 10_240, 512


class GroupedExperts:
    def __init__(
        self,
        router: Router,
        choose: Gating,
        experts: Sequence[FeedForward],
        activation: Activation | ClampedSwiglu,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """The router's tensors are on the device."""
        count, num_chosen = len(router.weight), router.num_chosen
        limits.require(count <= _MAX_ROUTED, f"at most {_MAX_ROUTED} experts", count)
        limits.require(num_chosen <= _MAX_CHOSEN, f"at most {_MAX_CHOSEN} chosen", num_chosen)
        self._router, self._choose, self._held = router, choose, router.held or range(count)
        is_gated = experts[0].gate is not None
        self._activate = _activation(activation, is_gated)
        inward, outward = matrices_of(experts)
        self._is_fused = (
            is_gated
            and activation == "silu"
            and _scheme(inward) is _scheme(outward) is W8A8
            and stacks.can_feed_swiglu(inward)
        )
        self._inward = _stack(inward, dtype, device, self._is_fused)
        self._outward = _stack(outward, dtype, device, feeds_swiglu=False)
        self.rounds_scales = self._inward.rounds_scales or self._outward.rounds_scales

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, *, routed_on: Tensor | None = None
    ) -> Tensor:
        if not len(x):
            return torch.empty_like(x)
        chosen, gains = self._choose(self._router, x if routed_on is None else routed_on)
        if self._router.weighs_inputs:  # each choice becomes a row of its own
            x = (x[:, None] * gains[..., None]).to(x.dtype).flatten(0, 1)
            chosen, gains = chosen.view(-1, 1), torch.ones_like(gains)
        rows, places = self._sort(x, chosen)
        if self._is_fused and isinstance(self._inward, Int8Stack):
            inner = self._inward.swiglu(rows)
        else:
            inner = SortedRows(self._activate(self._inward(rows)), rows.counts)
        results = self._outward(inner)
        if len(self._held) < len(self._router.weight):
            # If any choice is another rank's, no product wrote the last row. It becomes the zeros
            # that those choices read, since a gain of zero would not hide a NaN.
            is_elsewhere = places < 0
            results[-1:].masked_fill_(is_elsewhere.any(), 0)
            places = places.masked_fill(is_elsewhere, len(results) - 1)
        mixed: Tensor = torch_npu.npu_moe_token_unpermute(results, places, gains.to(x.dtype))
        return mixed if residual is None else mixed.add_(residual)

    def _sort(self, x: Tensor, chosen: Tensor) -> tuple[SortedRows, Tensor]:
        """Also gives each choice's place among the rows, or -1 if its expert is not held."""
        is_rounded = isinstance(self._inward, Int8Stack)
        values, places, counts, scales = torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            chosen.int(),
            active_num=chosen.numel(),
            expert_num=len(self._router.weight),
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            quant_mode=1 if is_rounded else -1,
            active_expert_range=[self._held.start, self._held.stop],
        )
        return SortedRows(values, counts, scales if is_rounded else None), places


def matrices_of(experts: Sequence[FeedForward]) -> tuple[Matrices, Matrices]:
    """Those before the activation, and those after it."""
    inward = [[*filter(None, [each.gate]), each.up] for each in experts]
    return inward, [[each.down] for each in experts]


def scheme_of(weight: Weight) -> type[Weight]:
    """Any other is dequantised as it is loaded."""
    return type(weight) if type(weight) in (W8A8, Quantised) else Floats


def _scheme(experts: Matrices) -> type[Weight]:
    schemes = {scheme_of(part.weight) for parts in experts for part in parts}
    limits.require(len(schemes) == 1, "experts in one scheme", "several")
    return schemes.pop()


def _stack(
    experts: Matrices, dtype: torch.dtype, device: torch.device, feeds_swiglu: bool
) -> Stack:
    if (scheme := _scheme(experts)) is W8A8:
        return Int8Stack(experts, dtype, device, feeds_swiglu)
    return (CodeStack if scheme is Quantised else FloatStack)(experts, dtype, device)


def _activation(kind: Activation | ClampedSwiglu, is_gated: bool) -> Unary[Tensor]:
    if is_gated:
        return (lambda x: torch_npu.npu_swiglu(x)) if kind == "silu" else partial(gated, kind)
    if isinstance(kind, ClampedSwiglu):
        raise ValueError("a clamped SwiGLU needs experts that have a gate")
    return ACTIVATIONS[kind]
