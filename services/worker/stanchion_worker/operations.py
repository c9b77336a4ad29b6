"""The operations that models are written against.

Each method of `Operations` takes a layer's weights, stores them as the backend likes, and returns
the function that applies them. `Rows` is the backend's handle on a `[tokens, width]` activation.
A model only passes these along and never looks inside, so its calls can be recorded and replayed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from stanchion_worker.plan import Window
from stanchion_worker.weights.weight import ALL, Weight

Rows = TypeVar("Rows")
Unary = Callable[[Rows], Rows]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"]


@dataclass(frozen=True)
class Excerpt:
    """Which part of its module's matrix a projection is."""

    shape: tuple[int, int]  # of the whole
    rows: slice | Tensor
    columns: slice


@dataclass(frozen=True)
class Projection:
    weight: Weight
    bias: Tensor | None = None
    name: str = ""  # of its module in the checkpoint, which is how an adapter refers to it
    excerpt: Excerpt | None = None  # None for the whole, in its order

    @property
    def place(self) -> Excerpt:
        num_outputs, num_inputs = self.weight.shape
        return self.excerpt or Excerpt((num_outputs, num_inputs), ALL, ALL)

    def reordered(self, order: Tensor) -> "Projection":
        """With these of its outputs."""
        own = self.place
        rows = torch.arange(own.shape[0], device="cpu")[own.rows][order]
        bias = None if self.bias is None else self.bias[order]
        return Projection(self.weight.part(order), bias, self.name, replace(own, rows=rows))


