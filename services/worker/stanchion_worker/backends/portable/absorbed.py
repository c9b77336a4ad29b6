"""Latent attention, with the products that make keys and values applied to its queries instead."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stanchion_worker.operations import LowRank

_INTO_LATENT, _TO_VALUE = "thp,hpl->thl", "thl,hvl->thv"


class AbsorbedAttention:
    """Once adapters are placed in it the host reads the rows' slots, so no graph can record it."""

    def __init__(
        self,
        key_up: Tensor,
        value_up: Tensor,
        attend: Callable[..., Tensor],
        slots_of: Callable[[Tensor], Tensor | None],
    ) -> None:
        self._matrices = {_INTO_LATENT: key_up, _TO_VALUE: value_up}
        self._attend, self._slots_of = attend, slots_of
        self._num_heads, self._plain_size, _ = key_up.shape
        self._updates: dict[int, dict[str, Tensor]] = {}  # by slot, like the matrices
        self.num_sites = 2 * self._num_heads

    def place(self, slot: int, updates: Sequence[LowRank | None]) -> None:
        """All of them come from one module, and so are given together or not at all."""
        self._updates.pop(slot, None)
        if whole := [each.up @ each.down for each in updates if each]:
            keys, values = whole[: self._num_heads], whole[self._num_heads :]
            self._updates[slot] = {
                _INTO_LATENT: torch.stack(keys).mT,
                _TO_VALUE: torch.stack(values),
            }

    def __call__(self, queries: Tensor, latents: Tensor, *for_indexer: Tensor) -> Tensor:
        heads = torch.unflatten(queries, 1, (self._num_heads, -1))
        absorbed = self._multiply(_INTO_LATENT, heads[..., : self._plain_size])
        heads = torch.cat([absorbed, heads[..., self._plain_size :]], dim=2)
        return self._multiply(_TO_VALUE, self._attend(heads, latents, *for_indexer)).flatten(1)

    def _multiply(self, product: str, x: Tensor) -> Tensor:
        result = torch.einsum(product, x, self._matrices[product])
        if self._updates and (slots := self._slots_of(x)) is not None:
            for slot, updates in self._updates.items():
                result[slots == slot] += torch.einsum(product, x[slots == slot], updates[product])
        return result
