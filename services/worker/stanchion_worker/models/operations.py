"""The operations that models are written against.

Each method of `Operations` takes a layer's weights, stores them as the backend likes, and returns
the function that applies them. `Rows` is the backend's handle on a `[tokens, width]` activation.
A model only passes these along and never looks inside, so its calls can be recorded and replayed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal attention with grouped queries and rotary positions, in every layer."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope_frequencies: tuple[float, ...]  # [head_size / 2], radians per position

    @property
    def cached_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_size


class Linear(Protocol[Rows]):
    def __call__(self, x: Rows, residual: Rows | None = None) -> Rows:
        """`x @ weight.T + bias + residual`."""


class Operations(Protocol[Rows]):
    def embedding(self, table: Tensor) -> Callable[[], Rows]:
        """Looks up the step's tokens."""

    def tied_embedding(self, table: Tensor) -> tuple[Callable[[], Rows], Linear[Rows]]:
        """An embedding and an output layer that share one copy of the table."""

    def rms_norm(self, weight: Tensor, epsilon: float) -> Callable[[Rows], Rows]: ...

    def linear(self, *parts: Projection) -> Linear[Rows]:
        """Several projections of one input, with their outputs side by side."""

    def swiglu(self, gate: Projection, up: Projection) -> Callable[[Rows], Rows]:
        """`silu(gate(x)) * up(x)`."""

    def attention(self, layer: int) -> Callable[[Rows], Rows]:
        """Takes queries, keys and values side by side; rotates, caches and attends."""

    def logit_rows(self, x: Rows) -> Rows:
        """Keeps only the rows whose logits the step asks for."""

    def collective(
        self, exchange: Callable[[Tensor], Tensor], width: int | None = None
    ) -> Callable[[Rows], Rows]:
        """Applies a function that talks to other ranks. `width` is its output's, if another."""


def joined_bias(parts: Sequence[Projection]) -> Tensor | None:
    """The parts' biases end to end in float32, with zeros for those that have none."""
    if all(part.bias is None for part in parts):
        return None
    return torch.cat(
        [torch.zeros(len(p.weight)) if p.bias is None else p.bias.float() for p in parts]
    )
