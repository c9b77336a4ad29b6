"""The operations that models are written against.

Each method of `Operations` takes a layer's weights, stores them as the backend likes, and returns
the function that applies them. `Rows` is the backend's handle on a `[tokens, width]` activation.
A model only passes these along and never looks inside, so its calls can be recorded and replayed.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from stanchion_worker.weights.weight import Weight

Rows = TypeVar("Rows")
Unary = Callable[[Rows], Rows]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: Tensor | None = None
    name: str = ""  # of its module in the checkpoint, which is how an adapter refers to it


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class FeedForward:
    """`down(silu(gate(x)) * up(x))`."""

    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True, kw_only=True)
class Router:
    """Scores every expert for a token, and chooses those whose score plus bias is highest."""

    weight: Tensor  # [experts, hidden], in float32
    num_chosen: int
    is_sigmoid: bool = False  # if not, the scores are a softmax
    choice_bias: Tensor | None = None  # [experts]; no part of the chosen experts' weights
    # Only the best groups of neighbouring experts take part. A group counts as its best two.
    num_groups: int = 1
    num_chosen_groups: int = 1
    normalises: bool = False  # the chosen scores are divided by their sum
    gain: float = 1.0


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal attention with grouped queries and rotary positions, in one layer."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope_frequencies: tuple[float, ...]  # one for each rotated pair, in radians per position
    custom_scale: float | None = None  # of the scores
    window: int | None = None  # a token sees no more tokens than this, itself included
    # If given there is one KV head, whose key is this much latent and then a rotated part. The
    # latent is also its value. Otherwise whole heads are rotated.
    latent_size: int | None = None
    rope_gain: float = 1.0  # multiplies the rotated part's share of a latent's score

    @property
    def scale(self) -> float:
        return self.custom_scale or float(self.head_size**-0.5)

    @property
    def cached_values_per_token(self) -> int:
        return (1 if self.latent_size else 2) * self.num_kv_heads * self.head_size

    def rope_table(self, positions: Tensor) -> Tensor:
        """[positions, rotated size]: cosines, then sines."""
        angles = torch.outer(positions.float(), positions.float().new_tensor(self.rope_frequencies))
        return torch.cat([angles.cos(), angles.sin()], dim=1)


@dataclass(frozen=True, kw_only=True)
class LayerGroup(AttentionSpec):
    """Layers that attend alike, and so share one storage. One block table serves every group."""

    num_layers: int


class Linear(Protocol[Rows]):
    def __call__(self, x: Rows, residual: Rows | None = None, /) -> Rows:
        """`x @ weight.T + bias + residual`."""


class Operations(Protocol[Rows]):
    def embedding(self, table: Weight) -> Callable[[], Rows]:
        """Looks up the step's tokens."""

    def tied_embedding(self, table: Projection) -> tuple[Callable[[], Rows], Linear[Rows]]:
        """An embedding and an output layer that share one copy of the table."""

    def given_rows(self, supply: Callable[[], Tensor], width: int) -> Callable[[], Rows]:
        """Rows that the host makes for each step, in float32."""

    def layer_norm(self, norm: Norm, epsilon: float) -> Unary[Rows]: ...

    def rms_norm(self, weight: Tensor, epsilon: float) -> Unary[Rows]: ...

    def slice_norms(self, norms: Sequence[Norm], epsilon: float) -> Unary[Rows]:
        """An RMS norm of each of the first few slices of a row. The rest stays as it is."""

    def linear(self, *parts: Projection) -> Linear[Rows]:
        """Several projections of one input, with their outputs side by side."""

    def swiglu(self, gate: Projection, up: Projection) -> Unary[Rows]:
        """`silu(gate(x)) * up(x)`."""

    def activation(self, kind: Activation, is_gated: bool = False) -> Unary[Rows]:
        """If gated, the result for a row's first half multiplies its second half."""

    def scale(self, factor: float) -> Unary[Rows]: ...

    def add(self, x: Rows, y: Rows) -> Rows: ...

    def bidirectional_attention(self, num_heads: int) -> Unary[Rows]:
        """Takes queries, keys and values side by side. A token sees all of its own chunk."""

    def attention(self, layer: int) -> Unary[Rows]:
        """Takes the same; rotates, caches and attends as that layer's `AttentionSpec` says."""

    def latent_attention(
        self, layer: int, key_up: Tensor, value_up: Tensor
    ) -> Callable[[Rows, Rows], Rows]:
        """Takes queries and latents, each with its part to rotate last; caches only the latter.

        `key_up` and `value_up`, both [heads, size, latent_size], would make a head's keys and
        values of a latent. They are applied to its query and its result instead.
        """

    def experts(self, router: Router, experts: Iterable[FeedForward]) -> Linear[Rows]:
        """The weighted sum of each row's chosen experts. They are read one at a time."""

    def logit_rows(self, x: Rows) -> Rows:
        """Keeps only the rows whose logits the step asks for."""

    def collective(self, exchange: Unary[Tensor], width: int | None = None) -> Unary[Rows]:
        """Applies a function that talks to other ranks. `width` is its output's, if another."""

    def torch_model(self, model: nn.Module, width: int) -> Callable[[], Rows]:
        """Takes over a model in torch, to call with the step's tokens, positions and logit rows."""

    def on_tensors(self, apply: Unary[Rows], width: int) -> Unary[Tensor]:
        """Lets such a model call an operation, on rows of this width."""


def joined_bias(parts: Sequence[Projection | Norm]) -> Tensor | None:
    """The parts' biases end to end in float32, with zeros for those that have none."""
    if all(part.bias is None for part in parts):
        return None
    return torch.cat(
        [torch.zeros(len(p.weight)) if p.bias is None else p.bias.float() for p in parts]
    )
