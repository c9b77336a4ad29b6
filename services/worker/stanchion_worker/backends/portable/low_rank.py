"""Adapters in plain torch, with shapes that no step changes, so that a graph can record them.

All slots lie side by side in matrices that are allocated once and overwritten in place. Every row
is multiplied by every slot's `down`, and keeps only its own slot's part of that narrow result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.operations import LowRank

DEFAULT_MAX_RANK = 64


@dataclass(frozen=True)
class HostAdapter:
    updates: Sequence[LowRank | None]  # in the activations' type

    @property
    def num_bytes(self) -> int:
        return sum(each.down.nbytes + each.up.nbytes for each in self.updates if each)


class SiteGroup(Protocol):
    """Of experts or heads, which are too many to set room aside for. It keeps what it is given."""

    num_sites: int

    def place(self, slot: int, updates: Sequence[LowRank | None]) -> None: ...


class AdapterSlots:
    def __init__(
        self, num_slots: int, max_rank: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._num_slots, self.max_rank = num_slots, max_rank
        self._device, self._dtype = device, dtype
        # Views of a site's [slots, rank, inputs] and [outputs, slots, rank], or a group of sites.
        self._sites: list[tuple[Tensor, Tensor] | SiteGroup] = []

    def product(self, num_inputs: int, widths: Sequence[int]) -> Callable[[Tensor, Tensor], Tensor]:
        """From inputs and each row's slot to the updates of all parts, side by side."""
        downs = self._zeros(len(widths), self._num_slots, self.max_rank, num_inputs)
        ups = [self._zeros(width, self._num_slots, self.max_rank) for width in widths]
        self._sites += zip(downs, ups, strict=True)
        all_downs, widen = downs.flatten(0, 2), self._widening(ups)
        return lambda x, slots: widen(functional.linear(x, all_downs), slots)

    def lookup(self, num_tokens: int, width: int) -> Callable[[Tensor, Tensor], Tensor]:
        """Likewise, from token ids."""
        table = self._zeros(num_tokens, self._num_slots, self.max_rank)
        up = self._zeros(width, self._num_slots, self.max_rank)
        self._sites.append((table.permute(1, 2, 0), up))
        widen = self._widening([up])
        return lambda token_ids, slots: widen(table[token_ids], slots)

    def add_group(self, group: SiteGroup) -> None:
        self._sites.append(group)

    def pack(self, updates: Sequence[LowRank | None]) -> HostAdapter:
        return HostAdapter([each and self._rounded(each) for each in updates])

    @torch.inference_mode()
    def place(self, slot: int, adapter: HostAdapter) -> None:
        updates = iter(adapter.updates)
        for site in self._sites:
            if not isinstance(site, tuple):
                own = islice(updates, site.num_sites)
                site.place(slot, [each and self._on_device(each) for each in own])
                continue
            down, up, update = (
                site[0][slot - 1].zero_(),
                site[1][:, slot - 1].zero_(),
                next(updates),
            )
            if update:
                rank = len(update.down)
                down[:rank].copy_(update.down)
                up[:, :rank].copy_(update.up)

    def _widening(self, ups: Sequence[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        shape = len(ups), self._num_slots, self.max_rank
        numbers = torch.arange(1, self._num_slots + 1, device=self._device).view(-1, 1)
        matrices = [up.flatten(1) for up in ups]

        def widen(narrow: Tensor, slots: Tensor) -> Tensor:
            # Not a product with a mask, which would turn another adapter's overflow into NaN.
            is_own = slots.view(len(slots), 1, 1, 1) == numbers
            own = torch.where(is_own, narrow.view(len(slots), *shape), 0).flatten(2)
            parts = [functional.linear(own[:, i], matrix) for i, matrix in enumerate(matrices)]
            return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

        return widen

    def _rounded(self, update: LowRank) -> LowRank:
        """The two get equal magnitudes, by a power of two, so that both suit float16's range."""
        exponents = [each.abs().max().frexp().exponent for each in (update.down, update.up)]
        factor = 2.0 ** int((exponents[1] - exponents[0]) // 2)
        down, up = (update.down * factor).to(self._dtype), (update.up / factor).to(self._dtype)
        if not (down.isfinite().all() and up.isfinite().all()):  # zero times that reaches all rows
            raise OverflowError(str(self._dtype).removeprefix("torch."))
        return LowRank(down, up)

    def _on_device(self, update: LowRank) -> LowRank:
        return LowRank(update.down.to(self._device), update.up.to(self._device))

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self._device)
