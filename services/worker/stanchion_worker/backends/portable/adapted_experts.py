"""Experts that adapters can update. The host reads each row's slot, as it does its experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.backends.portable.experts import Experts
from stanchion_worker.operations import Linear, LowRank, Router, Unary

Updates = Sequence[LowRank | None]


@dataclass(frozen=True)
class Expert:
    inward: Linear[Tensor]  # any gate, and `up`
    activate: Unary[Tensor]
    outward: Linear[Tensor]
    num_parts: int  # of `inward`

    def __call__(self, x: Tensor) -> Tensor:
        return self.outward(self.activate(self.inward(x)))


class AdaptableExperts(Experts):
    def __init__(self, router: Router, experts: Sequence[Expert]) -> None:
        super().__init__(router, experts)
        self._own = experts
        self.num_sites = 1 + len(experts) * (experts[0].num_parts + 1)

    def updated(self, updates: Updates) -> Experts:
        """By site. It shares these experts' weights."""
        router, scores, parts = self._router, updates[0], self._own[0].num_parts
        if scores:
            router = replace(router, weight=router.weight + scores.up.float() @ scores.down.float())
        downs = updates[-len(self._own) :]
        experts = [
            replace(
                expert,
                inward=_with_updates(expert.inward, updates[1 + i * parts :][:parts]),
                outward=_with_updates(expert.outward, [downs[i]]),
            )
            for i, expert in enumerate(self._own)
        ]
        return Experts(router, experts)


class ExpertsBySlot:
    def __init__(
        self, plain: AdaptableExperts, slots_of: Callable[[Tensor], Tensor | None]
    ) -> None:
        self._plain, self._slots_of = plain, slots_of
        self._updated: dict[int, Experts] = {}
        self.num_sites = plain.num_sites

    def place(self, slot: int, updates: Updates) -> None:
        self._updated.pop(slot, None)
        if any(updates):
            self._updated[slot] = self._plain.updated(updates)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, /, *, routed_on: Tensor | None = None
    ) -> Tensor:
        mixed, routed_on = (
            self._plain(x, routed_on=routed_on),
            x if routed_on is None else routed_on,
        )
        if (slots := self._slots_of(x)) is not None:
            for slot, experts in self._updated.items():
                if (own := slots == slot).any():
                    mixed[own] = experts(x[own], routed_on=routed_on[own])
        return mixed if residual is None else mixed + residual


def _with_updates(product: Linear[Tensor], updates: Updates) -> Linear[Tensor]:
    def apply(x: Tensor, residual: Tensor | None = None, /) -> Tensor:
        parts = product(x, residual).chunk(len(updates), dim=1)
        updated = [
            part + functional.linear(functional.linear(x, own.down), own.up) if own else part
            for part, own in zip(parts, updates, strict=True)
        ]
        return torch.cat(updated, dim=1)

    return apply
