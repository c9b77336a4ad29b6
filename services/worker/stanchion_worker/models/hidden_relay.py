"""Carries hidden states from one step to the MTP layer's next, on the device that made them."""

import torch
from torch import Tensor


class HiddenRelay:
    def __init__(self) -> None:
        self._kept = torch.empty(0, 0)
        self._rows: list[int] | None = None

    @property
    def is_mtp_step(self) -> bool:
        return self._rows is not None

    def begin(self, hidden_rows: list[int] | None) -> None:
        """Takes those of a step's plan."""
        count = len(self._kept)
        if stray := [row for row in hidden_rows or () if not 0 <= row < count]:
            raise ValueError(f"hidden row must be in [0, {count}), got {stray[0]}")
        self._rows = hidden_rows

    def keep(self, hidden: Tensor) -> Tensor:
        if len(hidden):
            self._kept = hidden.clone()  # a backend may reuse the memory
        return hidden

    def recall(self) -> Tensor:
        return self._kept[self._rows]