@dataclass(frozen=True)
class LowRank:
    """What an adapter adds to a matrix: `up @ down`, both in float32.

    A table counts as a matrix with an input for each token.
    """

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class FeedForward:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` without a gate."""

    gate: Projection | None
    up: Projection
    down: Projection


@dataclass(frozen=True)
class ClampedSwiglu:
    """`g * sigmoid(sharpness * g) * (u + 1)`, with `g` at most the limit and `u` within ± it."""

    limit: float
    sharpness: float


@dataclass(frozen=True, kw_only=True)
class Router:
    """Scores every expert for a token, and chooses those whose score plus bias is highest."""

    weight: Tensor  # [experts, hidden], in float32
    bias: Tensor | None = None  # [experts], of that product
    num_chosen: int
    is_sigmoid: bool = False  # if not, the scores are a softmax
    choice_bias: Tensor | None = None  # [experts]; no part of the chosen experts' weights
    # Only the best groups of neighbouring experts take part. A group counts as its best few.
    num_groups: int = 1
    num_chosen_groups: int = 1
    num_best_in_group: Literal[1, 2] = 2
    normalises: bool = False  # the chosen scores are divided by their sum
    gain: float = 1.0
    expert_gains: Tensor | None = None  # [experts]; like `gain`, they apply after normalising
    weighs_inputs: bool = False  # a weight multiplies its expert's input, and not its output
    # The experts that this rank has, if not all. Only they are given, and the others yield zeros.
    held: range | None = None


@dataclass(frozen=True)
class Sharpening:
    """The query at position `p` is multiplied by `1 + strength * ln(1 + (p + lead) // period)`."""

    strength: float
    period: int
    lead: int = 0


@dataclass(frozen=True)
class Indexer:
    """Picks the tokens that a query attends to, by one small key that is cached for each.

    A token's merit is the sum over the heads of `weight * relu(query @ key)`, where the start of
    both is rotated as the layer's rope says. Of equal merits the earlier token wins.
    """

    num_heads: int
    head_size: int
    num_picked: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Causal attention with grouped queries and rotary positions, in one layer."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    # One for each rotated pair, in radians per position. The pairs are the two halves of a head's
    # first `2 * len(rope_frequencies)` dimensions, which may be none.
    rope_frequencies: tuple[float, ...]
    rope_gain: float = 1.0  # multiplies the rotated part's share of a score
    custom_scale: float | None = None  # of the scores
    score_cap: float | None = None  # a scaled score `s` becomes `cap * tanh(s / cap)`
    sharpening: Sharpening | None = None
    window: Window | None = None
    # If given there is one KV head, whose key is this much latent and then the rotated part. The
    # latent is also its value.
    latent_size: int | None = None
    indexer: Indexer | None = None  # only beside a latent
    # For each frequency, which of a chunk's `rope_places` it turns by. Empty heeds none of them.
    rope_axes: tuple[int, ...] = ()
    sees_ahead: bool = False  # within a chunk's `two_way_runs`. A window limits only the past
    # If given this is cross-attention, without rope: every query sees this many entries, which
    # `Backend.store` has written. It is applied by `shared_attention`.
    cross_length: int | None = None

    @property
    def scale(self) -> float:
        return self.custom_scale or float(self.head_size**-0.5)

    @property
    def cached_values_per_token(self) -> int:
        index_size = self.indexer.head_size if self.indexer else 0
        return (1 if self.latent_size else 2) * self.num_kv_heads * self.head_size + index_size


@dataclass(frozen=True, kw_only=True)
class LayerGroup(AttentionSpec):
    """Layers that attend alike, and so share one storage and one block table."""

    num_layers: int


@dataclass(frozen=True)
class CacheNeeds:
    """What the layers of one stage keep of a sequence, on one rank."""

    layers: tuple[AttentionSpec, ...]
    states: tuple[int, ...] = ()  # their sizes


@dataclass(frozen=True, kw_only=True)
class BidirectionalSpec:
    """Attention in an encoder's layer, where a token sees both ways within its own chunk."""

    num_heads: int
    rope_frequencies: tuple[float, ...] = ()  # as in `AttentionSpec`
    reach: int | None = None  # a token sees none that is further away than this
    # [heads, 2 * n + 1], added to the scaled scores by the key's position less the query's, from
    # -n to n. Greater distances take the value at their end.
    distance_bias: Tensor | None = None
    may_round: bool = False  # its products to int16, beside 16-bit weights; for long sequences


@dataclass(frozen=True, kw_only=True)
class Convolution:
    """Causal, and of each of a row's first channels on its own. The rest stays as it is."""

    weight: Tensor  # [channels, taps], in float32; the last tap is the token's own
    bias: Tensor | None = None
    activation: Activation | None = None

    @property
    def state_size(self) -> int:
        """The inputs of the tokens before: [taps - 1, channels]."""
        return self.weight.numel() - len(self.weight)


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """The gated delta rule. A row is queries, keys, values, then an `a` and a `b` for each head.

    Neighbouring heads share a query and a key, both scaled by `(sum of squares + 1e-6) ** -0.5`
    and the query by `key_size ** -0.5` as well. For each token and head, in this order:

        S *= exp(rate * softplus(a + step_bias))
        S += outer(key, sigmoid(b) * (value - key @ S))
        result = query @ S
    """

    num_key_heads: int
    key_size: int
    value_size: int
    rates: Tensor  # [heads], negative
    step_bias: Tensor  # [heads]

    @property
    def state_size(self) -> int:
        return len(self.rates) * self.key_size * self.value_size


@dataclass(frozen=True, kw_only=True)
class StateSpace:
    """Mamba-2's recurrence. A row is `x` by head, `B` and `C` by group, then a `dt` for each head.

    Neighbouring heads make a group. For each token and head, in this order:

        step = clamp(softplus(dt + step_bias), *step_limits)
        S = S * exp(rate * step) + outer(B, step * x)
        result = C @ S + skip * x
    """

    num_groups: int
    key_size: int  # of `B` and `C`
    value_size: int  # of `x`
    rates: Tensor  # [heads], negative
    step_bias: Tensor  # [heads]
    skips: Tensor  # [heads]
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def state_size(self) -> int:
        return len(self.rates) * self.key_size * self.value_size


class Linear(Protocol[Rows]):
    def __call__(self, x: Rows, residual: Rows | None = None, /) -> Rows:
        """`x @ weight.T + bias + residual`."""


class Mixture(Protocol[Rows]):
    def __call__(
        self, x: Rows, residual: Rows | None = None, /, *, routed_on: Rows | None = None
    ) -> Rows:
        """The router scores `routed_on`, which may have another width, or else `x`."""


class Operations(Protocol[Rows]):
    def embedding(self, table: Weight) -> Callable[[], Rows]:
        """Looks up the step's tokens."""

    def tied_embedding(self, table: Projection) -> tuple[Callable[[], Rows], Linear[Rows]]:
        """An embedding and an output layer that share one copy of the table."""

    def position_embedding(self, table: Tensor) -> Callable[[], Rows]:
        """Looks up the positions of the step's tokens. The table covers the context."""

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

    def soft_cap(self, limit: float) -> Unary[Rows]:
        """`limit * tanh(x / limit)`."""

    def add(self, x: Rows, y: Rows) -> Rows: ...

    def multiply(self, x: Rows, y: Rows) -> Rows:
        """Value by value. A `y` of one column applies to all."""

    def columns(self, part: range) -> Unary[Rows]: ...

    def bidirectional_attention(self, spec: BidirectionalSpec) -> Unary[Rows]:
        """Takes queries, keys and values side by side."""

    def attention(self, layer: int, sinks: Tensor | None = None) -> Unary[Rows]:
        """Takes the same; rotates, caches and attends as that layer's `AttentionSpec` says.

        `sinks`, [heads], are scores that take their share of the softmax and have no value.
        """

    def shared_attention(self, layer: int) -> Unary[Rows]:
        """Takes only queries, and attends as that earlier layer does, to what it has cached."""

    def latent_attention(self, layer: int, key_up: Tensor, value_up: Tensor) -> Callable[..., Rows]:
        """Takes queries and latents, each with its part to rotate last; caches only the latter.

        `key_up` and `value_up`, both [heads, size, latent_size], would make a head's keys and
        values of a latent. They are applied to its query and its result instead. An indexer adds
        three inputs: its queries, its key and its heads' weights.
        """

    def convolution(self, state: int, spec: Convolution) -> Unary[Rows]:
        """`state` numbers what it carries from token to token, among the model's states."""

    def delta_rule(self, state: int, spec: DeltaRule) -> Unary[Rows]: ...

    def state_space(self, state: int, spec: StateSpace) -> Unary[Rows]: ...

    def experts(
        self,
        router: Router,
        experts: Iterable[FeedForward],
        activation: Activation | ClampedSwiglu = "silu",
    ) -> Mixture[Rows]:
        """The weighted sum of each row's chosen experts. They are read one at a time."""

    def logit_rows(self, x: Rows) -> Rows:
        """Keeps only the rows whose logits the step asks for."""

    def blank_rows(self) -> Rows:
        """A column of any values, with a row for each token: it gives an exchange its shape."""

    def collective(self, exchange: Unary[Tensor], width: int | None = None) -> Unary[Rows]:
        """Applies a function with effects, as on other ranks. `width` is its output's, if new."""

    def either(
        self, condition: Callable[[], bool], then: Callable[[], Rows], otherwise: Callable[[], Rows]
    ) -> Callable[[], Rows]:
        """Each step runs one of two computations of equal width, which share no rows."""

    def torch_model(self, model: nn.Module, width: int) -> Callable[[], Rows]:
        """Takes over a model in torch, to call with the step's tokens, positions and logit rows."""

    def on_tensors(self, apply: Unary[Rows], width: int) -> Unary[Tensor]:
        """Lets such a model call an operation, on rows of this width."""


class PackedAdapter(Protocol):
    """An adapter's updates as one backend keeps them in host memory."""

    @property
    def num_bytes(self) -> int: ...


class AdapterOperations(Operations[Rows], Protocol[Rows]):
    """Each row gets the update of its chunk's adapter. A row without one keeps its bits.

    The matrices that these operations adapt are numbered in the order of the calls, as sites.
    Their inputs hold all of a step's rows, or its logit rows.
    """

    @property
    def max_adapter_rank(self) -> int: ...

    def adapted(
        self, product: Linear[Rows], num_inputs: int, widths: Sequence[int]
    ) -> Linear[Rows]:
        """Takes over a product, whose parts have these numbers of outputs. Each is a site."""

    def adapted_swiglu(self, gate: Projection, up: Projection) -> Unary[Rows]:
        """Two sites."""

    def adapted_lookup(self, num_tokens: int, width: int) -> Unary[Rows]:
        """One site. Takes what the step's tokens have looked up in a table of this shape."""

    def adapt_experts(self, mixture: Mixture[Rows]) -> Mixture[Rows] | None:
        """Takes over a result of `experts`, unless its kernels leave no room for updates.

        The sites are the router, then each expert's gate if any and `up`, then each one's `down`.
        """

    def adapt_latent_attention(self, attend: Callable[..., Rows]) -> Callable[..., Rows] | None:
        """Likewise. The sites are each head's `key_up`, transposed, then each one's `value_up`."""

    def pack_adapter(self, updates: Sequence[LowRank | None]) -> PackedAdapter:
        """By site, on any thread. Raises an `OverflowError` for values that it cannot hold."""

    def place_adapter(self, slot: int, adapter: Any) -> None:
        """Between steps. Takes what `pack_adapter` made."""


def joined_bias(parts: Sequence[Projection | Norm]) -> Tensor | None:
    """The parts' biases end to end in float32, with zeros for those that have none."""
    if all(part.bias is None for part in parts):
        return None
    return torch.cat(
        [torch.zeros(len(p.weight)) if p.bias is None else p.bias.float() for p in parts]
    )
