"""What the families that generate text share: the usual settings, and a stack of layers."""

from collections.abc import Callable
from typing import Annotated, Generic, Literal, NamedTuple

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.models.rope import RopeParameters, rope_frequencies
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import AttentionSpec, Linear, Rows, Unary
from stanchion_worker.plan import Window

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
# From hidden states to the results of this rank's heads, and from those back.
Attention = tuple[Unary[Rows], Linear[Rows]]


class Layer(NamedTuple, Generic[Rows]):
    attention_norm: Unary[Rows]
    attend: Unary[Rows]  # the only part in which rows meet
    output: Linear[Rows]
    mlp_norm: Unary[Rows]
    feed_forward: Linear[Rows]


class Decoder(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are config.json's, with transformers' defaults. A family replaces what differs."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: RopeParameters | None = None
    rope_parameters: RopeParameters | None = None
    partial_rotary_factor: float | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        raise NotImplementedError

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        raise NotImplementedError

    def norm(self, scope: Scope[Rows], name: str) -> Unary[Rows]:
        return scope.rms_norm(name, self.hidden_size, self.rms_norm_eps)

    def layer(self, scope: Scope[Rows], index: int) -> Layer[Rows]:
        norms = [self.norm(scope, f"{name}_layernorm") for name in ("input", "post_attention")]
        attend, output = self.attention(scope.child("self_attn"), index)
        feed_forward = self.feed_forward(scope.child("mlp"), index)
        return Layer(norms[0], attend, scope.summed(output), norms[1], scope.summed(feed_forward))

    def vocabulary(self, scope: Scope[Rows]) -> tuple[Callable[[], Rows], Unary[Rows]]:
        """The embedding and the output layer.

        The output layer is split by token. The embedding is split by column, so that a lookup
        needs no mask; a tied table is therefore read once for each.
        """
        name, shape = "model.embed_tokens", (self.vocab_size, self.hidden_size)
        if self.tie_word_embeddings and scope.shard.num_ranks == 1:
            return scope.ops.tied_embedding(scope.projection(name, shape))
        rows, columns = map(scope.shard.part, shape)
        embed = scope.ops.embedding(scope.projection(name, shape, columns=columns).weight)
        name = name if self.tie_word_embeddings else "lm_head"
        head = scope.ops.linear(scope.projection(name, shape, rows=rows))
        join_logits, join_hidden = map(scope.joined, shape)
        return lambda: join_hidden(embed()), lambda x: join_logits(head(x))

    def build(self, scope: Scope[Rows]) -> Callable[[], Rows]:
        """The result computes the logits of the current step."""
        embed, head = self.vocabulary(scope)
        indices = range(self.num_hidden_layers)
        layers = [self.layer(scope.child(f"model.layers.{index}"), index) for index in indices]
        norm, logit_rows = self.norm(scope, "model.norm"), scope.ops.logit_rows

        def model() -> Rows:
            hidden = embed()
            for layer in layers:
                attended = layer.attend(layer.attention_norm(hidden))
                if layer is layers[-1]:
                    # The cache is written, and that is all that the other rows were for.
                    hidden, attended = logit_rows(hidden), logit_rows(attended)
                hidden = layer.output(attended, hidden)
                hidden = layer.feed_forward(layer.mlp_norm(hidden), hidden)
            return head(norm(hidden))

        return model

    def attention_spec(self, head_size: int = 0, window: int | None = None) -> AttentionSpec:
        """Of one layer on all ranks. `dataclasses.replace` gives it another scale or rope."""
        heads, rope = self.num_attention_heads, self.rope
        kv_heads = self.num_key_value_heads or heads
        size = head_size or self.head_dim or self.hidden_size // heads
        if self.partial_rotary_factor not in (None, 1) or rope.partial_rotary_factor != 1:
            raise StartupError(
                "partial_rotary_factor is not supported; use a model that rotates whole heads"
            )
        if heads % kv_heads or size % 2:
            raise StartupError(
                f"config.json gives {heads} heads of size {size} over {kv_heads} KV heads; "
                "the size must be even and the groups equal"
            )
        return AttentionSpec(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=size,
            rope_frequencies=rope_frequencies(rope, rope.rope_theta or self.rope_theta, size),
            custom_scale=None if rope.gain == 1 else size**-0.5 * rope.gain,
            window=Window(window) if window else None,
        )

    def is_sliding(self, index: int, *, default: bool) -> bool:
        if self.layer_types and index >= len(self.layer_types):
            raise StartupError(f"config.json's layer_types lacks layer {index}; list every layer")
        return self.layer_types[index] == "sliding_attention" if self.layer_types else default

    @property
    def rope(self) -> RopeParameters:
        """A `rope_scaling` that was added to a newer file leaves that file's theta as it is."""
        saved = self.rope_parameters or RopeParameters()
        rope = self.rope_scaling or saved
        return msgspec.structs.replace(
            rope,
            rope_theta=rope.rope_theta or saved.rope_theta,
            original_max_position_embeddings=rope.original_max_position_embeddings
            or self.max_position_embeddings,
        )

    @property
    def num_positions(self) -> int:
        """Models that are stretched with YaRN after training still state their first length."""
        stretched = self.rope.original_max_position_embeddings * self.rope.factor
        return max(self.max_position_embeddings, int(stretched) if self.rope.kind == "yarn" else 0)
