"""The operations that encoders are written against, and their reference in plain torch.

As in `models.operations`, a method takes weights and returns the function that applies them.
"""

import platform
from collections.abc import Callable
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.operations import Linear, Projection, Rows, joined_bias

# Takes the sequences' embedded tokens end to end, `[tokens, width]`, and their lengths.
Forward = Callable[[Tensor, list[int]], Tensor]


class EncoderOperations(Protocol[Rows]):
    name: str
    device: torch.device
    arithmetic: str  # all but the weights that decides the results' bits

    def layer_norm(
        self, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Callable[[Rows], Rows]: ...

    def linear(self, *parts: Projection) -> Linear[Rows]: ...

    def gelu(self, x: Rows) -> Rows: ...

    def attention(self, x: Rows, num_heads: int) -> Rows:
        """Takes queries, keys and values side by side. A token sees all of its own sequence."""

    def first_rows(self, x: Rows) -> Rows:
        """Keeps each sequence's first token."""

    def prepare(self, model: Callable[[Rows], Rows], width: int, max_tokens: int) -> Forward:
        """What the result returns is valid until it is called again."""


class PortableOperations:
    name = "portable"

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.arithmetic = f"torch {torch.__version__} on {device.type} ({platform.machine()})"
        self._lengths: list[int] = []

    def layer_norm(
        self, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Callable[[Tensor], Tensor]:
        weight, bias = self._held(weight), self._held(bias)
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias, epsilon)

    def linear(self, *parts: Projection) -> Linear[Tensor]:
        weight = self._held(torch.cat([part.weight for part in parts]))
        bias = None if (joined := joined_bias(parts)) is None else self._held(joined)

        def apply(x: Tensor, residual: Tensor | None = None) -> Tensor:
            product = functional.linear(x, weight, bias)
            return product if residual is None else product.add_(residual)

        return apply

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def attention(self, x: Tensor, num_heads: int) -> Tensor:
        def attend(rows: Tensor) -> Tensor:
            # [3, 1, heads, tokens, head_size]
            parts = rows.view(1, len(rows), 3, num_heads, -1).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(parts[0], parts[1], parts[2])
            return mixed[0].transpose(0, 1).flatten(1)

        return torch.cat([attend(rows) for rows in torch.split(x, self._lengths)])

    def first_rows(self, x: Tensor) -> Tensor:
        return x[first_row_numbers(self._lengths)]

    def prepare(self, model: Callable[[Tensor], Tensor], width: int, max_tokens: int) -> Forward:
        def forward(embedded: Tensor, lengths: list[int]) -> Tensor:
            self._lengths = lengths
            return model(embedded)

        return forward

    def _held(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, torch.float32)


def first_row_numbers(lengths: list[int]) -> list[int]:
    return list(accumulate(lengths[:-1], initial=0))
